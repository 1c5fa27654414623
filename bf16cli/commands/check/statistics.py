"""All that the judge gathers from the batches."""

import math
from dataclasses import dataclass, field
from decimal import ROUND_CEILING, Context
from typing import Self

import numpy as np

from bf16cli.commands.check.elements import Part
from bf16cli.commands.check.record import Figures, MixedTolerance, PassesWith
from bf16cli.commands.check.value_classes import classes_of
from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import Format
from bf16cli.formats.encoding import same_values
from bf16cli.formats.rounding import uniform_draw
from bf16cli.reference.base import ErrorClass, Reference
from bf16cli.stats.deviation import Deviation, Distances
from bf16cli.stats.error_stats import ErrorStats, Example, Indexer, Largest, Worst
from bf16cli.stats.locations import Places
from bf16cli.stats.mergeable import Stats, first, merged_by
from bf16cli.stats.positions import NO_POSITIONS, distinct
from bf16cli.stats.profile import ProfileStats
from bf16cli.stats.report_options import ReportOptions
from bf16cli.stats.sums import how_many, largest, norm
from bf16cli.stats.tolerance import ToleranceStats
from bf16cli.stats.value_ranges import RegionStats

_LISTED_APART = 8
_UNDER_HALF = float(np.nextafter(np.float32(0.5), np.float32(0)))


def _round_up(value: float) -> float:
    # The margin covers the f32 arithmetic of this tool and of torch.testing.
    return float(Context(prec=3, rounding=ROUND_CEILING).create_decimal(repr(value * (1 + 2**-21))))


@dataclass
class FigureStats(Stats):
    """The measures of an output as a whole, which merge across tensors too."""

    errors: ErrorStats
    gate: ToleranceStats | None
    profile: ProfileStats | None
    largest: Largest
    fmt: Format = merged_by(first)
    forgiven: int = 0
    max_steps: int = merged_by(max, 0)
    # The L2 error of the expected values.
    floor: float = merged_by(math.hypot, 0.0)
    # The atol that is needed beside an rtol of one epsilon.
    excess: float = merged_by(max, 0.0)
    # Finite references that the format cannot hold, where the output rightly overflows too.
    right_overflows: int = 0
    apart: list[Example] = field(default_factory=list)

    @classmethod
    def empty(cls, fmt: Format, report_options: ReportOptions) -> Self:
        return cls(*report_options.empty_stats(fmt), Largest(report_options.top), fmt)

    @property
    def mismatches(self) -> int:
        return self.errors.toward_zero + self.errors.away_from_zero + self.errors.unbounded

    @property
    def is_worth_sifting(self) -> bool:
        """Few results have differed so far. A gate or a plot looks at every element anyway."""
        return not (self.gate or self.profile) and 8 * self.mismatches < self.errors.measured

    def sift(self, got: Array, reference: Array, expected: Array | None) -> Array | None:
        """Adds the results that are plainly right, and returns the places of the others.

        A result under half a ULP from its reference is the nearest value, so none is rounded here.
        None means that nothing was added.
        """
        d, bar = Distances(got, reference, self.fmt), self.errors.worst.error_to_beat
        if expected is None:
            is_plain = d.ulp <= min(bar, _UNDER_HALF)
        else:
            is_plain = (d.ulp <= min(bar, 0.5)) & (got == expected)
        places = np.flatnonzero(~is_plain)
        d.leave_out(places)
        if not d.find_maxima():
            return None
        self.floor = math.hypot(self.floor, self.errors.add_distances(d))
        self._add_excess(d)
        return places

    def _add_excess(self, d: Distances) -> None:
        # A correctly rounded element needs an atol only where it is subnormal.
        if d.max_relative > self.fmt.epsilon:
            self.excess = max(self.excess, largest(d.absolute - self.fmt.epsilon * d.size))

    def add(self, part: Part, d: Deviation, differing: Array) -> None:
        floor = self.errors.add(d, part.positions, part.inputs)
        self._add_excess(d)
        if d.mismatches or d.unbounded.size:
            self.largest.add(d, differing, part.positions, part.inputs)
        if d.mismatches:
            got, expected = d.got[differing], d.expected[differing]
            excess = np.abs(got - expected) - self.fmt.epsilon * np.abs(expected)
            self.excess, self.max_steps = max(self.excess, largest(excess)), max(self.max_steps, 1)
            least = d.expected - d.reference.astype(d.absolute.dtype, copy=False)
            floor = norm(least if d.unmeasured is None else least[~d.unmeasured])
        self.floor = math.hypot(self.floor, floor)
        if d.unmeasured is not None:
            overflows = np.isfinite(d.reference) & ~np.isfinite(d.expected)
            self.right_overflows += how_many(overflows & same_values(d.got, d.expected))
        if self.profile:
            self.profile.add(d, part.axis)

    def add_nonfinite_inputs(self, part: Part) -> None:
        self.errors.nonfinite_inputs += part.got.size
        differing = np.flatnonzero(~same_values(part.got, part.expected))
        if (places := differing[: _LISTED_APART - len(self.apart)]).size:
            listed = part.at(places)
            d = listed.deviation(self.fmt)
            self.apart += [
                Example.of(d, at, listed.positions, listed.inputs) for at in range(places.size)
            ]

    def passes_with(self) -> PassesWith:
        errors = self.errors
        if errors.unbounded:
            return PassesWith()
        mixed = MixedTolerance(_round_up(self.fmt.epsilon), _round_up(self.excess))
        return PassesWith(_round_up(errors.ulp.largest), _round_up(errors.absolute.largest), mixed)

    def record(self, index: Indexer, axis: str) -> Figures:
        errors = self.errors
        return Figures(
            **vars(errors.record(self.fmt, index)),
            mismatches=self.mismatches,
            toward_zero=errors.toward_zero,
            away_from_zero=errors.away_from_zero,
            forgiven=self.forgiven,
            max_steps=self.max_steps,
            floor_ratio=errors.absolute.norm / self.floor if self.floor else None,
            axis=axis,
            apart=[example.record(self.fmt, index) for example in self.apart[:_LISTED_APART]],
            largest=[example.record(self.fmt, index) for example in self.largest.examples],
            gate=self.gate.record() if self.gate else None,
            profile=self.profile.record(axis) if self.profile else None,
        )


