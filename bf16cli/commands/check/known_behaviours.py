"""Judges an output against a kernel that has a known behaviour, such as a sum split into parts.

That is tried for the behaviours that the user allows, and for those that a GPU cannot avoid. The
output is `usual` if the behaviour accounts for all its errors, and fails for any other fault.

Most behaviours can be repeated, once the right variant is found: the replay must then give the
sampled results. Of the others only the size of the errors is known, and they widen the error bound.

Start at `_Search.verdict`. These behaviours are not those of the frameworks' own kernels, which
every error bound includes already: see `ErrorClass`.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from bf16cli.commands.check import thresholds
from bf16cli.commands.check.allowed import (
    ROUNDINGS,
    as_meant,
    is_better,
    names,
    with_allowed_rounding,
)
from bf16cli.commands.check.departures import has_no_fault, is_explained
from bf16cli.commands.check.faults import thresholds as fault_thresholds
from bf16cli.commands.check.faults.fit import excess, total_misfit
from bf16cli.commands.check.record import Cause, CheckRecord, Reason
from bf16cli.commands.check.run import judge
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array, round_array, spacing
from bf16cli.formats.encoding import same_values
from bf16cli.formats.rounding import Mode, Rounding
from bf16cli.reference.base import ErrorClass
from bf16cli.reference.computation import Computation, KnownBehaviour
from bf16cli.reference.method import Replay
from bf16cli.report.ids import Id
from bf16cli.stats.report_options import ReportOptions
from bf16cli.stats.sums import how_many
from bf16cli.stats.workers import Workers
from bf16cli.tensors.tensor import Tensor

# Every variant is tried on the first number of results, and the best on the second.
_PROBED, _CONFIRMED = 64, 2048
# The causes that mean a rounding inside the kernel. An approximate function is mistaken for them.
_ROUNDING_CAUSES = {Id.STEPWISE, Id.ROUNDED_CONSTANT}
# The causes that only describe noise. A behaviour with a wider error bound may replace one of
# these, or a cause that the user allows, but no other.
_NOISE_CAUSES = {*_ROUNDING_CAUSES, Id.F32_FORMULA, Id.FLUSH_TO_ZERO}
# To allow these takes effect in input_casts.py and rounded_constants.py, and not here.
_DEPARTURE_CAUSES = {Id.CAST_INPUTS, Id.BF16_INPUTS, Id.TF32_INPUTS, Id.ROUNDED_CONSTANT}


def judge_allowing(
    computation: Computation, got: Tensor, options: ReportOptions, workers: Workers
) -> CheckRecord:
    """As `judge`, but a behaviour that is allowed or unavoidable is no fault."""

    def judged(rounding: Rounding) -> CheckRecord:
        method = replace(computation.method, rounding=rounding)
        variant = computation if method == computation.method else computation.with_method(method)
        return _Search(variant, got, options, workers).verdict()

    return with_allowed_rounding(judged, computation.method.rounding, options.allowed)


def can_be_allowed(cause: Id, computation: Computation) -> bool:
    """Whether `allow` with that cause would change how this computation's output is judged."""
    if cause in _DEPARTURE_CAUSES or cause in ROUNDINGS:
        return True
    return cause not in computation.unavoidable and any(computation.behaviours({cause}))


