"""Findings on the sums inside a reduction: those that overflow, stall or are rounded."""

import math
from collections.abc import Iterator
from dataclasses import field, replace
from functools import reduce

import numpy as np

from bf16cli.commands.op import thresholds
from bf16cli.commands.op.findings.detector import Detector, Elements, Outcome
from bf16cli.fast_dataclass import mutable_dataclass
from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import F16, Format
from bf16cli.formats.printing import brief, rough
from bf16cli.ops.expression import Node, apply, name, walk
from bf16cli.ops.op import Compute, Extent
from bf16cli.reference.formula.bound_call import BoundCall
from bf16cli.reference.formula.loop import Ending, Evaluation
from bf16cli.report.ids import Id
from bf16cli.report.records import Finding
from bf16cli.stats.sums import how_many, ratio
from bf16cli.text import counted, joined, percent

# The labels of the probes.
SUMS = ("sum", "sum of squares")


def _sum_format(bound_call: BoundCall) -> Format:
    """The format that a kernel without an f32 accumulator keeps its sums in."""
    return bound_call.method.accumulator or bound_call.fmt


def _is_square(node: Node) -> bool:
    return node.function == "square" or (node.function == "mul" and node.args[0] is node.args[1])


def inner_sums(bound_call: BoundCall) -> dict[str, Evaluation]:
    """The probes of `SumOverflow`: each row's largest sum, and its largest sum of squares.

    There are none for a format whose range is about that of f32.
    """
    call = bound_call.call
    if not bound_call.rows or call.is_formula or _sum_format(bound_call).max_value > F16.max_value:
        return {}
    root = call.node(call.forms.partly_rounded or call.forms.usual)
    kinds: dict[str, list[Node]] = {}
    for node in (node for node in walk(root) if node.function == "sum"):
        kinds.setdefault(SUMS[_is_square(node.args[0])], []).append(apply("abs", node))
    sizes = {kind: reduce(lambda a, b: apply("max", a, b), sums) for kind, sums in kinds.items()}
    return {kind: replace(bound_call.fused, root=s, ending=Ending.RAW) for kind, s in sizes.items()}


def _larger(mine: dict[str, float], later: dict[str, float]) -> dict[str, float]:
    return {kind: max(mine.get(kind, 0), later.get(kind, 0)) for kind in mine | later}


