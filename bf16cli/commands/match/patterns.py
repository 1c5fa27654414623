"""Errors that are no larger than noise, but follow the effect of a constant or of a factor."""

from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor

from bf16cli.commands.match import thresholds
from bf16cli.commands.match.alterations import numbers
from bf16cli.commands.match.errors import Errors
from bf16cli.commands.match.expectation import Expectation
from bf16cli.commands.match.search import PROBE, Search
from bf16cli.fast_dataclass import fast_dataclass


def hidden_pattern(expectation: Expectation, results: Sequence[Errors]) -> Errors | None:
    """A result whose errors are within the noise, but follow a wrong constant or factor."""
    search = Search(expectation, results)
    candidates = chain(numbers.constants(search.ops), numbers.factors(search.ops))
    for alteration in search.affordable(candidates, thresholds.WORK_FOR_A_PASS, 1):
        for result, effect in zip(results, search.effect(alteration, PROBE) or (), strict=False):
            if _follows(result, effect):
                return result
    return None


@fast_dataclass
class _Projection:
    """The errors' part along an effect, in units in which independent errors have about 1."""

    along: float
    # The rms of the noisy runs' parts, and the effect's own length.
    by_chance: float
    length: float

    @property
    def is_shared_rounding(self) -> bool:
        """A rounding that a whole result shares, as that of one number, has a pattern too."""
        is_shared = self.by_chance > thresholds.SHARED_ROUNDING
        return is_shared and abs(self.along) < 3 * self.by_chance


def _projection(result: Errors, effect: Tensor) -> _Projection:
    weights = (effect / result.sigma).nan_to_num_(0, 0, 0).double()
    length = float(torch.linalg.vector_norm(weights)) or 1.0
    weights = (weights / length).float() / result.sigma
    along = float((result.errors.nan_to_num(0, 0, 0) * weights).sum())
    parts = torch.stack([sample.mul_(weights).sum() for sample in result.samples()])
    return _Projection(along, max(1, float(parts.square().mean().sqrt())), length)


def _follows(result: Errors, effect: Tensor) -> bool:
    part = _projection(result, effect)
    if abs(part.along) > thresholds.PATTERN_DEVIATIONS * part.by_chance:
        return True
    fitted = effect * (part.along / part.length)
    return not part.is_shared_rounding and _explains_all(result, fitted)


def has_a_rounded_factor(result: Errors) -> bool:
    """Whether a factor on the whole result is no more than the rounding of a single number."""
    return _projection(result, result.exact32).is_shared_rounding


def _explains_all(result: Errors, effect: Tensor) -> bool:
    """Whether the kernel is as good as f32 without that effect, and is clearly not with it."""
    slack = result.f32_bound() + result.ulp * thresholds.FIT_SLACK
    before = int((result.excess() > slack).sum())
    after = int((result.excess(result.errors - effect) > slack).sum())
    return before >= thresholds.MIN_EXPLAINED and after < thresholds.MAX_LEFT_BEYOND_F32 * before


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
    return result.relative(effect) <= thresholds.MAX_ROUNDED_CONSTANT_ULP * result.relative(
        result.ulp
    )
