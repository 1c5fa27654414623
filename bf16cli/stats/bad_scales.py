"""Notices the scales of a quantised checkpoint that cannot be right."""

from collections.abc import Iterable, Iterator

import numpy as np

from bf16cli.formats.printing import brief, rough
from bf16cli.report.ids import Id
from bf16cli.report.records import Finding
from bf16cli.tensors.tensor import BadScale, Tensor
from bf16cli.text import index_text, listed


def _describe(weight: Tensor, bad: BadScale | None) -> str:
    if bad is None:
        return f"{weight.name} holds NaN or inf, which a bad scale in its blocks makes."
    place = bad.name + (index_text(bad.index) if bad.index else "")
    kind = "as small" if bad.may_be_dead else "bad"
    more = f", and {bad.count - 1:,} more of its scales are {kind}" if bad.count > 1 else ""
    usual = f" among scales of about {rough(bad.usual)}" if bad.usual else ""
    return f"The scale {place} is {brief(bad.value).replace('nan', 'NaN')}{usual}{more}."


def bad_scales(tensors: Iterable[tuple[Tensor, bool]]) -> Iterator[Finding]:
    """One finding for all the bad scales. Each tensor comes with whether it holds NaN or inf.

    That is the only sign of a bad scale where the scales cannot be read apart, as in GGUF.
    """
    found: list[tuple[Tensor, BadScale | None]] = []
    for tensor, has_nonfinite in tensors:
        if not tensor.quantised:
            continue
        if find_bad_scale := tensor.quantised.bad_scale:
            if bad := find_bad_scale():
                found.append((tensor, bad))
        elif has_nonfinite:
            found.append((tensor, None))
    if not found:
        return
    # What is certainly bad comes first.
    found.sort(key=lambda entry: bool(entry[1] and entry[1].may_be_dead))
    worst, others = found[0][1], [bad.name if bad else tensor.name for tensor, bad in found[1:]]
    also = f" Also in doubt: {listed(others, 3)}." if others else ""
    advice = (
        "Those weights are as good as zero. Either they were in the original too, or the scale is"
        " bad: `compare` with the original tells which."
        if worst and worst.may_be_dead
        else "Those weights are lost: download the checkpoint again, or quantise it again."
    )
    count = sum(bad.count if bad else 1 for _, bad in found)
    yield Finding(Id.BAD_SCALE, count, f"{_describe(*found[0])}{also} {advice}")


def bad_activation_scales(tensors: Iterable[Tensor]) -> Iterator[Finding]:
    """A layer divides by such a scale, so it must be a positive number."""
    found: dict[str, float] = {}
    for scale in (s for t in tensors if t.quantised for s in t.quantised.activation_scales):
        if scale.element.is_float and not scale.refusal:
            values = scale.values(0, scale.count)
            if (bad := values[~(np.isfinite(values) & (values > 0))]).size:
                found[scale.name] = float(bad[0])
    if found:
        name, *others = found
        likewise = f" Also bad: {listed(others, 2)}." if others else ""
        yield Finding(
            Id.BAD_SCALE,
            len(found),
            f"The scale of activations {name} is {brief(found[name]).replace('nan', 'NaN')}."
            f"{likewise} Calibrate on data that reaches each layer, or leave such layers wide.",
        )


def may_only_be_dead(tensors: Iterable[Tensor]) -> bool:
    """Whether all the doubtful scales may be those of dead channels, and so be right."""
    finders = [tensor.quantised.bad_scale for tensor in tensors if tensor.quantised]
    doubtful = [bad for find in finders if find and (bad := find())]
    return bool(doubtful) and all(bad.may_be_dead for bad in doubtful)
