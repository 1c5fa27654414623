"""Findings on the probabilities that a loss is given."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bf16cli.commands.op.findings.detector import Elements, Outcome, Watch
from bf16cli.formats.arrays import Array
from bf16cli.reference.formula.bound_call import BoundCall
from bf16cli.report.records import Finding
from bf16cli.stats.sums import how_many, ratio
from bf16cli.text import counted, percent, spelled

_USE_LOGITS = "Use bce_with_logits, or keep the loss in f32."


@dataclass
class SaturatedProbability(Watch):
    id = "saturated-probability"
    at_zero: int = 0
    at_one: int = 0
    opposite_targets: int = 0
    error: float = 0.0

    def add(self, seen: Elements, bound_call: BoundCall) -> None:
        given, (cast, target, *_) = seen.inputs[0], seen.rounded
        high, low = (cast == 1) & (given < 1), (cast == 0) & (given > 0)
        harmed = (high & (target < 1)) | (low & (target > 0))
        self.count += how_many(harmed)
        self.at_zero += how_many(low)
        self.at_one += how_many(high)
        self.opposite_targets += how_many(harmed & (target == 1 - cast))
        self.error += float(seen.absolute[harmed].sum(dtype=np.float64))

    def message(self, run: Outcome) -> str:
        call, errors = run.bound_call.call, run.errors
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

    def matches(self, seen: Elements, bound_call: BoundCall) -> Array | None:
        if not bound_call.call.variant.backward or bound_call.fmt.min_positive < 1e-12:
            return None
        return np.isin(seen.rounded[0], (0, 1)) & ~np.isfinite(seen.result)

    def message(self, run: Outcome) -> str:
        return (
            f"{self.results('divide')} by zero, since the epsilon 1e-12 rounds to 0 in"
            f" {run.bound_call.fmt.name}: {self.example(run)}. {_USE_LOGITS}"
        )


class NotLogProbabilities(Watch):
    id, needs_damage = "not-log-probabilities", False

    def matches(self, seen: Elements, bound_call: BoundCall) -> Array:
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
        l2, fmt = run.errors.rel_error.l2_finite, run.bound_call.fmt
        is_finite = not run.errors.nonfinite_mismatches and math.isfinite(run.change)
        if run.bound_call.call.variant.backward or run.earlier or not is_finite:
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
