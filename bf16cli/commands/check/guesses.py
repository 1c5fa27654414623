"""Works out what a kernel was asked to compute, where the call leaves that open.

A call does not say which wide inputs the kernel casts to its output's format, nor whose defaults it
uses, nor whether wide inputs stand for scaled fp8 ones. Each possibility is a guess. Guesses are
compared on a small sample, which is quick. The whole output is judged only for a guess whose
`record` is read.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np

from bf16cli.commands.check import thresholds
from bf16cli.commands.check.allowed import names
from bf16cli.commands.check.departures import has_no_fault, is_explained
from bf16cli.commands.check.faults.fit import misfit_in_ulp
from bf16cli.commands.check.known_behaviours import judge_allowing
from bf16cli.commands.check.record import CheckRecord
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array
from bf16cli.reference.computation import Computation
from bf16cli.report.ids import Id
from bf16cli.stats.report_options import ReportOptions
from bf16cli.stats.sums import norm, ratio
from bf16cli.stats.workers import Workers
from bf16cli.tensors.tensor import Tensor


@fast_dataclass
class Guess:
    """One guess at what the kernel computes, beside the kernel's output."""

    computation: Computation
    got: Tensor
    report_options: ReportOptions
    workers: Workers

    @cached_property
    def record(self) -> CheckRecord:
        """The verdict on the whole output, if this guess is right. It takes at least one pass."""
        return judge_allowing(self.computation, self.got, self.report_options, self.workers)

    @cached_property
    def sample(self) -> tuple[Array, Array]:
        """Some positions, and the output's values there."""
        positions = self.computation.sample_positions()
        values = self.computation.order.applied(self.got).take(positions)
        return positions, values.astype(np.float32)

    def misfit_of(self, computation: Computation) -> float:
        """How badly a computation's exact results fit the sample."""
        positions, values = self.sample
        return misfit_in_ulp(values, computation.exact_at(positions), computation.fmt)

    def is_clearly_worse_than(self, other: Computation) -> bool:
        limit = thresholds.CLEARLY_BETTER_MISFIT * self.misfit_of(self.computation)
        return self.misfit_of(other) < limit

    def scatter_about(self, computation: Computation) -> float:
        """The L2 distance of the sample from a computation's exact results.

        Those are first scaled to fit the sample, so that a wrong factor in the kernel adds nothing.
        """
        positions, values = self.sample
        exact = computation.exact_at(positions)
        is_finite = np.isfinite(values + self.computation.exact_at(positions))
        values, exact = values[is_finite], exact[is_finite]
        return norm(values - exact * ratio(float(values @ exact), float(exact @ exact)))

    def with_computation(self, computation: Computation) -> "Guess":
        return self if computation is self.computation else replace(self, computation=computation)


def best_guess(asked: Guess) -> Guess:
    """Settles the three open questions in turn. Each answer is kept for the next question."""
    guess = _with_best_casts(asked)
    guess = _with_best_defaults(guess)
    return _with_hidden_scales(guess)


def _with_best_casts(asked: Guess) -> Guess:
    """Each wide input may be cast to the output's format, or be used as it is."""
    choices = asked.computation.cast_choices()
    first = asked.with_computation(asked.computation.with_uncast(choices.first))
    if not choices.others:
        return first
    if choices.is_first_usual and not first.record.mismatches and not first.record.reason:
        return first
    # The usual choice gives way only to a clearly better one, and any other to a better one.
    margin = thresholds.CLEARLY_BETTER_MISFIT if choices.is_first_usual else 1
    best, least_misfit = first, first.misfit_of(first.computation)
    for other in map(first.computation.with_uncast, choices.others):
        if least_misfit and (misfit := first.misfit_of(other)) < margin * least_misfit:
            best, least_misfit = first.with_computation(other), misfit
    # A faulty cast of the inputs can look more like no cast than like the right one. So a known
    # fault under the usual casts is not given up for an unknown one under others.
    has_known_fault = (
        choices.is_first_usual and first.record.verdict == "fail" and is_explained(first.record)
    )
    return first if has_known_fault and not is_explained(best.record) else best


def _with_best_defaults(guess: Guess) -> Guess:
    """A parameter that the user left out may have PyTorch's default, and not ours."""
    computation = guess.computation.with_pytorch_defaults()
    if not computation or not guess.record.mismatches:
        return guess
    if not guess.is_clearly_worse_than(computation):
        return guess
    other = guess.with_computation(computation)
    return other if has_no_fault(other.record) or not is_explained(guess.record) else guess


def _with_hidden_scales(guess: Guess) -> Guess:
    """Wide inputs may be the fp8 values that the kernel took, multiplied by their scale."""
    record = guess.record
    # fp8 tensor cores truncate their sums, which can be mistaken for a wrong factor. They cannot be
    # mistaken for any other cause, so any other stands.
    if has_no_fault(record) or (is_explained(record) and not names(record, {Id.SCALE_FACTOR})):
        return guess
    if not (computation := guess.computation.with_scales_taken_out()):
        return guess
    other = guess.with_computation(computation)
    return other if is_explained(other.record) else guess
