"""Notices the scales of a quantised checkpoint that cannot be right."""

from collections.abc import Iterable, Iterator

from bf16cli.formats.printing import brief, rough
from bf16cli.records.common import Finding
from bf16cli.tensors.tensor import BadScale, Tensor
from bf16cli.text import index_text, listed


def _told(weight: Tensor, bad: BadScale | None) -> str:
    if bad is None:
        return f"{weight.name} holds NaN or inf, which a bad scale in its blocks makes."
    place = bad.name + (index_text(bad.index) if bad.index else "")
    more = f", and {bad.count - 1:,} more of its scales are bad" * (bad.count > 1)
    usual = f" among scales of about {rough(bad.usual)}" if bad.usual else ""
    return f"The scale {place} is {brief(bad.value).replace('nan', 'NaN')}{usual}{more}."


def bad_scales(tensors: Iterable[tuple[Tensor, bool]]) -> Iterator[Finding]:
    """Each comes with whether it holds NaN or inf, which is all that GGUF's scales give away."""
    found: list[tuple[Tensor, BadScale | None]] = []
    for tensor, is_spoiled in tensors:
        find = tensor.quantised and tensor.quantised.bad_scale
        if (bad := find() if find else None) or (tensor.quantised and not find and is_spoiled):
            found.append((tensor, bad))
    if found:
        others = [bad.name if bad else tensor.name for tensor, bad in found[1:]]
        yield Finding(
            "bad-scale",
            sum(bad.count if bad else 1 for _, bad in found),
            f"{_told(*found[0])}{f' Also bad: {listed(others, 3)}.' * bool(others)}"
            " Those weights are lost: download the checkpoint again, or quantise it again.",
        )
