"""The statistical tests: errors that pass one by one may still fail together."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from bf16cli.commands.check.record import Direction, Reason
from bf16cli.commands.match import thresholds
from bf16cli.fast_dataclass import fast_dataclass

# Gives the scores of each noisy run. They show what chance can do.
_OfNoisyRuns = Callable[[], Iterator[Tensor]]
_Axes = tuple[int, ...]


@fast_dataclass
class Failure:
    reason: Reason
    # The elements that fail, alone or together. It may have length 1 on an axis that they fill.
    mask: Tensor
    direction: Direction | None = None


def deviations_allowed(count: int, runs: int) -> float:
    """How far the worst of `count` normal values may lie, in deviations that `runs` runs estimate.

    That ratio has Student's distribution, whose tail beyond t is under (1 + t^2/runs)^(-runs/2).
    A few values count as 30, since one call makes about as many tests of a single number.
    """
    return math.sqrt(runs * ((max(count, 30) / thresholds.CHANCE) ** (2 / runs) - 1))


def failure_in_groups(
    scores: Tensor, signs: Tensor, noisy: _OfNoisyRuns, runs: int
) -> Failure | None:
    """`scores` are errors in standard deviations, and `signs` those of the exact values."""
    groupings, squares = _groupings(scores.shape), scores.square()
    for axes in groupings:
        if failure := _spread(squares, axes, noisy, runs):
            return failure
    for factors, if_positive, if_negative in (
        (signs, Direction.AWAY_FROM_ZERO, Direction.TOWARD_ZERO),
        (1, Direction.UP, Direction.DOWN),
    ):
        directed = scores * factors
        for axes in groupings:
            means = directed.mean(axes, keepdim=True)
            if (fails := _is_biased(means, factors, axes, scores.numel(), noisy, runs)).any():
                is_positive = float(means[fails].sum()) > 0
                return Failure(Reason.BIAS, fails, if_positive if is_positive else if_negative)
    return None


def _spread(squares: Tensor, axes: _Axes, noisy: _OfNoisyRuns, runs: int) -> Failure | None:
    excess = squares.mean(axes, keepdim=True).sqrt() - thresholds.MAX_RMS
    if not (excess > 0).any():
        return None
    by_chance = torch.stack([each.square_().mean(axes, keepdim=True).sqrt() for each in noisy()])
    fails = excess > deviations_allowed(excess.numel(), runs) * by_chance.std(0)
    return Failure(Reason.SPREAD, fails) if fails.any() else None


def _is_biased(
    means: Tensor, factors: Tensor | int, axes: _Axes, count: int, noisy: _OfNoisyRuns, runs: int
) -> Tensor:
    least = thresholds.MAX_BIAS if means.numel() == 1 else thresholds.MAX_BIAS_OF_A_SLICE
    excess = (means.abs() - least) / deviations_allowed(means.numel(), runs)
    # The mean of independent errors has this deviation. That of the noisy runs may be larger.
    fails: Tensor = excess > math.sqrt(means.numel() / count)
    if fails.any():
        by_chance = torch.stack([each.mul_(factors).mean(axes, keepdim=True) for each in noisy()])
        fails &= excess > by_chance.square().mean(0).sqrt()
    return fails


def _groupings(shape: tuple[int, ...]) -> list[_Axes]:
    """The axes to average over: for the whole, for each index of each axis, and for each row."""
    axes = tuple(axis for axis, length in enumerate(shape) if length > 1)
    every = [axes, *(tuple(a for a in axes if a != kept) for kept in axes), axes[-1:], axes[-2:]]
    return [
        grouping
        for grouping in dict.fromkeys(every)
        if math.prod(shape[axis] for axis in grouping) >= thresholds.MIN_GROUP
    ]
