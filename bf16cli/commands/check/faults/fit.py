"""How badly some values fit an output, and the factor or parameter that fits it best."""

import math
from collections.abc import Callable, Iterable
from functools import cache

import numpy as np

from bf16cli.formats.arrays import Array, round_array, spacing
from bf16cli.formats.elements import Format
from bf16cli.formats.encoding import same_values

# Halving the step this often settles a value to f32's precision.
_REFINEMENTS = 24
# A distance counts as this at most, and so does a NaN.
HUGE = 2.0**30


def excess(got: Array, values: Array, fmt: Format) -> Array:
    """How far the values lie from those that round to the output."""
    gap = np.abs(got - values) - spacing(got, fmt) / 2
    is_same = same_values(round_array(values, fmt), got)
    return np.where(is_same, 0, np.nan_to_num(gap.clip(0), nan=np.inf, posinf=np.inf))


def total_misfit(distances: Array) -> float:
    """The log keeps a few gross errors from deciding."""
    return float(np.log1p(np.fmin(distances, HUGE)).sum())


def misfit_in_steps(got: Array, values: Array, fmt: Format) -> float:
    return total_misfit(excess(got, values, fmt) / spacing(got, fmt))


def _plain_values_near(value: float) -> list[float]:
    """The values that someone would have written, simplest first."""
    rounded = [float(f"{value:.{digits}g}") for digits in range(1, 9)]
    power = math.copysign(2.0 ** round(math.log2(abs(value))), value) if value else 0.0
    return [0.0, rounded[0], power, *rounded[1:]]


def fit(
    predict: Callable[[float], Array], got: Array, fmt: Format, guesses: Iterable[float]
) -> float:
    """The value for which `predict`, once it is rounded, comes closest to `got`."""
    step = spacing(got.astype(np.float64), fmt)

    @cache
    def misfit(value: float) -> float:
        # This is `excess` in steps, without the rounding that a hundred calls cannot afford.
        return total_misfit((np.abs(predict(value) - got) / step - 0.5).clip(0))

    best = min(guesses, key=misfit)
    by = abs(best) / 2
    for _ in range(_REFINEMENTS):
        best, by = min((best, best - by, best + by), key=misfit), by / 2
    # A plainer value is taken if it fits worse by no more than f32's noise.
    good_enough = 1.02 * misfit(best) + 0.01
    return next((v for v in _plain_values_near(best) if misfit(v) <= good_enough), best)
