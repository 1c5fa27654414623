"""Measures how far apart the paired outputs are, and how far they may be."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bf16cli.commands.diff import thresholds
from bf16cli.commands.diff.pairing.paired import Pair
from bf16cli.commands.diff.record import Gap, OutputGap, Sides
from bf16cli.commands.diff.recorded import Output, Recording
from bf16cli.commands.diff.tolerances import allowed_error, distance, fine_tolerance, row_distances


class Measured(NamedTuple):
    pair: Pair
    gap: OutputGap
    is_coarse: bool = False
    # The error of B that is judged, and how large it may be.
    judged_error: float = 0.0
    allowed_error: float = math.inf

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
    def is_less_precise(self) -> bool:
        return self.judged_error > self.allowed_error


def noise_of(output: Output, recording: Recording) -> float:
    noise = 0.0 if output.is_discrete else distance(output.judged, output.wide)
    if output.wide.size < thresholds.FEW_VALUES and output.node is not None:
        return max(noise, recording.nodes[output.node].noise)
    return noise


def _is_coarse(output: Output, recording: Recording) -> bool:
    return output.is_coarse or (output.node is not None and recording.nodes[output.node].is_coarse)


def _worst_row(rows: Sides[Output], least_width: int) -> float:
    """Each row's distance is taken over its own norm, or over the rows' rms if that is larger."""
    apart, norms = row_distances(rows.b.wide, rows.a.wide)
    if (joined := -(-least_width // rows.a.wide.shape[1])) > 1:
        starts = np.arange(0, max(len(apart) - joined + 1, 1), joined)
        apart, norms = (np.sqrt(np.add.reduceat(each**2, starts)) for each in (apart, norms))
    scales = np.maximum(norms, np.sqrt(np.mean(norms**2)))
    return float(np.where(apart > 0, apart / scales, 0).max())


def measured(pair: Pair, sides: Sides[Recording]) -> Measured:
    names = Sides(pair.outputs.a.name, pair.outputs.b.name)
    if (rows := pair.rows) is None:
        endless = Gap(math.inf, math.inf)
        return Measured(pair, OutputGap(names, 0, False, endless, Sides(0.0, 0.0), math.inf, 0.0))
    a, b, dtypes = rows.a, rows.b, (sides.a.dtype, sides.b.dtype)
    # A side without shadows shows no noise.
    yardstick = (b, sides.b) if pair.calls.a in sides.a.unshadowed else (a, sides.a)
    noise = noise_of(*yardstick), yardstick[1].noise_dtype
    allowed, is_coarse = (
        allowed_error(*noise, dtypes),
        _is_coarse(a, sides.a) or _is_coarse(b, sides.b),
    )
    if a.is_discrete and b.is_discrete:
        gap = Gap(float(np.mean(a.real != b.real)), float(np.mean(a.wide != b.wide)))
        error = Sides(*(float(np.mean(each.real != each.wide)) for each in (a, b)))
        # Without shadows, near ties cannot be kept from falling either way.
        worst, tolerance = gap.f32, allowed if is_coarse else 0.0
        record = OutputGap(names, a.wide.size, worst <= tolerance, gap, error, worst, tolerance)
        return Measured(pair, replace(record, is_discrete=True), is_coarse)
    gap = Gap(distance(b.real, a.real), distance(b.wide, a.wide))
    # The shadows of an f32 side may start from rounded weights, which is no error of that side.
    error = Sides(
        *(
            distance(o.real, o.wide) if side.rounds else 0.0
            for o, side in ((a, sides.a), (b, sides.b))
        )
    )
    worst = _worst_row(rows, thresholds.FEW_VALUES if is_coarse else 1)
    tolerance = max(allowed if is_coarse else 0, fine_tolerance(*noise))
    record = OutputGap(names, a.wide.size, worst <= tolerance, gap, error, worst, tolerance)
    return Measured(pair, record, is_coarse, distance(b.judged, b.wide), allowed)


def has_other_order(differing: Measured) -> bool:
    if (rows := differing.pair.rows) is None or differing.is_coarse:
        return False
    a, b = (np.sort(each.wide, None) for each in (rows.a, rows.b))
    return (
        distance(b, a) <= thresholds.TIGHT_SHARE * differing.gap.tolerance < differing.gap.gap.f32
    )


def _pooled(gaps: Sequence[OutputGap]) -> OutputGap:
    """One output over all its calls. Each call weighs as much as it has values."""
    weights = [max(each.count, 1) for each in gaps]

    def rms(values: Sequence[float]) -> float:
        return float(np.sqrt(np.average(np.square(values), weights=weights)))

    worst = max(gaps, key=lambda each: (not each.agrees, each.tolerance))
    return replace(
        worst,
        count=sum(each.count for each in gaps),
        gap=Gap(rms([each.gap.narrow for each in gaps]), rms([each.gap.f32 for each in gaps])),
        error=Sides(rms([each.error.a for each in gaps]), rms([each.error.b for each in gaps])),
        worst_row=max(each.worst_row for each in gaps),
    )


def by_output(every: Sequence[Measured], first: Measured) -> list[OutputGap]:
    """The output of `first` leads, and then those that do not agree."""
    groups: dict[tuple[str, str], list[OutputGap]] = {(first.gap.name.a, first.gap.name.b): []}
    for gap in (each.gap for each in every):
        groups.setdefault((gap.name.a, gap.name.b), []).append(gap)
    lead, *others = map(_pooled, groups.values())
    return [lead, *sorted(others, key=lambda each: each.agrees)]
