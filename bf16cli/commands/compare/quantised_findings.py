"""The words for what `compare` finds in a quantised checkpoint."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from bf16cli.commands.compare.format_cost import Excess
from bf16cli.commands.compare.record import TensorVerdict
from bf16cli.formats.printing import rough
from bf16cli.report.records import Finding
from bf16cli.text import counted, index_text, listed


def _likewise(others: Sequence[TensorVerdict]) -> str:
    return f" Likewise {listed([row.name for row in others], 2)}." if others else ""


def _part(row: TensorVerdict, excess: Excess) -> str:
    if excess.kind == "tensor":
        return row.name
    index = [int(place) for place in np.unravel_index(excess.position, row.shape or (1,))]
    if excess.kind == "block" or len(index) == 1:
        return f"The block at {index_text(index)} of {row.name}"
    if excess.kind == "column":
        return f"Column {index[-1]} of {row.name}"
    return f"Row {index[0] if len(index) == 2 else index_text(index[:-1])} of {row.name}"


def beyond_the_format(damaged: Sequence[tuple[TensorVerdict, Excess, bool]]) -> Iterator[Finding]:
    """Each tensor comes with whether its excess shows only once moved scales are taken out."""
    if not damaged:
        return
    (row, excess, is_lost), rows = damaged[0], [row for row, *_ in damaged]
    how = f"is off by {rough(excess.error)}, where {row.dtype} explains {rough(excess.explained)}"
    advice = "Check that this is the original: a rotation or more training moves the weights too."
    if is_lost:
        advice = "The moved scales are too extreme for the format: clamp them, or smooth less."
    elif excess.error == np.inf:
        how = "is zero in the original, or far too large here"
    elif excess.factor is not None:
        how += f". It is about {rough(round(excess.factor, 3))} times the original"
        advice = "Check the scales, and that this is the original."
    yield Finding(
        "beyond-the-format",
        sum(row.count for row in rows),
        f"{_part(row, excess)} {how}.{_likewise(rows[1:])} {advice}",
    )


def unquantised_differ(changed: Sequence[tuple[TensorVerdict, int]]) -> Iterator[Finding]:
    """Each tensor comes with the number of its elements that rounding does not explain."""
    if not changed:
        return
    row, count = changed[0]
    yield Finding(
        "unquantised-differs",
        sum(row.count for row, _ in changed),
        f"{row.name} is not quantised, and yet differs by more than rounding in {count:,} of"
        f" {counted(row.count, 'element')}.{_likewise([row for row, _ in changed[1:]])} Check that"
        " this is the original, and that any smoothing is offset in the next layer.",
    )


def moved_scales(rows: Sequence[TensorVerdict]) -> Iterator[Finding]:
    if rows:
        yield Finding(
            "moved-scales",
            sum(row.count for row in rows),
            "Scales were moved between layers, as AWQ and SmoothQuant do. They were taken out of"
            f" {counted(len(rows), 'tensor')} before any error was measured:"
            f" {listed(sorted(row.name for row in rows), 3)}.",
        )


def assumed_architecture(assumptions: Sequence[str]) -> Iterator[Finding]:
    """Those that differ only in the number of a block are stated once."""
    kinds: dict[str, str] = {}
    for assumption in assumptions:
        kinds.setdefault(re.sub(r"\.\d+\.", ".", assumption), assumption)
    if kinds:
        likewise = ", and likewise in other blocks" if len(assumptions) > len(kinds) else ""
        yield Finding(
            "assumed-architecture",
            len(assumptions),
            f"The moved scales offset each other only if {'; if '.join(kinds.values())}{likewise}."
            " That was assumed, and otherwise the model is broken. For the usual architectures,"
            " the config.json in the model's folder tells; for any, comparing the logits does.",
        )
