"""The findings that are not causes. `attribution/causes.py` has those that are."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bf16cli.commands.trace.naming import module_text, site_text
from bf16cli.commands.trace.sites import Site
from bf16cli.dispatch.values import NARROW
from bf16cli.errors import InputError
from bf16cli.formats.printing import rough
from bf16cli.report.ids import Id
from bf16cli.report.records import Finding
from bf16cli.text import counted, listed


class SharesFlaw(NamedTuple):
    """Why the shares do not explain the error: they cancel, or their total is far from 1."""

    total: float
    do_cancel: bool


def fails_in_format(failure: InputError) -> Finding:
    message, *details = failure.args
    return Finding(Id.FAILS_IN_FORMAT, 1, f"{message} {': '.join(details)}")


def not_shared_out(refusal: InputError) -> Finding:
    """For a script's call that was measured, but could not be recorded."""
    return Finding(Id.UNEXPLAINED, 1, " ".join(refusal.args))


def not_finite(site: Site, count: int) -> Finding:
    return Finding(
        Id.NOT_FINITE,
        count,
        f"The output has {counted(count, 'NaN or inf', 'NaNs or infs')} where f32 has none."
        f" That begins at {site_text(site)}.",
    )


def not_finite_in_both(earlier: str | None) -> Finding:
    """`earlier` names a tensor that came with a NaN or inf, perhaps from narrow arithmetic."""
    message = "The output has NaN or inf in f32 too, on the same weights and inputs."
    if earlier:
        message += (
            f" There was one in {earlier} before the call. A cast, an optimizer's step or other"
            " narrow arithmetic may have made it, and that was not examined."
        )
    return Finding(Id.NOT_FINITE, 1, message)


def unreadable_outputs(names: Sequence[str]) -> list[Finding]:
    message = (
        f"The values of {listed(names, 3)} cannot be read, so they were not measured. Return plain"
        " tensors, arrays or numbers."
    )
    return [Finding(Id.NOT_EXAMINED, len(names), message)] if names else []


def unrestorable_state(holders: Sequence[str]) -> list[Finding]:
    """`holders` describes each thing that a run used and that could not be restored."""
    message = (
        f"The model keeps state that trace cannot restore: {listed(holders, 3)}. Trace's extra"
        " runs changed it, so the error may be wrong, and so may the model's later results. Keep"
        " that state in a list, a dict or an attribute of the model."
    )
    return [Finding(Id.NOT_EXAMINED, len(holders), message)] if holders else []


def masks(counts: Mapping[str, int]) -> list[Finding]:
    """`counts` says how many values of each output were left out."""
    total = sum(counts.values())
    message = (
        f"The error of {listed(list(counts), 2)} leaves out {counted(total, 'value')} far larger"
        " than the rest, as a mask's are. With them the relative error would be smaller."
    )
    return [Finding(Id.MASK, total, message)] if total else []


class LeftOut(NamedTuple):
    """The rows of an output that are padding, what marks them, and the marks that are in doubt."""

    rows: int = 0
    sources: Sequence[str] = ()
    in_doubt: Sequence[str] = ()

    def plus(self, other: "LeftOut") -> "LeftOut":
        sources, in_doubt = {*self.sources, *other.sources}, {*self.in_doubt, *other.in_doubt}
        return LeftOut(self.rows + other.rows, sorted(sources), sorted(in_doubt))


def padding(left_out: LeftOut) -> list[Finding]:
    rows, sources, in_doubt = left_out
    sentences = [
        f"The error leaves out {counted(rows, 'position')} of padding, as marked by"
        f" {listed(sources)}."
    ] * bool(rows)
    if in_doubt:
        sentences.append(
            f"It is not sure which rows of the output {listed(in_doubt)} marks as padding, so"
            " those count in the error. To leave them out, trace a call without padding."
        )
    return [Finding(Id.MASK, rows or len(in_doubt), " ".join(sentences))] if sentences else []


def gaps(sites: Iterable[Site]) -> list[Finding]:
    found = [site for site in sites if site.is_gap]
    places = listed(list({site.op: site_text(site) for site in reversed(found)}.values()), 3)
    message = (
        f"Gap: {places} cannot be replayed or differentiated in f32. Shares before it are rough."
    )
    return [Finding(Id.GAP, len(found), message)] if found else []


