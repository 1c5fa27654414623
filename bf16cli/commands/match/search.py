"""Fits alterations of the reference to a kernel's errors."""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import islice
from typing import TypeVar

from torch import Tensor

from bf16cli.commands.match import thresholds
from bf16cli.commands.match.alterations.base import Alteration, AlteredRun
from bf16cli.commands.match.errors import Errors, count_above, norm
from bf16cli.commands.match.expectation import Expectation, difference
from bf16cli.commands.match.results import Role
from bf16cli.dispatch.values import finite_part
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.report.ids import Id

_Candidate = TypeVar("_Candidate")
# An alteration of this size is small enough for its effect to be linear, and large enough for f64.
PROBE = 2.0**-14
# What an op costs beside its elements, in elements.
_OVERHEAD = 20_000
# Scores are capped here, so that an infinite error has a finite cost.
_LARGEST_SCORE = 1e12


@fast_dataclass
class Fit:
    alteration: Alteration
    size: float
    # What the errors that it leaves come to.
    cost: float
    # The sum of their squares, in standard deviations. It tells close fits apart.
    squares: float


class Search:
    """Fits alterations to some results. The `others` only rule out those that move them wrongly."""

    def __init__(
        self, expectation: Expectation, results: Sequence[Errors], others: Sequence[Errors] = ()
    ) -> None:
        self.expectation, self.results, self.others = expectation, results, others
        self.has_gradients = any(each.key[0] is Role.GRADIENT for each in (*results, *others))
        # The ops that matter. Those of the forward pass come first, so each keeps its number.
        self.ops = [op for op in expectation.ops if self.has_gradients or not op.is_backward]
        self.errors = [result.errors for result in results]

    @cached_property
    def cost(self) -> float:
        """That of the errors as they are."""
        return self.cost_of(self.errors)

    def affordable(
        self, candidates: Iterable[_Candidate], work: float, least: int
    ) -> list[_Candidate]:
        """As many as that much work pays for, or `least`. A clock would make the answer vary."""
        of_a_run = sum(_OVERHEAD + sum(map(math.prod, op.result_shapes)) for op in self.ops)
        return list(islice(candidates, max(least, int(work / (of_a_run or 1)))))

    def effect(
        self, alteration: Alteration, size: float, results: Sequence[Errors] = ()
    ) -> list[Tensor] | None:
        """How each result moves. None if the reference does not run when it is altered so."""
        run = AlteredRun(self.ops, alteration, size)
        try:
            errors = self.expectation.errors_under(run, self.has_gradients, alteration.inputs)
        except Exception:  # The reference may raise anything on values that it did not expect.
            return None
        return [result.part_of(errors) for result in results or self.results]

    def _scores(self, errors: Sequence[Tensor]) -> Iterable[Tensor]:
        """In standard deviations, without what storing the result explains."""
        for result, each in zip(self.results, errors, strict=True):
            yield result.excess(each).div_(result.sigma).clamp_(0, _LARGEST_SCORE)

    def cost_of(self, errors: Sequence[Tensor]) -> float:
        """It grows as a logarithm, so that a few huge errors do not outweigh the rest."""
        scaled = (scores.div_(thresholds.COST_UNIT) for scores in self._scores(errors))
        return sum(float(scores.square_().log1p_().sum()) for scores in scaled)

    def _excess_squares(self, errors: Sequence[Tensor]) -> float:
        return sum(float(scores.double().square_().sum()) for scores in self._scores(errors))

    def multiple(self, errors: Sequence[Tensor], effect: Sequence[Tensor]) -> float:
        """How many times the errors hold the effect, by least squares in standard deviations."""
        return least_squares(
            (error / result.sigma, moved / result.sigma)
            for result, error, moved in zip(self.results, errors, effect, strict=True)
            # A small change moves a few elements of an integer or of fp8, each by a whole ULP.
            if result.is_float and result.got.itemsize > 1
        )

    def _left(self, alteration: Alteration, size: float, effect: Sequence[Tensor]) -> Fit:
        """What is left of the errors once that effect is taken out."""
        left = _differences(self.errors, effect)
        scores = (each / result.sigma for result, each in zip(self.results, left, strict=True))
        squares = sum(norm(each) ** 2 for each in scores)
        return Fit(alteration, size, self.cost_of(left), squares)

    def fit(self, alteration: Alteration) -> Fit | None:
        """An effect that has a size is taken to be linear in it."""
        if (effect := self.effect(alteration, PROBE)) is None:
            return None
        if not alteration.has_size:
            return self._left(alteration, 0, effect)
        times = self.multiple(self.errors, effect)
        return self._left(alteration, times * PROBE, [moved * times for moved in effect])

    def fit_at(self, alteration: Alteration, size: float) -> Fit | None:
        effect = self.effect(alteration, size)
        return None if effect is None else self._left(alteration, size, effect)

    def refined(self, fit: Fit) -> Fit:
        """By Newton's method, since a constant may be far off, where its effect is not linear."""
        alteration, size, tried = fit.alteration, fit.size, []
        if size < -1 and alteration.id is Id.WRONG_PARAMETER:
            size = -0.9  # Stop short of 0, where a divisor has a pole.
        for _ in range(thresholds.NEWTON_STEPS):
            probe = PROBE * max(1, abs(size))
            here, near = self.effect(alteration, size), self.effect(alteration, size + probe)
            if here is None or near is None:
                break
            tried.append(self._left(alteration, size, here))
            left, slope = _differences(self.errors, here), _differences(near, here)
            times = self.multiple(left, slope)
            # Three digits are printed, but in f32 it takes more to tell this fit from another.
            predicted = self.cost_of(_differences(left, [moved * times for moved in slope]))
            is_settled = tried[-1].cost - predicted <= thresholds.EQUAL_SHARE * self.cost
            if is_settled and not abs(times * probe) > abs(size) / 1000:
                break
            size += times * probe
        return min(tried, key=lambda each: each.cost, default=fit)

    def is_explained_by(self, fit: Fit) -> bool:
        """Whether it leaves little of the errors, and would break no result that is right."""
        # A fitted size would explain any one number, and one of many alterations may by luck.
        off = sum(int(result.beyond_f32().count_nonzero()) for result in self.results)
        if off < thresholds.MIN_GROUP or fit.cost >= thresholds.MAX_COST_LEFT * self.cost:
            return False
        effect = self.effect(fit.alteration, fit.size, [*self.results, *self.others])
        if effect is None or any(map(_lacks_an_infinity, self.results)):
            return False
        count = len(self.results)
        for other, moved in zip(self.others, effect[count:], strict=True):
            if moved.any() and _is_made_worse(other, difference(other.errors, moved)):
                return False
        residuals = _differences(self.errors, effect[:count])
        if _any_fails(self.results, residuals):
            # The kernel has a second fault, or the alteration is only much like the first.
            share = self._excess_squares(residuals) / self._excess_squares(self.errors)
            return share < thresholds.MAX_SQUARES_LEFT
        # Errors that are within the noise, and fail for their pattern or under `strict`, say less.
        is_beyond_noise = _any_fails(self.results, self.errors)
        return is_beyond_noise or fit.cost < thresholds.MAX_COST_LEFT_WITHIN_NOISE * self.cost


def least_squares(pairs: Iterable[tuple[Tensor, Tensor]]) -> float:
    """The one factor on the second of each pair that comes nearest to the first."""
    along = length = 0.0
    for pair in pairs:
        scores, moves = (finite_part(each).double().flatten() for each in pair)
        along += float(moves @ scores)
        length += float(moves @ moves)
    return along / length if length else 0.0


def _is_made_worse(result: Errors, left: Tensor) -> bool:
    """Whether it fails with those errors, or is beyond f32 arithmetic where it was not."""
    if result.beyond_f32().any():
        return bool(result.failure(left))
    return bool(count_above(result.excess(left), result.slack_bound()))


def _lacks_an_infinity(result: Errors) -> bool:
    """An error is then inf whatever the kernel gave, so any alteration would seem to explain it."""
    return bool((result.errors.isinf() & ~result.exact32.isfinite()).any())


def _differences(first: Sequence[Tensor], second: Sequence[Tensor]) -> list[Tensor]:
    return [difference(*pair) for pair in zip(first, second, strict=True)]


def _any_fails(results: Sequence[Errors], errors: Sequence[Tensor]) -> bool:
    return any(result.failure(each) for result, each in zip(results, errors, strict=True))