@mutable_dataclass
class SumOverflow(Detector):
    """A sum or a count passes the format's end although the result fits."""

    id = Id.OVERFLOW_RISK
    sees_only_damaged = False
    is_general = True
    explains = (
        Id.ROW_SUM,
        Id.OVERFLOW,
        Id.NEW_NAN,
        Id.CANCELLATION,
        Id.UNDERFLOW,
        Id.ROUNDED_NORMALISER,
    )
    # How many results become 0, inf or NaN, and the largest sum of each kind.
    lost: int = 0
    peaks: dict[str, float] = field(default_factory=dict, metadata={"merge": _larger})

    def add(self, elements: Elements, bound_call: BoundCall) -> None:
        limit = _sum_format(bound_call).max_value
        if not any((sizes > limit).any() for sizes in elements.sums.values()):
            return
        fits = np.abs(elements.reference) <= bound_call.fmt.max_value
        passing = np.zeros_like(fits)
        for kind, sizes in elements.sums.items():
            if (passes := fits & (sizes > limit)).any():
                self.peaks = _larger(self.peaks, {kind: float(sizes[passes].max())})
                passing |= passes
        is_zeroed = (elements.result == 0) & (np.abs(elements.exact) >= bound_call.fmt.min_normal)
        self.count += how_many(passing)
        self.lost += how_many(passing & (is_zeroed | ~np.isfinite(elements.result)))

    def _passing(self, outcome: Outcome, bound_call: BoundCall) -> list[str]:
        """Names each sum or count that passes the format's largest value."""
        call, sizes = bound_call.call, dict(self.peaks)
        count = call.divisor.cast if call.divisor else bound_call.loop.length
        if (
            call.reduction
            and outcome.reduced
            and abs(outcome.reduced.reference) <= bound_call.fmt.max_value
        ):
            sizes["sum of the losses"] = abs(outcome.reference_total)
        if call.reduction == "mean" or (not call.is_formula and name("n") in walk(call.accurate)):
            sizes["count"] = count
        limit = _sum_format(bound_call).max_value
        passing = [f"the {what} ({brief(size)})" for what, size in sizes.items() if size > limit]
        wide, narrow, *_ = (*outcome.alternatives.values(), None, None)
        is_narrow_worse = (
            wide and narrow and narrow.nonfinite_mismatches > wide.nonfinite_mismatches
        )
        return passing or (["a partial sum"] if is_narrow_worse and not call.is_formula else [])

    def findings(
        self, outcome: Outcome, bound_call: BoundCall, earlier: list[Finding]
    ) -> Iterator[Finding]:
        if not (passing := self._passing(outcome, bound_call)):
            return
        fmt, total, divisor = _sum_format(bound_call), outcome.reduced, bound_call.call.divisor
        fact = (
            f"{joined(passing).capitalize()} pass{'es' * (len(passing) == 1)}"
            f" {brief(fmt.max_value)}, where {fmt.name} ends, although the result fits."
        )
        is_count_lost = divisor and not math.isfinite(divisor.stored) and outcome.errors.new_zero
        lost = self.lost or (outcome.errors.new_zero if is_count_lost else 0)
        is_total_lost = total and not 0 < abs(total.result) < math.inf and outcome.reduced_error
        if total and math.isfinite(total.reference) and is_total_lost:
            effect = f"So it is {brief(total.result)}, not {brief(total.reference)}."
            yield Finding(Id.OVERFLOW, 1, f"{fact} {effect} Keep sums and counts in f32.")
        elif lost:
            effect = f"So {counted(lost, 'result becomes', 'results become')} 0, inf or NaN."
            yield Finding(Id.OVERFLOW, lost, f"{fact} {effect} Keep sums and counts in f32.")
        elif fmt.width > 8 or bound_call.method.accumulator:
            # No kernel keeps a sum in 8 bits.
            warning = f"A kernel that keeps that in {fmt.name} gives 0, inf or NaN. Keep it in f32."
            yield Finding(self.id, max(1, self.count), f"{fact} {warning}")

    def explained(self, findings: list[Finding]) -> tuple[Id, ...]:
        return self.explains if findings and findings[0].id != self.id else ()


@mutable_dataclass
class RoundedNormaliser(Detector):
    """A likely class has a log-probability near 0, of which a rounded sum leaves few digits."""

    id = Id.ROUNDED_NORMALISER
    sees_only_damaged = False
    explains = (Id.CANCELLATION,)
    zeros: int = 0

    def add(self, elements: Elements, bound_call: BoundCall) -> None:
        if (
            bound_call.method.compute is Compute.STEPWISE
            and not bound_call.call.variant.from_output
        ):
            super().add(elements, bound_call)

    def matches(self, elements: Elements, bound_call: BoundCall) -> Array:
        size, fmt = np.abs(elements.exact), bound_call.fmt
        limit = thresholds.ROUNDED_NORMALISER_EPSILONS * fmt.epsilon * size
        is_off: Array = np.abs(elements.result - elements.exact) > limit
        if bound_call.call.variant.backward:
            # The target's gradient, p - 1, is the one that cancels.
            is_off &= (elements.rounded[1] == 1) & (bound_call.call.op.reduces is Extent.CLASSES)
        is_off &= np.isfinite(elements.result) & (size >= fmt.min_normal)
        self.zeros += how_many(is_off & (elements.result == 0))
        return is_off

    def findings(
        self, outcome: Outcome, bound_call: BoundCall, earlier: list[Finding]
    ) -> Iterator[Finding]:
        ways = outcome.alternatives
        fact = f"PyTorch on the CPU rounds the sum of exp(x) and its log to {bound_call.fmt.name}"
        remedy = "Give it f32 logits, as in logits.float()."
        if not bound_call.is_along_last_axis or bound_call.method.accumulator:
            return
        if self.count:
            zeros = f", and {counted(self.zeros, 'is', 'are')} exactly 0" * bool(self.zeros)
            effect = f"{self.results('lose')} digits{zeros}: {self.example(bound_call)}"
            yield Finding(
                self.id, self.count, f"{fact}, which hurts likely classes. {effect}. {remedy}"
            )
        elif ways and not bound_call.call.variant.backward:
            fused = ways.get("fused") or ways[next(iter(ways))]
            stepwise = ways.get(Id.STEPWISE) or ways[next(iter(ways))]
            if stepwise.ulp_error.max > max(1, fused.ulp_error.max):
                errors = (
                    f"{rough(e.ulp_error.max)} ULP (relative L2 {rough(e.rel_error.l2)})"
                    for e in (stepwise, fused)
                )
                message = "{}, so it is up to {} off, against {} with one rounding. {}"
                yield Finding(
                    self.id, bound_call.loop.result_count, message.format(fact, *errors, remedy)
                )


