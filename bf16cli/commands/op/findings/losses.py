"""Findings on the probabilities that a loss is given."""

import math
from collections.abc import Iterator

import numpy as np

from bf16cli.commands.op import thresholds
from bf16cli.commands.op.findings.detector import Detector, Elements, Outcome
from bf16cli.fast_dataclass import mutable_dataclass
from bf16cli.formats.arrays import Array
from bf16cli.reference.formula.bound_call import BoundCall
from bf16cli.report.ids import Id
from bf16cli.report.records import Finding
from bf16cli.stats.sums import how_many, ratio
from bf16cli.text import counted, percent, spelled

# What the gradient of bce puts under a divisor that is 0.
_BCE_EPSILON = 1e-12
_USE_LOGITS = "Use bce_with_logits, or keep the loss in f32."


@mutable_dataclass
class SaturatedProbability(Detector):
    id = Id.SATURATED_PROBABILITY
    at_zero: int = 0
    at_one: int = 0
    opposite_targets: int = 0
    error: float = 0.0

    def add(self, elements: Elements, bound_call: BoundCall) -> None:
        given, (cast, target, *_) = elements.inputs[0], elements.rounded
        high, low = (cast == 1) & (given < 1), (cast == 0) & (given > 0)
        is_wrong = (high & (target < 1)) | (low & (target > 0))
        self.count += how_many(is_wrong)
        self.at_zero += how_many(low)
        self.at_one += how_many(high)
        self.opposite_targets += how_many(is_wrong & (target == 1 - cast))
        self.error += float(elements.absolute[is_wrong].sum(dtype=np.float64))

    def message(self, outcome: Outcome, bound_call: BoundCall) -> str:
        call, errors = bound_call.call, outcome.errors
        side = "1.0" if not self.at_zero else "0 or 1" if self.at_one else "0"
        have, cost = ("has", "costs 100") if self.count == 1 else ("have", "cost 100 each")
        effect = "a target on the other side"
        is_plain_loss = call.inputs == call.op.inputs
        if is_plain_loss and self.opposite_targets == self.count and side != "0 or 1":
            effect = f"target {int(side == '0')} and {cost}"
        if share := min(1, ratio(self.error, errors.abs_error.mean * errors.measured)):
            effect += f": {percent(share)} of the error"
        saturated = counted(self.at_zero + self.at_one, "prediction rounds", "predictions round")
        return (
            f"{saturated} to {side} (saturation). {spelled(self.count)} {have} {effect}."
            f" {_USE_LOGITS}"
        )


class EpsilonUnderflow(Detector):
    id = Id.EPSILON_UNDERFLOW

    def matches(self, elements: Elements, bound_call: BoundCall) -> Array | None:
        if not bound_call.call.variant.backward or bound_call.fmt.min_positive < _BCE_EPSILON:
            return None
        return np.isin(elements.rounded[0], (0, 1)) & ~np.isfinite(elements.result)

    def message(self, outcome: Outcome, bound_call: BoundCall) -> str:
        return (
            f"{self.results('divide')} by zero, since the epsilon 1e-12 rounds to 0 in"
            f" {bound_call.fmt.name}: {self.example(bound_call)}. {_USE_LOGITS}"
        )


class NotLogProbabilities(Detector):
    id = Id.NOT_LOG_PROBABILITIES
    sees_only_damaged = False

    def matches(self, elements: Elements, bound_call: BoundCall) -> Array:
        return np.broadcast_to(elements.inputs[0] > 0, elements.result.shape)

    def message(self, outcome: Outcome, bound_call: BoundCall) -> str:
        return (
            f"{self.results('exceed', 'input')} 0, which no log-probability does. kl_div takes"
            " the log_softmax of the prediction first, and then the target."
        )


class CloseDistributions(Detector):
    id = Id.CLOSE_DISTRIBUTIONS
    explains = (Id.CANCELLATION, Id.INPUT_ROUNDING)

    def findings(
        self, outcome: Outcome, bound_call: BoundCall, earlier: list[Finding]
    ) -> Iterator[Finding]:
        l2, fmt = outcome.errors.rel_error.l2_finite, bound_call.fmt
        is_finite = not outcome.errors.nonfinite_mismatches and math.isfinite(outcome.reduced_error)
        if bound_call.call.variant.backward or earlier or not is_finite:
            return
        if max(l2, outcome.reduced_error) > thresholds.CLOSE_DISTRIBUTIONS_EPSILONS * fmt.epsilon:
            total = (
                f", and the loss {percent(outcome.reduced_error)}" if outcome.reduced_error else ""
            )
            yield Finding(
                self.id,
                outcome.errors.measured,
                f"The two distributions nearly agree, so log(t) - x cancels: the terms are"
                f" {percent(l2)} off{total}. Casting the inputs causes"
                f" {percent(outcome.budget.inputs)} of that. Take the softmax, the log_softmax"
                " and the loss in f32.",
            )