@dataclass
class Stretches(Stats):
    """A fair draw from the stretches of the output in which some elements lie, wherever that is."""

    limit: int
    _drawn: list[Array] = field(default_factory=lambda: [NO_POSITIONS])

    def add(self, positions: Array, run_length: int) -> None:
        self._drawn.append(distinct(positions // run_length))

    def settle(self) -> Array:
        """The numbers of the stretches that are drawn."""
        numbers = distinct(*self._drawn)
        order = np.argsort(uniform_draw(0, 0, numbers.astype(np.uint64)))
        self._drawn = [numbers[order[: self.limit]]]
        return self._drawn[0]

    def merge(self, later: Self) -> Self:
        self._drawn += later._drawn
        if len(self._drawn) > 64:
            self.settle()
        return self


@dataclass
class Failures(Stats):
    """Some elements that are off: the worst of them, and where they lie by index and by input."""

    places: Places
    worst: Worst
    largest: Largest
    regions: RegionStats
    wrong_sign: RegionStats
    stretches: Stretches
    # How many of them belong to each of VALUE_CLASSES.
    in_classes: Array
    unbounded: int
    max_absolute: float = merged_by(max)

    @classmethod
    def of(cls, part: Part, reference: Reference, report_options: ReportOptions) -> Self:
        order, d, positions = reference.order, part.deviation(reference.fmt), part.each_position
        spots = cls(
            Places.of(order.flat(positions), d.got, order.shape, report_options.is_plotted),
            Worst(report_options.top),
            Largest(report_options.top),
            RegionStats(d.fmt),
            RegionStats(d.fmt),
            Stretches(reference.most_sampled_runs // 3),
            classes_of(part.axis, part.reference, d.fmt).sum(axis=1),
            d.unbounded.size,
            largest(d.absolute),
        )
        spots.worst.add(d, positions, part.inputs)
        spots.largest.add(d, np.arange(d.got.size), positions, part.inputs)
        spots.regions.add(d, np.ones(d.got.size, bool), part.axis)
        spots.wrong_sign.add(d, np.sign(d.got) * np.sign(d.expected) < 0, part.axis)
        spots.stretches.add(positions, reference.run_length)
        return spots


@dataclass
class VerdictStats(Stats):
    figures: FigureStats
    differing: Stretches
    # The elements that are more than one step off, by their grade.
    far: dict[ErrorClass, Failures] = field(default_factory=dict)
    beyond_tolerance: Failures | None = None
