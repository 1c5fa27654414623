"""The findings of `compare` on a quantised checkpoint."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from bf16cli.commands.compare.quantised.moves import Assumed, Assumption
from bf16cli.commands.compare.quantised.parts import BadPart, PartKind
from bf16cli.commands.compare.quantised.weight import WeightResult
from bf16cli.commands.compare.record import TensorVerdict
from bf16cli.formats.printing import rough
from bf16cli.report.ids import Id
from bf16cli.report.records import Finding
from bf16cli.text import counted, index_text, listed, percent


def _likewise(others: Sequence[TensorVerdict]) -> str:
    return f" Likewise {listed([row.name for row in others], 2)}." if others else ""


def _place(row: TensorVerdict, part: BadPart) -> str:
    if part.kind is PartKind.TENSOR:
        return row.name
    index = [int(place) for place in np.unravel_index(part.position, row.shape or (1,))]
    if part.kind is PartKind.BLOCK or len(index) == 1:
        return f"The block at {index_text(index)} of {row.name}"
    if part.kind is PartKind.COLUMN:
        return f"Column {index[-1]} of {row.name}"
    return f"Row {index[0] if len(index) == 2 else index_text(index[:-1])} of {row.name}"


def beyond_the_format(results: Sequence[WeightResult]) -> Iterator[Finding]:
    """Quantised tensors that are further off than their format explains. The worst is first."""
    damaged = [result for result in results if result.bad_part]
    if not damaged:
        return
    rows, part, is_lost = [r.row for r in damaged], damaged[0].bad_part, damaged[0].is_lost
    assert part
    row = rows[0]
    how = f"is off by {rough(part.error)}, where {row.dtype} explains {rough(part.explained)}"
    advice = "Check how it was written, and that this is the original."
    if is_lost:
        advice = "The moved scales are too extreme for the format: clamp them, or smooth less."
    elif part.error == np.inf:
        how = "is zero in the original, or far too large here"
    elif part.misplaced:
        how += f". {percent(part.misplaced)} of its columns fit the scales of another group better"
        advice = "Check its g_idx, and the order of its scales."
    elif part.is_shifted:
        how += ". Most of that is one offset"
        advice = "Check the zero points."
    elif part.is_unrelated:
        how += ". It is unrelated to the original"
    elif part.factor is not None:
        how += f". It is about {rough(round(part.factor, 3) + 0.0)} times the original"
        advice = "Check the scales, and that this is the original."
    yield Finding(
        Id.BEYOND_THE_FORMAT,
        sum(row.count for row in rows),
        f"{_place(row, part)} {how}.{_likewise(rows[1:])} {advice}",
    )


def unquantised_differs(results: Sequence[WeightResult]) -> Iterator[Finding]:
    """Tensors that are not quantised, and yet differ by more than rounding."""
    changed = [(result.row, result.changed) for result in results if result.changed]
    if not changed:
        return
    row, count = changed[0]
    yield Finding(
        Id.UNQUANTISED_DIFFERS,
        sum(row.count for row, _ in changed),
        f"{row.name} is not quantised, and yet differs by more than rounding in {count:,} of"
        f" {counted(row.count, 'element')}.{_likewise([row for row, _ in changed[1:]])} Check that"
        " this is the original, and that any smoothing is offset in the next layer.",
    )


def moved_scales(rows: Sequence[TensorVerdict]) -> Iterator[Finding]:
    """The tensors from which moved scales were taken out."""
    if rows:
        yield Finding(
            Id.MOVED_SCALES,
            sum(row.count for row in rows),
            "Scales were moved between layers, as AWQ and SmoothQuant do. They were taken out of"
            f" {counted(len(rows), 'tensor')} before any error was measured:"
            f" {listed(sorted(row.name for row in rows), 3)}.",
        )


def _condition(assumption: Assumption) -> str:
    module, only_offset = assumption.module, "and feeds only the layers that offset it"
    return {
        Assumed.NORM_BY_WEIGHT: f"{module} multiplies by its weight {only_offset}",
        Assumed.NORM_BY_ONE_PLUS_WEIGHT: (
            f"{module} multiplies by 1 plus its weight, as in Gemma, {only_offset}"
        ),
        Assumed.RELU: f"the activation after {module} is ReLU",
        Assumed.HEAD_SIZE: f"a head of {module} has {assumption.head_size} values",
    }[assumption.what]


def assumed_architecture(assumptions: Sequence[Assumption]) -> Iterator[Finding]:
    """What had to be assumed of the model. Each is stated once, however many blocks need it."""
    kinds: dict[Assumption, str] = {}
    for assumption in assumptions:
        in_any_block = replace(assumption, module=re.sub(r"\.\d+\.", ".", assumption.module))
        kinds.setdefault(in_any_block, _condition(assumption))
    if kinds:
        likewise = ", and likewise in other blocks" if len(assumptions) > len(kinds) else ""
        yield Finding(
            Id.ASSUMED_ARCHITECTURE,
            len(assumptions),
            f"The moved scales offset each other only if {'; if '.join(kinds.values())}{likewise}."
            " That was assumed, and otherwise the model is broken. For the usual architectures,"
            " the config.json in the model's folder tells; for any, comparing the logits does.",
        )
