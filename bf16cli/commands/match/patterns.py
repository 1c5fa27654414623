"""Errors that are no larger than noise, but follow the effect of a slight alteration."""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from statistics import fmean

from torch import Tensor

from bf16cli.commands.match import thresholds
from bf16cli.commands.match.alterations import numbers
from bf16cli.commands.match.alterations.base import place_of
from bf16cli.commands.match.alterations.other_ops import near_ops
from bf16cli.commands.match.errors import Errors, count_above, norm
from bf16cli.commands.match.expectation import Expectation
from bf16cli.commands.match.search import PROBE, Search, least_squares
from bf16cli.dispatch.values import finite_part
from bf16cli.ops.bounds import UNIT


def hidden_pattern(expectation: Expectation, results: Sequence[Errors]) -> Errors | None:
    """A result whose errors are within the noise, but follow a wrong constant, op or factor."""
    search, tests = Search(expectation, results), [_PatternTest(result) for result in results]
    ops = search.ops
    candidates = chain(numbers.constants(ops), near_ops(ops), numbers.factors(ops))
    for alteration in search.affordable(candidates, thresholds.WORK_FOR_A_PASS, 1):
        for test, effect in zip(tests, search.effect(alteration, PROBE) or (), strict=False):
            if test.follows(effect):
                return test.result
    return None


def has_a_rounded_factor(result: Errors) -> bool:
    """Whether a factor on the whole result is no more than the rounding of a single number."""
    return _Projection(result, result.exact32).is_shared_rounding()


class _Projection:
    """The errors' part along an effect, in units in which independent errors have about 1."""

    def __init__(self, result: Errors, effect: Tensor) -> None:
        scores = (effect / result.sigma).nan_to_num_(0, 0, 0)
        self._result, self.length = result, norm(scores)
        self._weights = scores.div_(self.length or 1).div_(result.sigma)
        self.along = self._part(finite_part(result.errors))

    def _part(self, errors: Tensor) -> float:
        return float(errors.mul_(self._weights).sum())

    @cached_property
    def _by_chance(self) -> float:
        """The rms of the noisy runs' parts, and at least 1. It takes a pass over each run."""
        return max(1, math.sqrt(fmean(self._part(each) ** 2 for each in self._result.samples())))

    def is_beyond_chance(self) -> bool:
        deviations = abs(self.along) / thresholds.PATTERN_DEVIATIONS
        return deviations > 1 and deviations > self._by_chance

    def is_shared_rounding(self) -> bool:
        """A rounding that a whole result shares, as that of one number, has a pattern too."""
        is_shared = self._by_chance > thresholds.SHARED_ROUNDING
        return is_shared and abs(self.along) < 3 * self._by_chance


class _PatternTest:
    """Tries effects on one result."""

    def __init__(self, result: Errors) -> None:
        self.result, self._bound = result, result.slack_bound()
        self._beyond_f32 = count_above(result.excess(), self._bound)

    def follows(self, effect: Tensor) -> bool:
        part = _Projection(self.result, effect)
        if not part.length:
            return False
        if part.is_beyond_chance():
            # Every kernel rounds its constants to f32, and on many elements even that shows.
            return self.result.relative(effect) * abs(part.along / part.length) > UNIT
        return self._explains_all(effect) and not part.is_shared_rounding()

    def _explains_all(self, effect: Tensor) -> bool:
        """Whether the kernel is clearly worse than f32, and as good without a multiple of that."""
        if self._beyond_f32 < thresholds.MIN_EXPLAINED:
            return False
        # Such a kernel's only noise is that of storing its result, so that is what weighs the fit.
        errors = self.result.errors
        times = least_squares([(errors / self._bound, effect / self._bound)])
        left = count_above(self.result.excess(errors - effect * times), self._bound)
        return left < thresholds.MAX_LEFT_BEYOND_F32 * self._beyond_f32


def excuse_rounded_constants(expectation: Expectation, results: Sequence[Errors]) -> list[str]:
    """Takes out the slight effects of constants that are rounded to 16 bits, and describes them."""
    search, excused = Search(expectation, results), []
    candidates = numbers.rounded_constants(search.ops, expectation.narrow)
    for alteration, size in search.affordable(candidates, thresholds.WORK_FOR_A_PASS, 1):
        effect = search.effect(alteration, size)
        if effect is None or not all(map(_is_slight, results, effect)):
            continue
        times = search.multiple([result.errors for result in results], effect)
        if abs(times - 1) < thresholds.ROUNDED_CONSTANT_FIT:
            for result, moved in zip(results, effect, strict=True):
                result.excuse(moved)
            excused.append(f"{alteration.describe(size)} at {place_of(alteration.line)}")
    return excused


def _is_slight(result: Errors, effect: Tensor) -> bool:
    most = thresholds.MAX_ROUNDED_CONSTANT_ULP * result.relative(result.ulp)
    return result.relative(effect) <= most
