"""Findings on digits that rounding loses."""

from collections.abc import Iterator

import numpy as np

from bf16cli.commands.op.findings.detector import Elements, Outcome, Watch
from bf16cli.commands.op.findings.losses import CloseDistributions, SaturatedProbability
from bf16cli.commands.op.findings.sums import RowSum, StalledSum, SumOverflow
from bf16cli.formats.arrays import Array
from bf16cli.formats.printing import brief, rough
from bf16cli.ops.op import Compute
from bf16cli.reference.formula.bound_call import BoundCall
from bf16cli.report.records import Finding
from bf16cli.text import counted, percent


class SaturatedOutput(Watch):
    id, needs_damage = "saturated-output", False

    def matches(self, seen: Elements, bound_call: BoundCall) -> Array | None:
        if bound_call.call.variant.backward:
            return None
        found: Array = (np.abs(seen.result) == 1) & (np.abs(seen.reference) < 1)
        return found

    def min_share(self, bound_call: BoundCall) -> float:
        return 0.01

    def message(self, run: Outcome) -> str:
        return (
            f"{self.results('saturate')} at a magnitude of exactly 1, so 1 - y, its log and a"
            " gradient taken from y are lost. Work from the input (log_sigmoid, bce_with_logits),"
            " or keep y in f32."
        )


class VanishingGradient(Watch):
    id, needs_damage = "vanishing-gradient", False

    def matches(self, seen: Elements, bound_call: BoundCall) -> Array | None:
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

    def matches(self, seen: Elements, bound_call: BoundCall) -> Array:
        a, b = map(np.abs, seen.rounded)
        is_lost: Array = (np.abs(seen.result) == np.maximum(a, b)) & (np.minimum(a, b) > 0)
        return is_lost & np.isfinite(seen.result)

    def min_share(self, bound_call: BoundCall) -> float:
        return 0.1

    def message(self, run: Outcome) -> str:
        size = abs(self.instance.result if self.instance else 0)
        return (
            f"In {counted(self.count, 'result')} the smaller operand is absorbed and changes"
            f" nothing: at {brief(size)} the spacing is {brief(run.bound_call.fmt.spacing(size))}."
            " Keep the larger operand in f32, or round stochastically."
        )


class Cancellation(Watch):
    id, is_general = "cancellation", True

    def matches(self, seen: Elements, bound_call: BoundCall) -> Array | None:
        if bound_call.method.accumulator:
            return None
        size, fmt = np.abs(seen.exact), bound_call.fmt
        is_lost: Array = np.isfinite(seen.result) & (np.abs(seen.result - seen.exact) >= size / 2)
        return np.logical_and(is_lost, (size >= fmt.min_normal) & (size <= fmt.max_value))

    def min_share(self, bound_call: BoundCall) -> float:
        # Gradients, formulas and KL terms cross zero on healthy data, where a few always cancel.
        call = bound_call.call
        is_kl = CloseDistributions.id in call.op.findings
        return 0.01 if call.is_formula or call.variant.backward or is_kl else 0

    def message(self, run: Outcome) -> str:
        where, remedy = "the rounded steps", "Compute this in f32 and round once at the end."
        if run.bound_call.method.compute is not Compute.STEPWISE:
            where = "the f32 formula"
            remedy = "The usual kernels do the same; it matters only if you need such small values."
        if run.bound_call.call.is_formula and run.bound_call.call.formula.root.function == "f32":
            where, remedy = "the f32 formula", "Rewrite it so that no small term meets a large one."
        lose = self.results("lose")
        return f"{lose} all digits to cancellation in {where}: {self.example(run)}. {remedy}"


class InputRounding(Watch):
    id, is_general = "input-rounding", True
    # A well-conditioned op stays near one epsilon.
    EPSILONS = 8

    def findings(self, run: Outcome) -> Iterator[Finding]:
        l2, share = run.errors.rel_error.l2_finite, run.budget.inputs
        is_explained = any(
            f.id not in (StalledSum.id, RowSum.id, SumOverflow.id) for f in run.earlier
        )
        if is_explained or share <= 0.5 or l2 <= self.EPSILONS * run.bound_call.fmt.epsilon:
            return
        why = "as the cancellation of near-equal values does. No kernel can undo that: keep"
        if SaturatedProbability.id in run.bound_call.call.op.findings:
            why = "as predictions near 1 saturate. Use bce_with_logits, or keep"
        yield Finding(
            self.id,
            run.errors.measured,
            f"Casting the inputs causes {percent(share)} of the error, and the op magnifies it"
            f" (relative L2 {rough(l2)}), {why} the inputs in f32.",
        )
