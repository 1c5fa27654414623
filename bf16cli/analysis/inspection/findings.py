"""What `op` and `eval` notice by themselves. Each finding is one class, listed in WATCHES."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bf16cli.analysis.inspection.sums import NarrowTotal, RoundedNormaliser, SumOverflow
from bf16cli.analysis.inspection.watch import Elements, Outcome, Watch
from bf16cli.engine.problem import Problem
from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import BF16, F16, IntegerFormat
from bf16cli.formats.printing import brief, rough
from bf16cli.measures.deviation import nonfinite_inputs
from bf16cli.measures.sums import how_many, ratio
from bf16cli.ops.op import Compute
from bf16cli.records.common import Finding
from bf16cli.text import counted, percent, spelled

_USE_LOGITS = "Use bce_with_logits, or keep the loss in f32."


def _ends(problem: Problem) -> str:
    return f"{problem.fmt.name} ends at {brief(problem.fmt.max_value)}"


class RowSum(Watch):
    id = "row-sum"
    # Rounding each probability moves a row's sum by under 0.4%.
    TOLERANCE = 0.02

    def findings(self, run: Outcome) -> Iterator[Finding]:
        rows = run.problem.job.count // run.problem.job.length
        if (
            not run.problem.call.variant.backward
            and abs(run.result_total / rows - 1) > self.TOLERANCE
        ):
            subject = "The row adds" if rows == 1 else "On average a row adds"
            message = f"{subject} up to {run.result_total / rows:.4g}, not 1."
            yield Finding(self.id, rows, f"{message} Take the softmax in f32.")


class StalledSum(Watch):
    id, is_general = "stalled-sum", True

    def findings(self, run: Outcome) -> Iterator[Finding]:
        if stall := run.stall:
            fmt, job = run.problem.method.accumulator or run.problem.fmt, run.problem.job
            rows = f"in {counted(run.stalled_rows, 'row')}. Row {stall.row}"
            has_rows = job.count > job.length and not run.problem.call.reduction
            yield Finding(
                self.id,
                run.stalled_rows,
                f"With a {fmt.name} accumulator the sum stops growing"
                f" {rows if has_rows else 'early. It'} stops at {brief(stall.value)},"
                f" where the spacing is {brief(fmt.spacing(stall.value))}: from element"
                f" {stall.column} on, terms worth {brief(stall.lost)} are lost."
                " Accumulate in f32, or round stochastically.",
            )


@dataclass
class SaturatedProbability(Watch):
    id = "saturated-probability"
    at_zero: int = 0
    at_one: int = 0
    opposite_targets: int = 0
    error: float = 0.0

    def add(self, seen: Elements, problem: Problem) -> None:
        given, (cast, target, *_) = seen.inputs[0], seen.rounded
        high, low = (cast == 1) & (given < 1), (cast == 0) & (given > 0)
        harmed = (high & (target < 1)) | (low & (target > 0))
        self.count += how_many(harmed)
        self.at_zero += how_many(low)
        self.at_one += how_many(high)
        self.opposite_targets += how_many(harmed & (target == 1 - cast))
        self.error += float(seen.absolute[harmed].sum(dtype=np.float64))

    def message(self, run: Outcome) -> str:
        call, errors = run.problem.call, run.errors
        side = "1.0" if not self.at_zero else "0 or 1" if self.at_one else "0"
        have, cost = ("has", "costs 100") if self.count == 1 else ("have", "cost 100 each")
        harm = "a target on the other side"
        is_plain_loss = call.inputs == call.op.inputs
        if is_plain_loss and self.opposite_targets == self.count and side != "0 or 1":
            harm = f"target {int(side == '0')} and {cost}"
        if share := min(1, ratio(self.error, errors.abs_error.mean * errors.measured)):
            harm += f": {percent(share)} of the error"
        saturated = counted(self.at_zero + self.at_one, "prediction rounds", "predictions round")
        return (
            f"{saturated} to {side} (saturation). {spelled(self.count)} {have} {harm}."
            f" {_USE_LOGITS}"
        )


class EpsilonUnderflow(Watch):
    id = "epsilon-underflow"

    def matches(self, seen: Elements, problem: Problem) -> Array | None:
        if not problem.call.variant.backward or problem.fmt.min_positive < 1e-12:
            return None
        return np.isin(seen.rounded[0], (0, 1)) & ~np.isfinite(seen.result)

    def message(self, run: Outcome) -> str:
        return (
            f"{self.results('divide')} by zero, since the epsilon 1e-12 rounds to 0 in"
            f" {run.problem.fmt.name}: {self.example(run)}. {_USE_LOGITS}"
        )


class NotLogProbabilities(Watch):
    id, needs_damage = "not-log-probabilities", False

    def matches(self, seen: Elements, problem: Problem) -> Array:
        return np.broadcast_to(seen.inputs[0] > 0, seen.result.shape)

    def message(self, run: Outcome) -> str:
        return (
            f"{self.results('exceed', 'input')} 0, which no log-probability does. kl_div takes"
            " the log_softmax of the prediction first, and then the target."
        )


class CloseDistributions(Watch):
    id, explains = "close-distributions", ("cancellation", "input-rounding")
    # A well-conditioned op stays near one epsilon.
    EPSILONS = 4

    def findings(self, run: Outcome) -> Iterator[Finding]:
        l2, fmt = run.errors.rel_error.l2_finite, run.problem.fmt
        is_finite = not run.errors.nonfinite_mismatches and math.isfinite(run.change)
        if run.problem.call.variant.backward or run.earlier or not is_finite:
            return
        if max(l2, run.change) > self.EPSILONS * fmt.epsilon:
            total = f", and the loss {percent(run.change)}" * bool(run.change)
            yield Finding(
                self.id,
                run.errors.measured,
                f"The two distributions nearly agree, so log(t) - x cancels: the terms are"
                f" {percent(l2)} off{total}. Casting the inputs causes"
                f" {percent(run.budget.inputs)} of that. Take the softmax, the log_softmax and the"
                " loss in f32.",
            )


class SaturatedOutput(Watch):
    id, needs_damage = "saturated-output", False

    def matches(self, seen: Elements, problem: Problem) -> Array | None:
        if problem.call.variant.backward:
            return None
        found: Array = (np.abs(seen.result) == 1) & (np.abs(seen.reference) < 1)
        return found

    def min_share(self, problem: Problem) -> float:
        return 0.01

    def message(self, run: Outcome) -> str:
        return (
            f"{self.results('saturate')} at a magnitude of exactly 1, so 1 - y, its log and a"
            " gradient taken from y are lost. Work from the input (log_sigmoid, bce_with_logits),"
            " or keep y in f32."
        )


class VanishingGradient(Watch):
    id, needs_damage = "vanishing-gradient", False

    def matches(self, seen: Elements, problem: Problem) -> Array | None:
        if seen.from_output is seen.result:
            return None
        found: Array = (seen.from_output == 0) & (seen.result != 0)
        return found

    def message(self, run: Outcome) -> str:
        return (
            "PyTorch takes this gradient from the stored result y, and there it vanishes for"
            f" {counted(self.count, 'element')} whose gradient from x, shown here, does not."
            " Keep the forward result in f32, or differentiate from x."
        )


class Absorption(Watch):
    id, needs_damage = "absorption", False

    def matches(self, seen: Elements, problem: Problem) -> Array:
        a, b = map(np.abs, seen.rounded)
        is_lost: Array = (np.abs(seen.result) == np.maximum(a, b)) & (np.minimum(a, b) > 0)
        return is_lost & np.isfinite(seen.result)

    def min_share(self, problem: Problem) -> float:
        return 0.1

    def message(self, run: Outcome) -> str:
        size = abs(self.instance.result if self.instance else 0)
        return (
            f"In {counted(self.count, 'result')} the smaller operand is absorbed and changes"
            f" nothing: at {brief(size)} the spacing is {brief(run.problem.fmt.spacing(size))}."
            " Keep the larger operand in f32, or round stochastically."
        )


class IntegerSaturation(Watch):
    id, needs_damage = "integer-saturation", False

    def matches(self, seen: Elements, problem: Problem) -> Array:
        assert isinstance(problem.fmt, IntegerFormat)
        low, high = problem.fmt.lowest - 0.5, problem.fmt.max_value + 0.5
        return (seen.reference < low) | (seen.reference > high)

    def message(self, run: Outcome) -> str:
        fmt = run.problem.fmt
        assert isinstance(fmt, IntegerFormat)
        return (
            f"{self.results('saturate')} at the ends of {fmt.name}, {fmt.lowest} and"
            f" {fmt.max_value}. Choose a smaller scale."
        )


class InputOverflow(Watch):
    id, needs_damage, is_general = "input-overflow", False, True

    def matches(self, seen: Elements, problem: Problem) -> Array | None:
        after = nonfinite_inputs(seen.rounded, seen.result.size)
        before = None if after is None else nonfinite_inputs(seen.inputs, after.size)
        return after if after is None or before is None else after & ~before

    def message(self, run: Outcome) -> str:
        overflow = self.results("overflow", "input")
        return f"{overflow} in the cast, as {_ends(run.problem)}. Scale the data down."


class Overflow(Watch):
    id, is_general = "overflow", True

    def matches(self, seen: Elements, problem: Problem) -> Array:
        size = np.abs(seen.reference)
        is_true: Array = np.isfinite(size) | (seen.result == seen.reference)
        is_true &= np.isinf(seen.result) | (size > problem.fmt.max_value)
        return is_true

    def message(self, run: Outcome) -> str:
        fmt = run.problem.fmt
        if self.instance and abs(self.instance.reference) <= fmt.max_value:
            return (
                f"{self.results('become')} infinite on the way: {self.example(run)}. An input or a"
                f" step overflows ({_ends(run.problem)}), or a divisor underflows to 0."
                " Keep that part in f32."
            )
        return (
            f"{self.results('overflow')} ({_ends(run.problem)}): {self.example(run)}."
            f" Scale the data down, or {'work in logs' if fmt is BF16 else 'use bf16'}."
        )

    def findings(self, run: Outcome) -> Iterator[Finding]:
        yield from super().findings(run)
        total = run.reduced
        is_lost = total and math.isfinite(total.reference) and not math.isfinite(total.result)
        if total and is_lost and not self.count and not run.errors.nonfinite_mismatches:
            message = f"The total, {brief(total.reference)}, overflows: {_ends(run.problem)}."
            yield Finding(self.id, 1, f"{message} Use the mean, or keep the total in f32.")


class NewNan(Watch):
    id, is_general = "new-nan", True

    def matches(self, seen: Elements, problem: Problem) -> Array:
        fmt = problem.fmt
        is_overflow = math.isnan(fmt.overflow_value) & (np.abs(seen.reference) > fmt.max_value)
        return np.logical_and(np.isnan(seen.result) & ~np.isnan(seen.reference), ~is_overflow)

    def message(self, run: Outcome) -> str:
        return (
            f"{self.results('become')} NaN: {self.example(run)}. Look for the step that meets 0/0,"
            " 0*inf or inf - inf, and keep it in f32."
        )


class Cancellation(Watch):
    id, is_general = "cancellation", True

    def matches(self, seen: Elements, problem: Problem) -> Array | None:
        if problem.method.accumulator:
            return None
        size, fmt = np.abs(seen.exact), problem.fmt
        is_lost: Array = np.isfinite(seen.result) & (np.abs(seen.result - seen.exact) >= size / 2)
        return np.logical_and(is_lost, (size >= fmt.min_normal) & (size <= fmt.max_value))

    def min_share(self, problem: Problem) -> float:
        # Gradients, formulas and KL terms cross zero on healthy data, where a few always cancel.
        call = problem.call
        is_kl = CloseDistributions.id in call.op.findings
        return 0.01 if call.is_formula or call.variant.backward or is_kl else 0

    def message(self, run: Outcome) -> str:
        where, remedy = "the rounded steps", "Compute this in f32 and round once at the end."
        if run.problem.method.compute is not Compute.STEPWISE:
            where = "the f32 formula"
            remedy = "The usual kernels do the same; it matters only if you need such small values."
        lose = self.results("lose")
        return f"{lose} all digits to cancellation in {where}: {self.example(run)}. {remedy}"


class Underflow(Watch):
    id, is_general = "underflow", True

    @staticmethod
    def _limit(problem: Problem) -> float:
        return problem.fmt.min_normal if problem.method.rounding.ftz else problem.fmt.min_positive

    def matches(self, seen: Elements, problem: Problem) -> Array:
        size = np.abs(seen.reference)
        found: Array = (seen.result == 0) & ((size > 0) & (size < self._limit(problem)))
        return found

    def message(self, run: Outcome) -> str:
        fmt, limit = run.problem.fmt, brief(self._limit(run.problem), 3)
        return (
            f"{self.results('underflow')} to 0 ({fmt.name} ends at {limit}): {self.example(run)}."
            f" If they matter, scale the data up{', or use bf16' * (fmt is F16)}."
        )


class InputRounding(Watch):
    id, is_general = "input-rounding", True
    # A well-conditioned op stays near one epsilon.
    EPSILONS = 8

    def findings(self, run: Outcome) -> Iterator[Finding]:
        l2, share = run.errors.rel_error.l2_finite, run.budget.inputs
        is_explained = any(
            f.id not in (StalledSum.id, RowSum.id, SumOverflow.id) for f in run.earlier
        )
        if is_explained or share <= 0.5 or l2 <= self.EPSILONS * run.problem.fmt.epsilon:
            return
        why = "as the cancellation of near-equal values does. No kernel can undo that: keep"
        if SaturatedProbability.id in run.problem.call.op.findings:
            why = "as predictions near 1 saturate. Use bce_with_logits, or keep"
        yield Finding(
            self.id,
            run.errors.measured,
            f"Casting the inputs causes {percent(share)} of the error, and the op magnifies it"
            f" (relative L2 {rough(l2)}), {why} the inputs in f32.",
        )


# In the order of a report.
WATCHES = (
    SumOverflow,
    RowSum,
    StalledSum,
    RoundedNormaliser,
    NarrowTotal,
    NotLogProbabilities,
    CloseDistributions,
    SaturatedProbability,
    EpsilonUnderflow,
    SaturatedOutput,
    VanishingGradient,
    Absorption,
    IntegerSaturation,
    InputOverflow,
    Overflow,
    NewNan,
    Cancellation,
    Underflow,
    InputRounding,
)


def watches_for(problem: Problem) -> dict[str, Watch]:
    if isinstance(problem.fmt, IntegerFormat):
        return {IntegerSaturation.id: IntegerSaturation()}
    return {w.id: w() for w in WATCHES if w.is_general or w.id in problem.call.op.findings}
