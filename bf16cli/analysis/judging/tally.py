"""All that the judge gathers from the batches."""

import math
from dataclasses import dataclass, field, replace
from decimal import ROUND_CEILING, Context
from typing import Self

import numpy as np

from bf16cli.analysis.detail import Detail
from bf16cli.analysis.judging.picked import Picked
from bf16cli.analysis.judging.standard import Grade, References, Standard
from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import Format
from bf16cli.formats.encoding import same_values
from bf16cli.formats.rounding import uniform_draw
from bf16cli.measures.deviation import NO_POSITIONS, Deviation, nonfinite_inputs
from bf16cli.measures.errors import ErrorTally, Example, Indexer, Worst
from bf16cli.measures.places import Places
from bf16cli.measures.profile import ProfileTally, axis_values
from bf16cli.measures.regions import RegionTally
from bf16cli.measures.sums import how_many, largest, norm
from bf16cli.measures.tally import Tally, first, merged_by
from bf16cli.measures.tolerance import GateTally
from bf16cli.records.verdict import Figures, MixedTolerance, PassesWith

_LISTED_APART = 8


def _round_up(value: float) -> float:
    # The margin covers the f32 arithmetic of this tool and of torch.testing.
    return float(Context(prec=3, rounding=ROUND_CEILING).create_decimal(repr(value * (1 + 2**-21))))


@dataclass
class FigureTally(Tally):
    """The measures of an output as a whole, which merge across tensors too."""

    errors: ErrorTally
    gate: GateTally | None
    profile: ProfileTally | None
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
    def empty(cls, fmt: Format, detail: Detail) -> Self:
        return cls(*detail.tallies(fmt), fmt)

    @property
    def mismatches(self) -> int:
        return self.errors.toward_zero + self.errors.away_from_zero + self.errors.unbounded

    def add(self, batch: References, d: Deviation) -> None:
        self.errors.add(d, batch.start, batch.inputs)
        self.floor = math.hypot(
            self.floor, self._add_mismatches(d) if d.mismatches else d.absolute_norm
        )
        # A correctly rounded element needs an atol only where it is subnormal.
        if d.max_relative > self.fmt.epsilon:
            self.excess = max(self.excess, largest(d.absolute - self.fmt.epsilon * d.size))
        if d.unmeasured is not None:
            overflows = np.isfinite(d.reference) & ~np.isfinite(d.expected)
            self.right_overflows += how_many(overflows & same_values(d.got, d.expected))
        if (nonfinite := nonfinite_inputs(batch.rounded.values(), d.got.size)) is not None:
            self.errors.nonfinite_inputs += how_many(nonfinite)
            differing = np.flatnonzero(nonfinite & ~same_values(d.got, d.expected))
            room = differing[: _LISTED_APART - len(self.apart)].tolist()
            self.apart += [Example.of(d, at, batch.start, batch.inputs) for at in room]
        if self.profile:
            self.profile.add(d, axis_values(batch.rounded, d.reference))

    def _add_mismatches(self, d: Deviation) -> float:
        """Returns the batch's floor."""
        self.max_steps, at = max(self.max_steps, 1), d.differing
        got, expected = d.got[at], d.expected[at]
        self.excess = max(
            self.excess, largest(np.abs(got - expected) - self.fmt.epsilon * np.abs(expected))
        )
        if isinstance(at, slice):
            return norm(expected - d.reference)
        # A few mismatches are swapped out of the norm, unless that would cancel.
        if (own := norm(d.absolute[at])) < d.absolute_norm / 2:
            others = d.absolute_norm * math.sqrt(1 - (own / d.absolute_norm) ** 2)
        else:
            others = norm(d.absolute * ~d.differs)
        return math.hypot(others, norm(expected - d.reference[at]))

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
            gate=self.gate.record() if self.gate else None,
            profile=self.profile.record(axis) if self.profile else None,
        )


@dataclass
class Stretches(Tally):
    """A fair draw from the stretches of the output in which some elements lie, wherever that is."""

    limit: int
    _drawn: list[Array] = field(default_factory=lambda: [NO_POSITIONS])

    def add(self, positions: Array, stretch: int) -> None:
        """The positions are in order."""
        numbers = positions // stretch
        self._drawn += [numbers[:1], numbers[1:][numbers[1:] != numbers[:-1]]]

    def settle(self) -> Array:
        """The numbers of the stretches that are drawn."""
        numbers = np.unique(np.concatenate(self._drawn))
        order = np.argsort(uniform_draw(0, 0, numbers.astype(np.uint64)))
        self._drawn = [numbers[order[: self.limit]]]
        return self._drawn[0]

    def merge(self, later: Self) -> Self:
        self._drawn += later._drawn
        if len(self._drawn) > 64:
            self.settle()
        return self


@dataclass
class Spots(Tally):
    """Some elements that are off: the worst of them, and where they lie by index and by input."""

    places: Places
    worst: Worst
    regions: RegionTally
    wrong_sign: RegionTally
    stretches: Stretches
    unbounded: int
    max_absolute: float = merged_by(max)

    @classmethod
    def of(cls, picked: Picked, at: Array, standard: Standard, detail: Detail) -> Self:
        order, d, axis = standard.order, picked.deviation, picked.axis
        worst = Worst(detail.top)
        worst.add(d, 0, picked.inputs, among=at)
        worst.examples = [
            replace(e, position=int(picked.positions[e.position])) for e in worst.examples
        ]
        spots = cls(
            Places.of(order.flat(picked.positions[at]), d.got[at], order.shape, detail.is_plotted),
            worst,
            RegionTally(d.fmt),
            RegionTally(d.fmt),
            Stretches(standard.affordable_stretches // 3),
            how_many(np.isin(at, d.unbounded)) if d.unbounded.size else 0,
            largest(d.absolute[at]),
        )
        spots.regions.add(d, at, axis)
        spots.wrong_sign.add(d, at[np.sign(d.got[at]) * np.sign(d.expected[at]) < 0], axis)
        spots.stretches.add(picked.positions[at], standard.stretch)
        return spots


@dataclass
class VerdictTally(Tally):
    figures: FigureTally
    differing: Stretches
    # The elements that are more than one step off, by their grade.
    far: dict[Grade, Spots] = field(default_factory=dict)
    beyond_tolerance: Spots | None = None
