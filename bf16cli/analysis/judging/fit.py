"""The one fit: the value of a factor or a parameter that best gives the output."""

import math
from collections.abc import Callable, Iterable
from functools import cache

import numpy as np

from bf16cli.formats.arrays import Array, spacing
from bf16cli.formats.elements import Format

# Halving the step this often settles a value to f32's precision.
_REFINEMENTS = 24


def _plain_values_near(value: float) -> list[float]:
    """The values that someone would have written, simplest first."""
    rounded = [float(f"{value:.{digits}g}") for digits in range(1, 9)]
    power = math.copysign(2.0 ** round(math.log2(abs(value))), value) if value else 0.0
    return [0.0, rounded[0], power, *rounded[1:]]


def fit(
    predict: Callable[[float], Array], got: Array, fmt: Format, guesses: Iterable[float]
) -> float:
    """`predict` gives the values before they are rounded."""
    step = spacing(got.astype(np.float64), fmt)

    @cache
    def misfit(value: float) -> float:
        # How many steps each lies outside what rounds to the output. The log tames outliers.
        excess = (np.abs(predict(value) - got) / step - 0.5).clip(0)
        return float(np.log1p(np.fmin(excess, 2.0**30)).sum())

    best = min(guesses, key=misfit)
    by = abs(best) / 2
    for _ in range(_REFINEMENTS):
        best, by = min((best, best - by, best + by), key=misfit), by / 2
    # One element that is a hundredth of a step off is f32's noise.
    good_enough = 1.02 * misfit(best) + 0.01
    return next((v for v in _plain_values_near(best) if misfit(v) <= good_enough), best)
