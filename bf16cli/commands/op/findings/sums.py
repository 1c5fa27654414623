"""Findings on the sums inside a reduction: those that overflow, stall or are rounded."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import reduce

import numpy as np

from bf16cli.commands.op.findings.detector import Elements, Outcome, Watch
from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import F16, Format
from bf16cli.formats.printing import brief, rough
from bf16cli.ops.expression import Node, apply, name, walk
from bf16cli.ops.op import Compute, Extent
from bf16cli.reference.formula.bound_call import BoundCall
from bf16cli.reference.formula.loop import Ending, Evaluation
from bf16cli.report.records import Finding
from bf16cli.stats.sums import how_many, ratio
from bf16cli.text import counted, joined, percent

SUMS = ("sum", "sum of squares")


def _holder(bound_call: BoundCall) -> Format:
    return bound_call.method.accumulator or bound_call.fmt


def _is_square(node: Node) -> bool:
    return node.function == "square" or (node.function == "mul" and node.args[0] is node.args[1])


def inner_sums(bound_call: BoundCall) -> dict[str, Evaluation]:
    """The largest of each kind in a row, where the format ends far below f32."""
    call = bound_call.call
    if not bound_call.rows or call.is_formula or _holder(bound_call).max_value > F16.max_value:
        return {}
    root = call.node(call.forms.partly_rounded or call.forms.usual)
    kinds: dict[str, list[Node]] = {}
    for node in (node for node in walk(root) if node.function == "sum"):
        kinds.setdefault(SUMS[_is_square(node.args[0])], []).append(apply("abs", node))
    sizes = {kind: reduce(lambda a, b: apply("max", a, b), sums) for kind, sums in kinds.items()}
    return {kind: replace(bound_call.fused, root=s, ending=Ending.RAW) for kind, s in sizes.items()}


def _larger(mine: dict[str, float], later: dict[str, float]) -> dict[str, float]:
    return {kind: max(mine.get(kind, 0), later.get(kind, 0)) for kind in mine | later}


@dataclass
class SumOverflow(Watch):
    """A sum or a count passes the format's end although the result fits."""

    id, needs_damage, is_general = "overflow-risk", False, True
    explains = ("row-sum", "overflow", "new-nan", "cancellation", "underflow", "rounded-normaliser")
    lost: int = 0
    peaks: dict[str, float] = field(default_factory=dict, metadata={"merge": _larger})

    def add(self, seen: Elements, bound_call: BoundCall) -> None:
        limit = _holder(bound_call).max_value
        if not any((sizes > limit).any() for sizes in seen.sums.values()):
            return
        fits = np.abs(seen.reference) <= bound_call.fmt.max_value
        passing = np.zeros_like(fits)
        for kind, sizes in seen.sums.items():
            if (passes := fits & (sizes > limit)).any():
                self.peaks = _larger(self.peaks, {kind: float(sizes[passes].max())})
                passing |= passes
        is_zeroed = (seen.result == 0) & (np.abs(seen.exact) >= bound_call.fmt.min_normal)
        self.count += how_many(passing)
        self.lost += how_many(passing & (is_zeroed | ~np.isfinite(seen.result)))

    def _passing(self, run: Outcome) -> list[str]:
        bound_call, call, sizes = run.bound_call, run.bound_call.call, dict(self.peaks)
        count = call.divisor.cast if call.divisor else bound_call.loop.length
        if (
            call.reduction
            and run.reduced
            and abs(run.reduced.reference) <= bound_call.fmt.max_value
        ):
            sizes["sum of the losses"] = abs(run.reference_total)
        if call.reduction == "mean" or (not call.is_formula and name("n") in walk(call.accurate)):
            sizes["count"] = count
        limit = _holder(bound_call).max_value
        passing = [f"the {what} ({brief(size)})" for what, size in sizes.items() if size > limit]
        wide, narrow, *_ = (*run.alternatives.values(), None, None)
        is_narrow_worse = (
            wide and narrow and narrow.nonfinite_mismatches > wide.nonfinite_mismatches
        )
        return passing or ["a partial sum"] * bool(is_narrow_worse and not call.is_formula)

    def findings(self, run: Outcome) -> Iterator[Finding]:
        if not (passing := self._passing(run)):
            return
        fmt, total, divisor = _holder(run.bound_call), run.reduced, run.bound_call.call.divisor
        fact = (
            f"{joined(passing).capitalize()} pass{'es' * (len(passing) == 1)}"
            f" {brief(fmt.max_value)}, where {fmt.name} ends, although the result fits."
        )
        is_count_lost = divisor and not math.isfinite(divisor.stored) and run.errors.new_zero
        lost = self.lost or (run.errors.new_zero if is_count_lost else 0)
        is_total_lost = total and not 0 < abs(total.result) < math.inf and run.change
        if total and math.isfinite(total.reference) and is_total_lost:
            outcome = f"So it is {brief(total.result)}, not {brief(total.reference)}."
            yield Finding("overflow", 1, f"{fact} {outcome} Keep sums and counts in f32.")
        elif lost:
            outcome = f"So {counted(lost, 'result becomes', 'results become')} 0, inf or NaN."
            yield Finding("overflow", lost, f"{fact} {outcome} Keep sums and counts in f32.")
        elif fmt.width > 8 or run.bound_call.method.accumulator:
            # No kernel keeps a sum in 8 bits.
            warning = f"A kernel that keeps that in {fmt.name} gives 0, inf or NaN. Keep it in f32."
            yield Finding(self.id, max(1, self.count), f"{fact} {warning}")

    def explained(self, findings: list[Finding]) -> tuple[str, ...]:
        return self.explains if findings and findings[0].id != self.id else ()


