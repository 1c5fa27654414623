"""How badly some values fit an output, and the factor or parameter that fits it best."""

import math
from collections.abc import Callable, Iterable
from functools import cache

import numpy as np

from bf16cli.commands.check.faults import thresholds
from bf16cli.formats.arrays import Array, round_array, spacing
from bf16cli.formats.elements import Format
from bf16cli.formats.encoding import same_values

# The search halves its stride this often, which finds a value to the 24 bits of f32.
_REFINEMENTS = 24
# It stops early where a stride changes the misfit by under this share, so that no value stands out.
_FLAT = 1e-3


def excess(got: Array, values: Array, fmt: Format) -> Array:
    """How far each value lies outside the interval of numbers that round to the output."""
    gap = np.abs(got - values) - spacing(got, fmt) / 2
    is_same = same_values(round_array(values, fmt), got)
    return np.where(is_same, 0, np.nan_to_num(gap.clip(0), nan=np.inf, posinf=np.inf))


def total_misfit(distances: Array) -> float:
    """The sum of their logarithms, so that a few very large errors do not outweigh the rest."""
    return float(np.log1p(np.fmin(distances, thresholds.MAX_DISTANCE)).sum())


def misfit_in_ulp(got: Array, values: Array, fmt: Format) -> float:
    """How badly the values fit the output, with distances measured in ULP of the format."""
    return total_misfit(excess(got, values, fmt) / spacing(got, fmt))


def _round_numbers_near(value: float) -> list[float]:
    """The numbers that a kernel's author may have written, simplest first."""
    rounded = [float(f"{value:.{digits}g}") for digits in range(1, 9)]
    power = math.copysign(2.0 ** round(math.log2(abs(value))), value) if value else 0.0
    return [0.0, rounded[0], power, *rounded[1:]]


def fit(
    predict: Callable[[float], Array], got: Array, fmt: Format, guesses: Iterable[float]
) -> float:
    """The value for which `predict`, once it is rounded, comes closest to `got`.

    The search starts from the best guess. A round number is preferred if it fits about as well.
    """
    ulp = spacing(got.astype(np.float64), fmt)

    @cache
    def misfit(value: float) -> float:
        # This is `misfit_in_ulp` without its rounding, which is too slow for a hundred calls.
        return total_misfit((np.abs(predict(value) - got) / ulp - 0.5).clip(0))

    best = min(guesses, key=misfit)
    stride = abs(best) / 2
    for _ in range(_REFINEMENTS):
        tried = (best, best - stride, best + stride)
        best = min(tried, key=misfit)
        if max(map(misfit, tried)) <= (1 + _FLAT) * misfit(best):
            break
        stride /= 2
    good_enough = thresholds.ROUND_NUMBER_RATIO * misfit(best) + thresholds.ROUND_NUMBER_MARGIN
    return next((v for v in _round_numbers_near(best) if misfit(v) <= good_enough), best)
