"""The verdict of `check` and `compare`, and the tally from which it follows."""

import math
from dataclasses import replace
from decimal import ROUND_CEILING, Context

import numpy as np

from bf16cli.analysis.jobs.job import Batch
from bf16cli.analysis.judging.diagnosis import Suspicious
from bf16cli.analysis.judging.records import Judgement, PassesWith, Tolerance
from bf16cli.analysis.judging.regions import RegionTally
from bf16cli.analysis.measures.deviation import Deviation
from bf16cli.analysis.measures.gate import Wishes
from bf16cli.analysis.measures.profile import ProfileTally, axis_values
from bf16cli.analysis.measures.statistics import ErrorTally, Indexer, Sample, Sums, Worst
from bf16cli.analysis.measures.sums import largest, total_of_squares
from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import Format
from bf16cli.formats.encoding import same_values

# Truncation gave over 2000 down and none up; sound kernels at worst 207 and 121.
ONE_SIDED_COUNT = 20
ONE_SIDED_SHARE = 0.95
_LISTED_APART = 8


def _round_up(value: float) -> float:
    # The margin covers the f32 arithmetic of this tool and of torch.testing.
    return float(Context(prec=3, rounding=ROUND_CEILING).create_decimal(repr(value * (1 + 2**-21))))


class VerdictTally:
    def __init__(self, fmt: Format, wishes: Wishes) -> None:
        self.fmt, self.wishes = fmt, wishes
        self.errors, self.failing, self.sums = ErrorTally(wishes.top), Worst(wishes.top), Sums()
        self.regions, self.wrong_sign = RegionTally(fmt), RegionTally(fmt)
        self.profile = ProfileTally(self.fmt) if wishes.profile else None
        self.suspicious: list[Suspicious] = []
        self.apart: list[Sample] = []
        self.max_steps = 0
        # The atol that is needed beside an rtol of one epsilon.
        self.excess = 0.0

    def add(self, batch: Batch, d: Deviation, failures: Array, far_steps: int) -> None:
        self.errors.add(d, batch.start, batch.inputs)
        self.max_steps = max(self.max_steps, far_steps, int(d.mismatches > 0))
        axis = axis_values(batch.rounded, d.given_reference)
        if d.mismatches or d.one_sided.size:
            stop = batch.start + d.result.size
            self.suspicious.append(Suspicious(batch.span, batch.start, stop, bool(failures.size)))
            error, floor = (
                d.absolute[d.differing],
                d.expected[d.differing] - d.reference[d.differing],
            )
            self.sums.add(over_floor=total_of_squares(error) - total_of_squares(floor))
        if d.mismatches:
            self._raise_excess(d.result[d.differing], d.expected[d.differing])
            self._raise_excess(d.result[d.differing], d.reference[d.differing])
        # A correctly rounded element needs an atol only where it is subnormal.
        if d.max_relative > self.fmt.epsilon:
            self._raise_excess(d.result, d.reference)
        if failures.size:
            self.failing.add(d, batch.start, batch.inputs, among=failures)
            self.regions.add(d, failures, axis)
            signs = np.sign(d.result[failures]) * np.sign(d.expected[failures])
            self.wrong_sign.add(d, failures[signs < 0], axis)
        if d.apart is not None:
            differing = np.flatnonzero(d.apart & ~same_values(d.given_result, d.given_expected))
            room = differing[: _LISTED_APART - len(self.apart)].tolist()
            self.apart += [Sample.of(d, at, batch.start, batch.inputs) for at in room]
        if self.profile:
            self.profile.add(d, axis)

    def _raise_excess(self, result: Array, wanted: Array) -> None:
        excess = np.abs(result - wanted) - self.fmt.epsilon * np.abs(wanted)
        self.excess = max(self.excess, largest(excess))

    def merge(self, later: "VerdictTally") -> "VerdictTally":
        self.errors.merge(later.errors)
        self.failing.merge(later.failing.samples)
        self.sums.update(later.sums)
        self.regions.merge(later.regions)
        self.wrong_sign.merge(later.wrong_sign)
        if self.profile and later.profile:
            self.profile.merge(later.profile)
        self.suspicious += later.suspicious
        self.apart = (self.apart + later.apart)[:_LISTED_APART]
        self.max_steps, self.excess = (
            max(self.max_steps, later.max_steps),
            max(self.excess, later.excess),
        )
        return self

    def summary(self, index: Indexer, axis: str) -> Judgement:
        """All but the cause."""
        fmt, sums = self.fmt, self.errors.sums
        errors = self.errors.record(fmt, index)
        if self.failing.samples:
            errors = replace(errors, worst=[s.record(fmt, index) for s in self.failing.samples])
        inward, outward = int(sums["inward"]), int(sums["outward"])
        moved, mismatches = inward + outward, inward + outward + errors.nonfinite_mismatches
        one_sided = moved >= ONE_SIDED_COUNT and max(inward, outward) >= ONE_SIDED_SHARE * moved
        fails = self.sums["failures"] or (one_sided and not self.wishes.gate)
        squares = sums["absolute_squares"]
        floor = squares - self.sums["over_floor"]
        passes_with = PassesWith(None, None, None)
        if not errors.nonfinite_mismatches:
            mixed = Tolerance(_round_up(fmt.epsilon), _round_up(self.excess))
            passes_with = PassesWith(
                _round_up(errors.ulp_error.max), _round_up(errors.abs_error.max), mixed
            )
        return Judgement(
            verdict="fail" if fails else "close" if mismatches else "exact",
            mismatches=mismatches,
            toward_zero=inward,
            away_from_zero=outward,
            one_sided=one_sided,
            failures=int(self.sums["failures"]),
            forgiven=int(self.sums["forgiven"]),
            max_steps=self.max_steps,
            floor_ratio=math.sqrt(squares / floor) if floor > 0 else None,
            passes_with=passes_with,
            cause=None,
            axis=axis,
            regions=self.regions.regions(),
            wrong_sign=self.wrong_sign.regions(),
            errors=errors,
            apart=[sample.record(fmt, index) for sample in self.apart],
            gate=self.wishes.gate.record(self.sums),
        )