@dataclass
class RoundedNormaliser(Watch):
    """A likely class has a log-probability near 0, of which a rounded sum leaves few digits."""

    id, needs_damage, explains = "rounded-normaliser", False, ("cancellation",)
    zeros: int = 0
    # One rounding errs by half an epsilon at most.
    EPSILONS = 4

    def add(self, seen: Elements, bound_call: BoundCall) -> None:
        if (
            bound_call.method.compute is Compute.STEPWISE
            and not bound_call.call.variant.from_output
        ):
            super().add(seen, bound_call)

    def matches(self, seen: Elements, bound_call: BoundCall) -> Array:
        size, fmt = np.abs(seen.exact), bound_call.fmt
        is_off: Array = np.abs(seen.result - seen.exact) > self.EPSILONS * fmt.epsilon * size
        if bound_call.call.variant.backward:
            # The target's gradient, p - 1, is the one that cancels.
            is_off &= (seen.rounded[1] == 1) & (bound_call.call.op.reduces is Extent.CLASSES)
        is_off &= np.isfinite(seen.result) & (size >= fmt.min_normal)
        self.zeros += how_many(is_off & (seen.result == 0))
        return is_off

    def findings(self, run: Outcome) -> Iterator[Finding]:
        bound_call, ways = run.bound_call, run.alternatives
        fact = f"PyTorch on the CPU rounds the sum of exp(x) and its log to {bound_call.fmt.name}"
        cure = "Give it f32 logits, as in logits.float()."
        if not bound_call.is_along_last_axis or bound_call.method.accumulator:
            return
        if self.count:
            zeros = f", and {counted(self.zeros, 'is', 'are')} exactly 0" * bool(self.zeros)
            harm = f"{self.results('lose')} digits{zeros}: {self.example(run)}"
            yield Finding(
                self.id, self.count, f"{fact}, which hurts likely classes. {harm}. {cure}"
            )
        elif ways and not bound_call.call.variant.backward:
            fused = ways.get("fused") or ways[next(iter(ways))]
            stepwise = ways.get("stepwise") or ways[next(iter(ways))]
            if stepwise.ulp_error.max > max(1, fused.ulp_error.max):
                errors = (
                    f"{rough(e.ulp_error.max)} ULP (relative L2 {rough(e.rel_error.l2)})"
                    for e in (stepwise, fused)
                )
                message = "{}, so it is up to {} off, against {} with one rounding. {}"
                yield Finding(
                    self.id, bound_call.loop.result_count, message.format(fact, *errors, cure)
                )


class NarrowTotal(Watch):
    id = "narrow-total"

    def findings(self, run: Outcome) -> Iterator[Finding]:
        bound_call, total, divisor = run.bound_call, run.reduced, run.bound_call.call.divisor
        is_cascade = (
            bound_call.call.variant.is_twin and bound_call.method.compute is Compute.STEPWISE
        )
        if not (is_cascade and bound_call.call.reduction and total and divisor and divisor.cast):
            return
        wide = run.result_total / divisor.cast
        if bound_call.fmt.spacing(wide) < abs(total.result - wide) < math.inf:
            yield Finding(
                self.id,
                1,
                f"PyTorch on the CPU adds up the losses in {bound_call.fmt.name}, which moves the"
                f" result by {percent(ratio(abs(total.result - wide), abs(wide)))}, from"
                f" {brief(wide)}. Reduce them yourself in f32: loss.float().sum().",
            )


class RowSum(Watch):
    id = "row-sum"
    # Rounding each probability moves a row's sum by under 0.4%.
    TOLERANCE = 0.02

    def findings(self, run: Outcome) -> Iterator[Finding]:
        rows = run.bound_call.loop.count // run.bound_call.loop.length
        if (
            not run.bound_call.call.variant.backward
            and abs(run.result_total / rows - 1) > self.TOLERANCE
        ):
            subject = "The row adds" if rows == 1 else "On average a row adds"
            message = f"{subject} up to {run.result_total / rows:.4g}, not 1."
            yield Finding(self.id, rows, f"{message} Take the softmax in f32.")


class StalledSum(Watch):
    id, is_general = "stalled-sum", True

    def findings(self, run: Outcome) -> Iterator[Finding]:
        # Under stochastic rounding, terms that change nothing are luck, and no bias.
        if (stall := run.stall) and not run.bound_call.method.rounding.is_random:
            fmt, loop = run.bound_call.method.accumulator or run.bound_call.fmt, run.bound_call.loop
            rows = f"in {counted(run.stalled_rows, 'row')}. Row {stall.row}"
            has_rows = loop.count > loop.length and not run.bound_call.call.reduction
            yield Finding(
                self.id,
                run.stalled_rows,
                f"With a {fmt.name} accumulator the sum stops growing"
                f" {rows if has_rows else 'early. It'} stops at {brief(stall.value)},"
                f" where the spacing is {brief(fmt.spacing(stall.value))}: from element"
                f" {stall.column} on, terms worth {brief(stall.lost)} are lost."
                " Accumulate in f32, or round stochastically.",
            )