def gaps_in_gradients(ops: Sequence[str]) -> list[Finding]:
    message = (
        f"Gap: {listed(ops, 3)} cannot be replayed in f32, so the gradients' errors may be too low."
    )
    return [Finding(Id.GAP, len(ops), message)] if ops else []


def other_draws(site: Site) -> Finding:
    return Finding(
        Id.UNEXPLAINED,
        1,
        f"The random draws of {site_text(site)} depend on its arguments, so the f32 run drew other"
        " numbers, and the error includes that chance. Trace with that op off, as in eval().",
    )


def own_casts(sites: Sequence[Site]) -> list[Finding]:
    places = listed(list(dict.fromkeys(map(site_text, sites))), 2)
    message = (
        f"The model names a narrow format itself, at {places}. The f32 run has f32 there too, so"
        " the error counts that rounding, and is not against what model(x) gives in f32."
    )
    return [Finding(Id.OWN_CAST, len(sites), message)] if sites else []


def _count_saturated(values: Tensor, reference: Tensor, dtype: Any) -> int:
    """How many probabilities are exactly 0 or 1 only in `dtype`. Other outputs have none."""
    if values.shape != reference.shape or not 0 <= reference.min() <= reference.max() <= 1:
        return 0
    ones = (values == 1) & (reference < 1)
    # Only an underflow counts. A ReLU gives 0 for larger values too, by an ordinary rounding.
    zeros = (values == 0) & (reference > 0) & (reference < torch.finfo(dtype).tiny)
    return int((ones | zeros).sum())


def saturated_outputs(
    got: Mapping[str, Tensor], reference: Mapping[str, Tensor], dtype: Any
) -> list[Finding]:
    counts = {n: _count_saturated(got[n], reference[n], dtype) for n in got if n in reference}
    format_name = NARROW[dtype]
    total, names = sum(counts.values()), [name for name in counts if counts[name]]
    message = (
        f"In {listed(names, 2)}, {format_name} gives exactly 0 or 1 for {counted(total, 'value')}"
        " where f32 does not. If they are probabilities, a loss that takes log(p) or log(1 - p)"
        " can be far off. Give the loss the logits, as BCEWithLogitsLoss and CrossEntropyLoss"
        " take them."
    )
    return [Finding(Id.SATURATED_OUTPUT, total, message)] if total else []


def near_zero(site: Site, gain: float) -> Finding:
    return Finding(
        Id.NEAR_ZERO,
        1,
        f"The terms of {site_text(site)} add up to nearly 0, which makes the relative error"
        f" {rough(gain)} times larger. Trace a larger batch, or the values before that sum.",
    )


def unexplained(flaw: SharesFlaw, diverging: str | None, has_culprit: bool) -> Finding:
    """`diverging` is the module in which the shadows begin to leave the real f32 run."""
    problem = "cancel each other" if flaw.do_cancel else f"add up to {flaw.total:z.0%}"
    message = f"The shares {problem}, so they do not explain this error."
    if has_culprit:
        message = f"The shares {problem}, so the blame rests on a direct test of the module."
    if diverging is not None:
        message += (
            f" The model computes something else in f32, from {module_text(diverging)} on: look"
            " there for code that depends on the dtype, or that takes values out of PyTorch."
        )
    return Finding(Id.UNEXPLAINED, 1, message)


def cast_not_counted(count: int, buffers: Sequence[str], format_name: str) -> Finding:
    message = (
        f"The cast of the weights is not counted: they came in {format_name}, so the f32 run has"
        " the same values. Load the model in f32 to count it."
    )
    if buffers:
        message += f" That goes for its buffers too: {listed(buffers, 2)}."
    return Finding(Id.CAST_NOT_COUNTED, count, message)


def varying_outputs(names: Sequence[str]) -> list[Finding]:
    message = (
        f"{listed(names, 2)} differs from one f32 run to the next, as a timing does, so it is not"
        " measured."
    )
    return [Finding(Id.VARYING_OUTPUT, len(names), message)] if names else []
