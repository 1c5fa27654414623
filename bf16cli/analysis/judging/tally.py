"""The verdict of `check` and `compare`, and the tally from which it follows."""

import math
from dataclasses import dataclass, field, replace
from decimal import ROUND_CEILING, Context
from typing import Any, Self

import numpy as np

from bf16cli.analysis.detail import Detail
from bf16cli.analysis.judging.regions import RegionTally
from bf16cli.analysis.judging.standard import References
from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import Format
from bf16cli.formats.encoding import same_values
from bf16cli.formats.printing import brief
from bf16cli.measures.deviation import Deviation, nonfinite_inputs
from bf16cli.measures.errors import ErrorTally, Example, Indexer, Worst
from bf16cli.measures.profile import ProfileTally, axis_values
from bf16cli.measures.sums import how_many, largest, norm
from bf16cli.measures.tally import Tally, first, merged_by
from bf16cli.measures.tolerance import GateTally
from bf16cli.records.common import Finding
from bf16cli.records.verdict import Judgement, MixedTolerance, PassesWith
from bf16cli.text import counted

# Truncation gave over 2000 down and none up; sound kernels at worst 207 and 121.
ONE_SIDED_COUNT = 20
ONE_SIDED_SHARE = 0.95
_LISTED_APART = 8


def _round_up(value: float) -> float:
    # The margin covers the f32 arithmetic of this tool and of torch.testing.
    return float(Context(prec=3, rounding=ROUND_CEILING).create_decimal(repr(value * (1 + 2**-21))))


@dataclass
class VerdictTally(Tally):
    errors: ErrorTally
    gate: GateTally | None
    profile: ProfileTally | None
    failing: Worst
    regions: RegionTally
    wrong_sign: RegionTally
    fmt: Format = merged_by(first)
    failures: int = 0
    forgiven: int = 0
    max_steps: int = merged_by(max, 0)
    # The L2 error of the expected values.
    floor: float = merged_by(math.hypot, 0.0)
    # The atol that is needed beside an rtol of one epsilon.
    excess: float = merged_by(max, 0.0)
    # Finite references that the format cannot hold, where the output rightly overflows too.
    right_overflows: int = 0
    of_nonfinite_inputs: list[Example] = field(default_factory=list)
    first_failing: Any = merged_by(first, None)
    first_differing: Any = merged_by(first, None)

    @classmethod
    def empty(cls, fmt: Format, detail: Detail) -> Self:
        return cls(*detail.tallies(fmt), Worst(detail.top), RegionTally(fmt), RegionTally(fmt), fmt)

    def add(self, batch: References, d: Deviation, failures: Array) -> None:
        self.errors.add(d, batch.start, batch.inputs)
        self.failures += failures.size
        axis = axis_values(batch.rounded, d.reference)
        floor = d.absolute
        if d.mismatches or d.unbounded.size:
            self.first_differing = self.first_differing or (
                batch.start,
                d.got,
                d.expected,
                failures,
            )
        if d.mismatches:
            self.max_steps = max(self.max_steps, 1)
            floor = np.where(d.differs, d.expected - d.reference, floor)
            self._raise_excess(d.got[d.differing], d.expected[d.differing])
            self._raise_excess(d.got[d.differing], d.reference[d.differing])
        self.floor = math.hypot(self.floor, norm(floor) if d.mismatches else d.absolute_norm)
        # A correctly rounded element needs an atol only where it is subnormal.
        if d.max_relative > self.fmt.epsilon:
            self.excess = max(self.excess, largest(d.absolute - self.fmt.epsilon * d.size))
        if failures.size:
            self.first_failing = self.first_failing or (batch.start, d.got, d.expected, failures)
            self.failing.add(d, batch.start, batch.inputs, among=failures)
            self.regions.add(d, failures, axis)
            signs = np.sign(d.got[failures]) * np.sign(d.expected[failures])
            self.wrong_sign.add(d, failures[signs < 0], axis)
        self._add_nonfinite(batch, d)
        if self.profile:
            self.profile.add(d, axis)

    def _add_nonfinite(self, batch: References, d: Deviation) -> None:
        nonfinite = nonfinite_inputs(batch.rounded.values(), d.got.size)
        if d.unmeasured is not None:
            overflows = np.isfinite(d.reference) & ~np.isfinite(d.expected)
            self.right_overflows += how_many(overflows & same_values(d.got, d.expected))
        if nonfinite is not None:
            self.errors.nonfinite_inputs += how_many(nonfinite)
            differing = np.flatnonzero(nonfinite & ~same_values(d.got, d.expected))
            room = differing[: _LISTED_APART - len(self.of_nonfinite_inputs)].tolist()
            self.of_nonfinite_inputs += [
                Example.of(d, at, batch.start, batch.inputs) for at in room
            ]

    def _raise_excess(self, got: Array, wanted: Array) -> None:
        excess = np.abs(got - wanted) - self.fmt.epsilon * np.abs(wanted)
        self.excess = max(self.excess, largest(excess))

    def _findings(self) -> list[Finding]:
        fmt, count = self.fmt, self.right_overflows
        message = (
            f"{counted(count, 'finite reference')} became {fmt.overflow_name}, as {fmt.name}"
            f" ends at {brief(fmt.max_value)}. That is correct rounding, yet the values are lost."
            " Scale the data down, or use a wider format."
        )
        return [Finding("overflow", count, message)] if count else []

    def summary(self, index: Indexer, axis: str) -> Judgement:
        """All but the cause."""
        fmt, errors = self.fmt, self.errors.record(self.fmt, index)
        if self.failing.examples:
            errors = replace(errors, worst=[e.record(fmt, index) for e in self.failing.examples])
        inward, outward = self.errors.toward_zero, self.errors.away_from_zero
        moved, mismatches = inward + outward, inward + outward + errors.nonfinite_mismatches
        one_sided = moved >= ONE_SIDED_COUNT and max(inward, outward) >= ONE_SIDED_SHARE * moved
        fails = self.failures or (one_sided and not self.gate)
        passes_with = PassesWith(None, None, None)
        if not errors.nonfinite_mismatches:
            mixed = MixedTolerance(_round_up(fmt.epsilon), _round_up(self.excess))
            passes_with = PassesWith(
                _round_up(errors.ulp_error.max), _round_up(errors.abs_error.max), mixed
            )
        return Judgement(
            verdict="fail" if fails else "close" if mismatches else "exact",
            mismatches=mismatches,
            toward_zero=inward,
            away_from_zero=outward,
            one_sided=one_sided,
            failures=self.failures,
            forgiven=self.forgiven,
            max_steps=self.max_steps,
            floor_ratio=self.errors.absolute.norm / self.floor if self.floor else None,
            passes_with=passes_with,
            cause=None,
            axis=axis,
            regions=self.regions.regions(),
            wrong_sign=self.wrong_sign.regions(),
            apart=[e.record(fmt, index) for e in self.of_nonfinite_inputs[:_LISTED_APART]],
            findings=self._findings(),
            gate=self.gate.record() if self.gate else None,
            profile=self.profile.record(axis) if self.profile else None,
            **vars(errors),
        )
