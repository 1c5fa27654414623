"""The statistics that a pass over the output gathers. Those of its parts merge in order."""

import math
from dataclasses import dataclass, field
from decimal import ROUND_CEILING, Context
from typing import Self

import numpy as np

from bf16cli.commands.check.elements import Part
from bf16cli.commands.check.record import Figures, MixedTolerance, PassesWith
from bf16cli.commands.check.value_classes import members_of_classes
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

# How many differing elements with a NaN or inf among their inputs are listed.
_LISTED_APART = 8
_UNDER_HALF = float(np.nextafter(np.float32(0.5), np.float32(0)))


def _round_up(value: float) -> float:
    # The margin covers the f32 arithmetic of this tool and of torch.testing.
    return float(Context(prec=3, rounding=ROUND_CEILING).create_decimal(repr(value * (1 + 2**-21))))


@dataclass
class FigureStats(Stats):
    """The measures of an output as a whole, which merge across tensors too."""

    errors: ErrorStats
    tolerance: ToleranceStats | None
    profile: ProfileStats | None
    largest: Largest
    fmt: Format = merged_by(first)
    # Elements that are more than one ULP off, but within the noise of f32 arithmetic.
    forgiven: int = 0
    # The most ULP between an element and its expected value.
    max_steps: int = merged_by(max, 0)
    # The L2 error of the expected values, which is that of rounding alone.
    rounding_error: float = merged_by(math.hypot, 0.0)
    # The atol that is needed beside an rtol of one epsilon.
    needed_atol: float = merged_by(max, 0.0)
    # Finite references that the format cannot hold, where the output rightly overflows too.
    right_overflows: int = 0
    # The first few differing elements that have a NaN or inf among their inputs.
    apart: list[Example] = field(default_factory=list)

    @classmethod
    def empty(cls, fmt: Format, report_options: ReportOptions) -> Self:
        return cls(*report_options.empty_stats(fmt), Largest(report_options.top), fmt)

    @property
    def mismatches(self) -> int:
        return self.errors.toward_zero + self.errors.away_from_zero + self.errors.unbounded

    @property
    def is_worth_sifting(self) -> bool:
        """Whether few results have differed so far. A tolerance or a plot needs every element."""
        return not (self.tolerance or self.profile) and 8 * self.mismatches < self.errors.measured

    def sift(self, got: Array, reference: Array, expected: Array | None) -> Array | None:
        """Adds the results that are plainly right, and returns the places of the others.

        A result under half a ULP from its reference is the nearest value, so no reference needs
        to be rounded here. None means that nothing was added.
        """
        d, error_to_beat = Distances(got, reference, self.fmt), self.errors.worst.error_to_beat
        if expected is None:
            is_plain = d.ulp <= min(error_to_beat, _UNDER_HALF)
        else:
            is_plain = (d.ulp <= min(error_to_beat, 0.5)) & (got == expected)
        places = np.flatnonzero(~is_plain)
        d.leave_out(places)
        if not d.find_maxima():
            return None
        self.rounding_error = math.hypot(self.rounding_error, self.errors.add_distances(d))
        self._raise_needed_atol(d)
        return places

    def _raise_needed_atol(self, d: Distances) -> None:
        # A correctly rounded element needs an atol only where it is subnormal.
        if d.max_relative > self.fmt.epsilon:
            self.needed_atol = max(
                self.needed_atol, largest(d.absolute - self.fmt.epsilon * d.size)
            )

    def add(self, part: Part, d: Deviation, differing: Array) -> None:
        rounding_error = self.errors.add(d, part.positions, part.inputs)
        self._raise_needed_atol(d)
        if d.mismatches or d.unbounded.size:
            self.largest.add(d, differing, part.positions, part.inputs)
        if d.mismatches:
            got, expected = d.got[differing], d.expected[differing]
            excess = np.abs(got - expected) - self.fmt.epsilon * np.abs(expected)
            self.needed_atol = max(self.needed_atol, largest(excess))
            self.max_steps = max(self.max_steps, 1)
            unavoidable = d.expected - d.reference.astype(d.absolute.dtype, copy=False)
            rounding_error = norm(
                unavoidable if d.unmeasured is None else unavoidable[~d.unmeasured]
            )
        self.rounding_error = math.hypot(self.rounding_error, rounding_error)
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
        mixed = MixedTolerance(_round_up(self.fmt.epsilon), _round_up(self.needed_atol))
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
            floor_ratio=errors.absolute.norm / self.rounding_error if self.rounding_error else None,
            axis=axis,
            apart=[example.record(self.fmt, index) for example in self.apart[:_LISTED_APART]],
            largest=[example.record(self.fmt, index) for example in self.largest.examples],
            gate=self.tolerance.record() if self.tolerance else None,
            profile=self.profile.record(axis) if self.profile else None,
        )


