"""Findings on digits that rounding loses."""

from collections.abc import Iterator

import numpy as np

from bf16cli.commands.op import thresholds
from bf16cli.commands.op.findings.detector import Detector, Elements, Outcome
from bf16cli.formats.arrays import Array
from bf16cli.formats.printing import brief, rough
from bf16cli.ops.op import Compute
from bf16cli.reference.formula.bound_call import BoundCall
from bf16cli.reference.formula.loop import Evaluation
from bf16cli.report.ids import Id
from bf16cli.report.records import Finding
from bf16cli.text import counted, percent

FROM_OUTPUT = "from output"


def gradient_from_output(bound_call: BoundCall) -> dict[str, Evaluation]:
    """The probe of `VanishingGradient`: the gradient as taken from the stored forward result."""
    op, variant = bound_call.call.op, bound_call.call.variant
    is_from_input = variant.backward and not variant.from_output
    if Id.VANISHING_GRADIENT not in op.findings or not is_from_input or not op.from_output:
        return {}
    return {FROM_OUTPUT: bound_call.written_as(f"y = store({op.name}(x)); {op.from_output.usual}")}


class SaturatedOutput(Detector):
    id = Id.SATURATED_OUTPUT
    sees_only_damaged = False

    def matches(self, elements: Elements, bound_call: BoundCall) -> Array | None:
        if bound_call.call.variant.backward:
            return None
        found: Array = (np.abs(elements.result) == 1) & (np.abs(elements.reference) < 1)
        return found

    def min_share(self, bound_call: BoundCall) -> float:
        return thresholds.MIN_SATURATED_SHARE

    def message(self, outcome: Outcome, bound_call: BoundCall) -> str:
        return (
            f"{self.results('saturate')} at a magnitude of exactly 1, so 1 - y, its log and a"
            " gradient taken from y are lost. Work from the input (log_sigmoid, bce_with_logits),"
            " or keep y in f32."
        )


class VanishingGradient(Detector):
    id = Id.VANISHING_GRADIENT
    sees_only_damaged = False

    def matches(self, elements: Elements, bound_call: BoundCall) -> Array | None:
        if elements.from_output is elements.result:
            return None
        found: Array = (elements.from_output == 0) & (elements.result != 0)
        return found

    def message(self, outcome: Outcome, bound_call: BoundCall) -> str:
        return (
            "PyTorch takes this gradient from the stored result y, and there it vanishes for"
            f" {counted(self.count, 'element')} whose gradient from x, shown here, does not."
            " Keep the forward result in f32, or differentiate from x."
        )


class Absorption(Detector):
    id = Id.ABSORPTION
    sees_only_damaged = False

    def matches(self, elements: Elements, bound_call: BoundCall) -> Array:
        a, b = map(np.abs, elements.rounded)
        is_lost: Array = (np.abs(elements.result) == np.maximum(a, b)) & (np.minimum(a, b) > 0)
        return is_lost & np.isfinite(elements.result)

    def min_share(self, bound_call: BoundCall) -> float:
        return thresholds.MIN_ABSORBED_SHARE

    def message(self, outcome: Outcome, bound_call: BoundCall) -> str:
        size = abs(self.instance.result if self.instance else 0)
        return (
            f"In {counted(self.count, 'result')} the smaller operand is absorbed and changes"
            f" nothing: at {brief(size)} the spacing is {brief(bound_call.fmt.spacing(size))}."
            " Keep the larger operand in f32, or round stochastically."
        )


class Cancellation(Detector):
    id = Id.CANCELLATION
    is_general = True

    def matches(self, elements: Elements, bound_call: BoundCall) -> Array | None:
        if bound_call.method.accumulator:
            return None
        size, fmt = np.abs(elements.exact), bound_call.fmt
        error = np.abs(elements.result - elements.exact)
        is_lost = np.isfinite(elements.result) & (error >= thresholds.CANCELLED_ERROR * size)
        found: Array = is_lost & (size >= fmt.min_normal) & (size <= fmt.max_value)
        return found

    def min_share(self, bound_call: BoundCall) -> float:
        # Gradients, formulas and KL terms cross zero on healthy data, where a few always cancel.
        call = bound_call.call
        is_kl = Id.CLOSE_DISTRIBUTIONS in call.op.findings
        crosses_zero = call.is_formula or call.variant.backward or is_kl
        return thresholds.MIN_CANCELLED_SHARE if crosses_zero else 0

    def message(self, outcome: Outcome, bound_call: BoundCall) -> str:
        where, remedy = "the rounded steps", "Compute this in f32 and round once at the end."
        if bound_call.method.compute is not Compute.STEPWISE:
            where = "the f32 formula"
            remedy = "The usual kernels do the same; it matters only if you need such small values."
        if bound_call.call.is_formula and bound_call.call.formula.root.function == "f32":
            where, remedy = "the f32 formula", "Rewrite it so that no small term meets a large one."
        lose = self.results("lose")
        return f"{lose} all digits to cancellation in {where}: {self.example(bound_call)}. {remedy}"


class InputRounding(Detector):
    id = Id.INPUT_ROUNDING
    is_general = True

    def findings(
        self, outcome: Outcome, bound_call: BoundCall, earlier: list[Finding]
    ) -> Iterator[Finding]:
        l2, share = outcome.errors.rel_error.l2_finite, outcome.budget.inputs
        is_explained = any(
            f.id not in (Id.STALLED_SUM, Id.ROW_SUM, Id.OVERFLOW_RISK) for f in earlier
        )
        limit = thresholds.MAGNIFIED_CAST_EPSILONS * bound_call.fmt.epsilon
        if is_explained or share <= thresholds.MIN_INPUT_SHARE or l2 <= limit:
            return
        why = "as the cancellation of near-equal values does. No kernel can undo that: keep"
        if Id.SATURATED_PROBABILITY in bound_call.call.op.findings:
            why = "as predictions near 1 saturate. Use bce_with_logits, or keep"
        yield Finding(
            self.id,
            outcome.errors.measured,
            f"Casting the inputs causes {percent(share)} of the error, and the op magnifies it"
            f" (relative L2 {rough(l2)}), {why} the inputs in f32.",
        )