def _half_from_each_side(mask: Array, count: int) -> Array:
    """About so many indexes, half of them where the mask is set and half where it is not."""
    parts = (np.flatnonzero(each) for each in (mask, ~mask))
    return np.sort(np.concatenate([part[:: 1 + 2 * part.size // count] for part in parts]))


@fast_dataclass
class _SampledResults:
    """Some results of the output, with which a replay is compared."""

    computation: Computation
    positions: Array
    got: Array
    exact: Array
    # How far they may be from a replay of the right variant. None if that gives every bit.
    noise: Array | None

    def errors(self, values: Array) -> Array:
        """How far each value lies outside the interval of numbers that round to the output."""
        fmt, rounding = self.computation.fmt, self.computation.method.rounding
        # A directed rounding has all of that interval on one side.
        side = {Mode.TRUNCATE: np.sign(self.got), Mode.DOWN: 1, Mode.UP: -1}.get(rounding.mode, 0)
        errors = excess(self.got, values - side * spacing(self.got, fmt) / 2, fmt)
        return np.where(same_values(round_array(values, fmt, rounding), self.got), 0, errors)

    def misfit(self, values: Array) -> float:
        units = spacing(self.got, self.computation.fmt) if self.noise is None else self.noise
        return total_misfit(np.nan_to_num(self.errors(values) / units))

    def thinned(self, count: int) -> "_SampledResults":
        """About so many of them. Up to half are mismatches, which tell the variants apart."""
        at = _half_from_each_side(self.errors(self.exact) > 0, count)
        noise = None if self.noise is None else self.noise[at]
        return _SampledResults(
            self.computation, self.positions[at], self.got[at], self.exact[at], noise
        )

    def replays(self, behaviours: Sequence[KnownBehaviour]) -> list[Array]:
        return self.computation.replays_at([b.computation for b in behaviours], self.positions)

    def are_nearer_to(self, values: Array) -> bool:
        """Whether the values fit them clearly better than the exact results do."""
        return fault_thresholds.EXPLAINING_RATIO * self.misfit(values) < self.misfit(self.exact)

    def are_repeated_by(self, values: Array, replay: Replay) -> bool:
        """Whether the values account for all their errors, or nearly all if the replay is rough."""
        left = how_many(self.errors(values) > (0 if self.noise is None else self.noise))
        share = 0 if replay is Replay.EXACT else thresholds.MAX_SHARE_LEFT
        return left <= share * how_many(self.errors(self.exact) > 0)


@fast_dataclass(eq=False)
class _Search:
    """Looks for the known behaviour that accounts for an output's errors."""

    computation: Computation
    got: Tensor
    options: ReportOptions
    workers: Workers

    def verdict(self) -> CheckRecord:
        # Even a pass may need another cause: an approximate function looks like rounded steps.
        may_be_misnamed = self._plain_verdict.verdict != "close" and names(
            self._plain_verdict, _ROUNDING_CAUSES
        )
        if has_no_fault(self._plain_verdict) and not may_be_misnamed:
            return self._plain_verdict
        ids = {*map(Id, self.options.allowed), *self.computation.unavoidable}
        behaviours = list(self.computation.behaviours(ids))
        best = self._plain_verdict
        # First those that can be replayed, since a replay is the stronger evidence.
        if repeatable := [each for each in behaviours if each.replay is not Replay.NONE]:
            best, is_settled = self._by_replay(repeatable)
            if is_settled:
                return best
        # Then those that only widen the error bound.
        for behaviour in (each for each in behaviours if each.replay is Replay.NONE):
            if not (other := self._by_error_bound(behaviour)):
                continue
            if has_no_fault(other):
                return other
            if not has_no_fault(best) and (is_better(other, best) or names(best, ids)):
                best = other
        return best if is_explained(best) else self._with_approximation_named(best)

    @cached_property
    def _plain_verdict(self) -> CheckRecord:
        """The verdict for a kernel that has no such behaviour."""
        return judge(self.computation.reference, self.got, self.options, self.workers)

    @cached_property
    def _results(self) -> _SampledResults:
        computation = self.computation
        positions = computation.sample_positions()
        got, exact = self._got_at(positions), computation.reference.at(positions).exact
        return _SampledResults(computation, positions, got, exact, computation.noise_at(positions))

    def _by_replay(self, behaviours: Sequence[KnownBehaviour]) -> tuple[CheckRecord, bool]:
        """The verdict for the variant that fits best, and whether that settles the matter."""
        plain = self._plain_verdict
        probe, sample = self._results.thinned(_PROBED), self._results.thinned(_CONFIRMED)
        best = behaviours[int(np.argmin([probe.misfit(v) for v in probe.replays(behaviours)]))]
        (values,) = sample.replays([best])
        if not sample.are_nearer_to(values):
            # No variant shows, but a gross fault may be hiding it. If that fault has no name yet,
            # it may get one beside the best variant. The output cannot pass this way.
            if is_explained(plain):
                return plain, False
            other = judge(best.computation.reference, self.got, self.options, self.workers)
            return other if not has_no_fault(other) and is_explained(other) else plain, False
        other = self._verdict_against(best)
        if sample.are_repeated_by(values, best.replay):
            return other, True
        if has_no_fault(plain):
            return plain, True
        if not has_no_fault(other):
            return other, False
        # The variant's error bound holds the output, but its replay does not give it: no pass.
        message = f"{best.description} But that accounts for only a part of the errors."
        return replace(plain, cause=Cause(Id.UNEXPLAINED, 0.0, message)), False

    def _by_error_bound(self, behaviour: KnownBehaviour) -> CheckRecord | None:
        """The verdict with the behaviour's wider error bound, unless that cannot be the reason."""
        plain, passes = self._plain_verdict, has_no_fault(self._plain_verdict)
        if is_explained(plain) and not names(plain, _NOISE_CAUSES | self.options.allowed):
            return None
        # An output that passes already gains nothing from a bound that allows more rounding.
        if passes and behaviour.reported_as in _ROUNDING_CAUSES:
            return None
        # To judge the whole output takes time, so a behaviour that the user did not name must first
        # fit the sample.
        if behaviour.id not in self.options.allowed and not self._fits_sample(behaviour):
            return None
        if self._is_look_alike(behaviour):
            return None
        other = self._verdict_against(behaviour)
        # An output that passes anyway gets the behaviour only if it needs no other.
        needs_other = any(finding.id in _ROUNDING_CAUSES for finding in other.findings)
        return None if passes and (needs_other or not has_no_fault(other)) else other

    def _fits_sample(self, behaviour: KnownBehaviour) -> bool:
        """Whether the behaviour's error bound holds the worst elements and the sampled ones."""
        worst = (
            ErrorClass.FLUSHED if has_no_fault(self._plain_verdict) else ErrorClass.ONE_ULP_OUTSIDE
        )

        def fit(positions: Array) -> bool:
            wider = behaviour.computation.reference
            return not positions.size or bool(
                wider.at(positions).error_classes(self._got_at(positions)).max() <= worst
            )

        order = self.computation.order
        flat = [
            np.ravel_multi_index(each.index, order.shape) for each in self._plain_verdict.largest
        ]
        if not fit(np.sort(order.position(np.array(flat, np.intp)))):
            return False
        sample = self._results
        return fit(sample.positions[sample.errors(sample.exact) > 0])

    def _got_at(self, positions: Array) -> Array:
        return self.computation.order.applied(self.got).take(positions).astype(np.float32)

    def _is_look_alike(self, behaviour: KnownBehaviour) -> bool:
        """Whether the output is that of a faulty kernel which only resembles the behaviour."""
        if not behaviour.look_alike or not names(self._plain_verdict, {Id.F32_FORMULA}):
            return False
        record = judge(behaviour.look_alike.reference, self.got, self.options, self.workers)
        return record.mismatches <= thresholds.MAX_SHARE_LEFT * self._plain_verdict.mismatches

    def _verdict_against(self, behaviour: KnownBehaviour) -> CheckRecord:
        """The verdict against a kernel that has the behaviour, reported under its own id."""
        is_allowed = behaviour.id in self.options.allowed
        options = replace(self.options, allowed=self.options.allowed | {behaviour.reported_as})
        record = judge(behaviour.computation.reference, self.got, options, self.workers)
        findings = [each for each in record.findings if each.id != behaviour.reported_as]
        record = replace(record, findings=findings, compute=self.computation.method.compute.value)
        record = as_meant(record, behaviour.id, behaviour.description, is_allowed)
        if self.options.is_strict and not is_allowed and has_no_fault(record):
            headline = f"{record.headline or ''} That passes without `strict`.".strip()
            return replace(record, verdict="fail", reason=Reason.STRICT, headline=headline)
        return record

    def _with_approximation_named(self, record: CheckRecord) -> CheckRecord:
        """Names an approximate function as the cause of a failure, if its error bound would hold.

        In an f32 output it is a fault. No fault model can name it, since it cannot be replayed.
        """
        cause = Id.APPROXIMATE_FUNCTION
        if cause in self.computation.unavoidable or cause in self.options.allowed:
            return record
        for behaviour in self.computation.behaviours({cause}):
            if (other := self._by_error_bound(behaviour)) and has_no_fault(other):
                message = f"{behaviour.description} An f32 result needs the accurate function."
                return replace(record, cause=Cause(cause, 1.0, message))
        return record