@dataclass
class DrawnRuns(Stats):
    """A fair draw, in bounded memory, from the runs of neighbours that hold certain elements.

    A hash of each run's number decides, so the draw does not depend on how the work was divided.
    """

    limit: int
    _drawn: list[Array] = field(default_factory=lambda: [NO_POSITIONS])

    @classmethod
    def empty(cls, reference: Reference) -> Self:
        """A draw of as many runs as fill a third of the sample: see `draw_sample`."""
        return cls(reference.sampling.max_runs // 3)

    def add(self, positions: Array, run_length: int) -> None:
        self._drawn.append(distinct(positions // run_length))

    def draw(self) -> Array:
        """Returns the numbers of the runs that are drawn, and forgets the others."""
        numbers = distinct(*self._drawn)
        order = np.argsort(uniform_draw(0, 0, numbers.astype(np.uint64)))
        self._drawn = [numbers[order[: self.limit]]]
        return self._drawn[0]

    def merge(self, later: Self) -> Self:
        self._drawn += later._drawn
        if len(self._drawn) > 64:
            self.draw()
        return self


@dataclass
class Failures(Stats):
    """Some elements that are off: the worst of them, and where they lie by index and by input.

    They need not fail the output. `assess` decides which classes of error do.
    """

    places: Places
    # Those with the largest errors in ULP, and those with the largest absolute errors.
    worst: Worst
    largest: Largest
    # The ranges of input values in which they lie, and the same for those with the wrong sign.
    regions: RegionStats
    wrong_sign: RegionStats
    runs: DrawnRuns
    # How many of them belong to each `ValueClass`.
    per_value_class: Array
    # How many are NaN or inf on one side only.
    unbounded: int
    max_absolute: float = merged_by(max)

    @classmethod
    def of(cls, part: Part, reference: Reference, report_options: ReportOptions) -> Self:
        order, d, positions = reference.order, part.deviation(reference.fmt), part.each_position
        failures = cls(
            Places.of(order.flat(positions), d.got, order.shape, report_options.is_plotted),
            Worst(report_options.top),
            Largest(report_options.top),
            RegionStats(d.fmt),
            RegionStats(d.fmt),
            DrawnRuns.empty(reference),
            members_of_classes(part.axis, part.reference, d.fmt).sum(axis=1),
            d.unbounded.size,
            largest(d.absolute),
        )
        failures.worst.add(d, positions, part.inputs)
        failures.largest.add(d, np.arange(d.got.size), positions, part.inputs)
        failures.regions.add(d, np.ones(d.got.size, bool), part.axis)
        failures.wrong_sign.add(d, np.sign(d.got) * np.sign(d.expected) < 0, part.axis)
        failures.runs.add(positions, reference.sampling.run_length)
        return failures


@dataclass
class VerdictStats(Stats):
    """All that the verdict needs to know of the whole output."""

    figures: FigureStats
    # The runs that hold a mismatch.
    differing: DrawnRuns
    # The elements that are more than one ULP off and beyond f32 noise, by their error class. If the
    # bound is certain, `OUTSIDE` also holds those that are only one ULP off.
    far: dict[ErrorClass, Failures] = field(default_factory=dict)
    beyond_tolerance: Failures | None = None
