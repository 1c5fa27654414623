"""Measures how far apart the paired outputs are, and how far they may be."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bf16cli.commands.diff import thresholds
from bf16cli.commands.diff.outliers import levelled
from bf16cli.commands.diff.pairing.paired import Pair
from bf16cli.commands.diff.record import Gap, OutputGap, Sides
from bf16cli.commands.diff.recorded import Output, Recording
from bf16cli.commands.diff.tolerances import (
    allowed_error,
    distance,
    fine_tolerance,
    judged_rows,
    worst_row,
)


class Measured(NamedTuple):
    pair: Pair
    gap: OutputGap
    # The error of B that is judged, and how large it may be.
    judged_error: float = 0.0
    allowed_error: float = math.inf

    @property
    def is_coarse(self) -> bool:
        return self.gap.is_coarse

    @property
    def call_numbers(self) -> Sides[int]:
        return Sides(self.pair.calls.a + 1, self.pair.calls.b + 1)

    @property
    def could_miss(self) -> float:
        """Code without shadows is held only to its error."""
        has_other_code = self.pair.outputs.a.has_other_code or self.pair.outputs.b.has_other_code
        is_measured = has_other_code and self.allowed_error < math.inf
        return max(self.gap.tolerance, self.allowed_error if is_measured else 0)

    @property
    def plain_gap(self) -> float:
        """That of the worst row, if no small value and no small row is judged by its own size."""
        rows = self.pair.unscaled or self.pair.rows
        is_fine = rows and not (self.is_coarse or self.gap.is_discrete)
        return worst_row(rows.b.wide, rows.a.wide, 1) if rows and is_fine else math.inf

    @property
    def is_less_precise(self) -> bool:
        return self.judged_error > self.allowed_error


def noise_of(output: Output, recording: Recording) -> float:
    noise = 0.0 if output.is_discrete else distance(output.judged, output.wide)
    if output.wide.size < thresholds.FEW_VALUES and output.node is not None:
        return max(noise, recording.nodes[output.node].noise)
    return noise


def _is_coarse(output: Output, recording: Recording) -> bool:
    return output.is_coarse or (output.node is not None and recording.nodes[output.node].is_coarse)


def rms(values: Sequence[float], weights: Sequence[int] | None = None) -> float:
    return float(np.sqrt(np.average(np.square(values), weights=weights))) if values else 0.0


class _Usual(NamedTuple):
    """One output over all its calls, of which each may have too few rows to judge by."""

    noise_a: float
    noise_b: float
    rows: int


def _usual(pairs: Sequence[Pair], sides: Sides[Recording]) -> _Usual:
    every = [pair.rows for pair in pairs if pair.rows]
    counts = [len(rows.a.wide) for rows in every]
    noise_a = rms([noise_of(rows.a, sides.a) for rows in every], counts)
    return _Usual(noise_a, rms([noise_of(rows.b, sides.b) for rows in every], counts), sum(counts))


def _allowance(
    pair: Pair, rows: Sides[Output], sides: Sides[Recording], usual: _Usual
) -> tuple[float, float]:
    """The fine tolerance, and how large an error the narrow format explains."""
    # A side without shadows shows no noise.
    is_blind = pair.calls.a in sides.a.unshadowed
    output, side = (rows.b, sides.b) if is_blind else (rows.a, sides.a)
    noise = max(noise_of(output, side), usual.noise_b if is_blind else usual.noise_a)
    dtypes = sides.a.dtype, sides.b.dtype
    allowed = allowed_error(noise, side.noise_dtype, dtypes)
    is_usually_worse = usual.noise_b > allowed_error(usual.noise_a, side.noise_dtype, dtypes)
    is_chance = len(output.wide) < thresholds.FEW_ROWS and not (
        is_usually_worse and usual.rows >= thresholds.FEW_ROWS
    )
    factor = thresholds.ROW_BY_CHANCE if is_chance else 1
    return fine_tolerance(noise, side.noise_dtype), allowed * factor


def _names(pair: Pair) -> Sides[str]:
    return Sides(pair.outputs.a.name, pair.outputs.b.name)


def _of_integers(pair: Pair, rows: Sides[Output], tolerance: float, is_coarse: bool) -> Measured:
    a, b = rows.a, rows.b
    gap = Gap(float(np.mean(a.real != b.real)), float(np.mean(a.wide != b.wide)))
    error = Sides(*(float(np.mean(each.real != each.wide)) for each in (a, b)))
    agrees = gap.f32 <= tolerance
    record = OutputGap(_names(pair), a.wide.size, agrees, gap, error, gap.f32, tolerance)
    return Measured(pair, replace(record, is_discrete=True, is_coarse=is_coarse))


def _measured(pair: Pair, sides: Sides[Recording], usual: _Usual) -> Measured:
    if (rows := pair.rows) is None:
        endless, none = Gap(math.inf, math.inf), Sides(0.0, 0.0)
        return Measured(pair, OutputGap(_names(pair), 0, False, endless, none, math.inf, 0.0))
    a, b = rows.a, rows.b
    tolerance, allowed = _allowance(pair, rows, sides, usual)
    is_coarse = _is_coarse(a, sides.a) or _is_coarse(b, sides.b)
    if a.is_discrete and b.is_discrete:
        # Without shadows, near ties cannot be kept from falling either way.
        return _of_integers(pair, rows, allowed if is_coarse else 0.0, is_coarse)

    # Do they compute the same thing?
    if is_coarse or a.wide.shape[1] < thresholds.MIN_WIDTH:
        worst = worst_row(b.wide, a.wide, thresholds.FEW_VALUES if is_coarse else 1)
    else:
        worst, tolerance = judged_rows(b.wide, a, sides.a.noise_dtype, tolerance)
    row_errors = Sides(*(worst_row(o.judged, o.wide, thresholds.FEW_VALUES) for o in (a, b)))
    if is_coarse:
        tolerance = max(tolerance, allowed)
        # Some rows are far more sensitive than the others, and A's worst shows how much.
        if sides.a.rounds and row_errors.a < math.inf:
            tolerance = max(tolerance, row_errors.a * thresholds.ROW_BY_CHANCE)
    gap = Gap(distance(b.real, a.real), distance(b.wide, a.wide))
    # The shadows of an f32 side may start from rounded weights, which is no error of that side.
    error_a = distance(a.real, a.wide) if sides.a.rounds else 0.0
    error = Sides(error_a, distance(b.real, b.wide) if sides.b.rounds else 0.0)
    record = OutputGap(_names(pair), a.wide.size, worst <= tolerance, gap, error, worst, tolerance)
    record = replace(record, is_coarse=is_coarse, is_scaled=pair.unscaled is not None)
    if error.a == error.b == math.inf:
        return Measured(pair, record)

    # Does B lose more, as a whole or else in its worst row?
    judged = distance(b.judged, b.wide)
    in_a_row = allowed_error(row_errors.a, sides.a.noise_dtype, (sides.a.dtype, sides.b.dtype))
    allowed_in_a_row = max(allowed, in_a_row) * thresholds.ROW_BY_CHANCE
    if judged <= allowed and row_errors.b > allowed_in_a_row and not is_coarse:
        record = replace(record, row_errors=row_errors)
        judged = allowed * row_errors.b / allowed_in_a_row
    return Measured(pair, record, judged, allowed)


def measure(pairs: Sequence[Pair], sides: Sides[Recording]) -> list[Measured]:
    pairs = list(map(levelled, pairs))
    groups: dict[str, list[Pair]] = {}
    for pair in pairs:
        groups.setdefault(pair.outputs.a.name, []).append(pair)
    usual = {name: _usual(group, sides) for name, group in groups.items()}
    return [_measured(pair, sides, usual[pair.outputs.a.name]) for pair in pairs]


def has_other_order(differing: Measured) -> bool:
    if (rows := differing.pair.rows) is None or differing.is_coarse:
        return False
    a, b = (np.sort(each.wide, None) for each in (rows.a, rows.b))
    return (
        distance(b, a) <= thresholds.TIGHT_SHARE * differing.gap.tolerance < differing.gap.gap.f32
    )


def swapped_with(differing: Measured, every: Sequence[Measured]) -> str | None:
    """Another of A's outputs that has the values of B's, and that differs from its own partner."""
    ours = differing.pair.outputs.b.wide
    for each in every:
        theirs = each.pair.outputs.a
        is_other = each is not differing and each.pair.calls == differing.pair.calls
        is_alike = is_other and not each.gap.agrees and theirs.wide.shape == ours.shape
        if is_alike and np.ptp(ours) and distance(ours, theirs.wide) <= each.gap.tolerance:
            return theirs.name
    return None


def _pooled(gaps: Sequence[OutputGap]) -> OutputGap:
    """One output over all its calls. Each call weighs as much as it has values."""
    weights = [max(each.count, 1) for each in gaps]

    def mean(values: Sequence[float]) -> float:
        return rms(values, weights)

    worst = max(gaps, key=lambda each: (not each.agrees, each.tolerance))
    return replace(
        worst,
        count=sum(each.count for each in gaps),
        gap=Gap(mean([each.gap.narrow for each in gaps]), mean([each.gap.f32 for each in gaps])),
        error=Sides(mean([each.error.a for each in gaps]), mean([each.error.b for each in gaps])),
        worst_row=max(each.worst_row for each in gaps),
        is_scaled=any(each.is_scaled for each in gaps),
        row_errors=next(filter(None, (each.row_errors for each in gaps)), None),
    )


def by_output(every: Sequence[Measured], first: Measured) -> list[OutputGap]:
    """The output of `first` leads, and then those that do not agree."""
    groups: dict[tuple[str, str], list[OutputGap]] = {(first.gap.name.a, first.gap.name.b): []}
    for gap in (each.gap for each in every):
        groups.setdefault((gap.name.a, gap.name.b), []).append(gap)
    lead, *others = map(_pooled, groups.values())
    return [lead, *sorted(others, key=lambda each: each.agrees)]
