"""The arithmetic of a cast to a scaled format. Each column of an array shares one scale."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from bf16cli.formats import integer_scaling
from bf16cli.formats.arrays import Array, round_array
from bf16cli.formats.blocks import ScaledBlocks
from bf16cli.formats.elements import E8M0, F32, IntegerFormat, integers
from bf16cli.formats.rounding import NEAREST, Mode, Rounding
from bf16cli.formats.scaled import Rule, ScaledFormat

_SATURATING = replace(NEAREST, saturate=True)
# Wider than any element, since a zero point is added after the rounding.
_ALL_INTEGERS = integers(24, is_signed=True)


def _powers_of_two(maxima: Array, fmt: ScaledFormat, stays_finite: bool) -> Array:
    """MX scales. Each rule takes floor's power, or the next if the significand is high enough."""
    top_significand, top_exponent = math.frexp(fmt.element.max_value)
    # These significands lie in [0.5, 1).
    significands, exponents = np.frexp(maxima)
    if fmt.rule is Rule.EVEN:
        exponents += significands >= 1 - fmt.element.epsilon / 4
    elif fmt.rule is Rule.RCEIL:
        exponents += significands > top_significand
    elif fmt.rule is Rule.CEIL:
        exponents += significands > 0.5
    exponents -= top_exponent
    # With a lower limit, even the largest element times the scale is finite in f32.
    highest = E8M0.bias + 1 - top_exponent if stays_finite else E8M0.bias
    exponents[maxima == 0] = -E8M0.bias
    exponents[maxima == np.inf] = highest
    scales: Array = np.ldexp(np.float32(1), exponents.clip(-E8M0.bias, highest))
    scales[np.isnan(maxima)] = np.nan
    return scales


def tensor_scale(largest: float, fmt: ScaledFormat) -> np.float32:
    return np.float32(largest) / np.float32(fmt.element.max_value * fmt.scale.max_value)


def _stored_scales(maxima: Array, largest: float, fmt: ScaledFormat, saturate: bool) -> Array:
    """The blocks' scales, from their largest magnitudes and the tensor's."""
    if fmt.is_mx:
        return _powers_of_two(maxima, fmt, saturate)
    maxima, top = maxima.astype(np.float32), np.float32(fmt.element.max_value)
    scales: Array = maxima / (top * tensor_scale(largest, fmt) if fmt.has_tensor_scale else top)
    if fmt.scale is not F32:
        scales = round_array(np.maximum(scales, fmt.scale.min_positive), fmt.scale, _SATURATING)
    scales[maxima == 0] = 1
    return scales


def _cast_to_floats(
    values: Array,
    maxima: Array,
    largest: float,
    fmt: ScaledFormat,
    rounded: Callable[[Array], Array],
    saturate: bool,
) -> ScaledBlocks:
    stored = _stored_scales(maxima, largest, fmt, saturate)
    scales = stored * tensor_scale(largest, fmt) if fmt.has_tensor_scale else stored.copy()
    # A scale that underflows in f32 could not be divided by.
    scales[scales == 0] = 1
    quotients = values / scales
    held = quotients.clip(-fmt.element.max_value, fmt.element.max_value)
    if not np.isfinite(scales).all():
        held[:, ~np.isfinite(scales)] = 0
    elements = rounded(held)
    return ScaledBlocks(stored, scales, quotients, elements, elements * scales)


def cast_blocks(
    values: Array,
    maxima: Array,
    largest: float,
    fmt: ScaledFormat,
    rounding: Rounding = NEAREST,
    start: int = 0,
    stream: int = 0,
) -> ScaledBlocks:
    """`maxima` holds the `column_maxima` of each column's block, and `largest` the tensor's.

    `rounding` applies to the elements, which always saturate. A NaN scale makes its block NaN.
    """
    if rounding.via_f32 or not fmt.is_mx:
        values, maxima = (array.astype(np.float32, copy=False) for array in (values, maxima))
    cast_to_integers = integer_scaling.CASTS.get(fmt.rule)
    if rounding.saturate:
        end = integer_scaling.largest_maximum(fmt) if cast_to_integers else F32.max_value
        maxima, largest = np.minimum(maxima, end), min(largest, end)
        values = values.clip(-end, end) if cast_to_integers else values
    is_integer = isinstance(fmt.element, IntegerFormat)

    def rounded(quotients: Array) -> Array:
        grid = _ALL_INTEGERS if is_integer else fmt.element
        return round_array(quotients, grid, rounding, start, stream)

    if cast_to_integers:
        is_libraries_own = is_integer and rounding.mode is Mode.NEAREST_EVEN
        cast = cast_to_integers(values, maxima, fmt, None if is_libraries_own else rounded)
    else:
        cast = _cast_to_floats(values, maxima, largest, fmt, rounded, rounding.saturate)
    if rounding.saturate:
        cast.values.clip(-F32.max_value, F32.max_value, out=cast.values)
    return cast
