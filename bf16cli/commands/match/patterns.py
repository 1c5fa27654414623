"""Errors that are no larger than noise, but follow the effect of a constant or of a factor."""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from statistics import fmean

from torch import Tensor

from bf16cli.commands.match import thresholds
from bf16cli.commands.match.alterations import numbers
from bf16cli.commands.match.errors import Errors, count_above, norm
from bf16cli.commands.match.expectation import Expectation
from bf16cli.commands.match.search import PROBE, Search
from bf16cli.dispatch.values import finite_part


def hidden_pattern(expectation: Expectation, results: Sequence[Errors]) -> Errors | None:
    """A result whose errors are within the noise, but follow a wrong constant or factor."""
    search, tests = Search(expectation, results), [_PatternTest(result) for result in results]
    candidates = chain(numbers.constants(search.ops), numbers.factors(search.ops))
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
            return True
        fitted = effect * (part.along / part.length)
        return self._explains_all(fitted) and not part.is_shared_rounding()

    def _explains_all(self, effect: Tensor) -> bool:
        """Whether the kernel is as good as f32 without that effect, and is clearly not with it."""
        if self._beyond_f32 < thresholds.MIN_EXPLAINED:
            return False
        left = count_above(self.result.excess(self.result.errors - effect), self._bound)
        return left < thresholds.MAX_LEFT_BEYOND_F32 * self._beyond_f32


def excuse_rounded_constants(expectation: Expectation, results: Sequence[Errors]) -> bool:
    """If the kernel rounds constants to 16 bits, and that costs little, takes the effect out."""
    search, is_excused = Search(expectation, results), False
    candidates = numbers.rounded_constants(search.ops, expectation.narrow)
    for alteration, size in search.affordable(candidates, thresholds.WORK_FOR_A_PASS, 1):
        effect = search.effect(alteration, size)
        if effect is None or not all(map(_is_slight, results, effect)):
            continue
        times = search.multiple([result.errors for result in results], effect)
        if abs(times - 1) < thresholds.ROUNDED_CONSTANT_FIT:
            for result, moved in zip(results, effect, strict=True):
                result.excuse(moved)
            is_excused = True
    return is_excused


def _is_slight(result: Errors, effect: Tensor) -> bool:
    most = thresholds.MAX_ROUNDED_CONSTANT_ULP * result.relative(result.ulp)
    return result.relative(effect) <= most