class NarrowTotal(Detector):
    id = Id.NARROW_TOTAL

    def findings(
        self, outcome: Outcome, bound_call: BoundCall, earlier: list[Finding]
    ) -> Iterator[Finding]:
        total, divisor = outcome.reduced, bound_call.call.divisor
        is_cascade = (
            bound_call.call.variant.is_twin and bound_call.method.compute is Compute.STEPWISE
        )
        if not (is_cascade and bound_call.call.reduction and total and divisor and divisor.cast):
            return
        wide = outcome.result_total / divisor.cast
        if bound_call.fmt.spacing(wide) < abs(total.result - wide) < math.inf:
            yield Finding(
                self.id,
                1,
                f"PyTorch on the CPU adds up the losses in {bound_call.fmt.name}, which moves the"
                f" result by {percent(ratio(abs(total.result - wide), abs(wide)))}, from"
                f" {brief(wide)}. Reduce them yourself in f32: loss.float().sum().",
            )


class RowSum(Detector):
    id = Id.ROW_SUM

    def findings(
        self, outcome: Outcome, bound_call: BoundCall, earlier: list[Finding]
    ) -> Iterator[Finding]:
        rows = bound_call.loop.count // bound_call.loop.length
        if (
            not bound_call.call.variant.backward
            and abs(outcome.result_total / rows - 1) > thresholds.MAX_ROW_SUM_ERROR
        ):
            subject = "The row adds" if rows == 1 else "On average a row adds"
            message = f"{subject} up to {outcome.result_total / rows:.4g}, not 1."
            yield Finding(self.id, rows, f"{message} Take the softmax in f32.")


class StalledSum(Detector):
    id = Id.STALLED_SUM
    is_general = True

    def findings(
        self, outcome: Outcome, bound_call: BoundCall, earlier: list[Finding]
    ) -> Iterator[Finding]:
        # Under stochastic rounding, terms that change nothing are luck, and no bias.
        if (stall := outcome.stall) and not bound_call.method.rounding.is_random:
            fmt, loop = _sum_format(bound_call), bound_call.loop
            rows = f"in {counted(outcome.stalled_rows, 'row')}. Row {stall.row}"
            has_rows = loop.count > loop.length and not bound_call.call.reduction
            yield Finding(
                self.id,
                outcome.stalled_rows,
                f"With a {fmt.name} accumulator the sum stops growing"
                f" {rows if has_rows else 'early. It'} stops at {brief(stall.value)},"
                f" where the spacing is {brief(fmt.spacing(stall.value))}: from element"
                f" {stall.column} on, terms worth {brief(stall.lost)} are lost."
                " Accumulate in f32, or round stochastically.",
            )
