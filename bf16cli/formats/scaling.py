"""The arithmetic of a cast to a scaled format. Each column of an array shares one scale."""

import math
from dataclasses import replace

import numpy as np

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array, round_array
from bf16cli.formats.elements import E8M0, F32
from bf16cli.formats.rounding import NEAREST, Rounding
from bf16cli.formats.scaled import Rule, ScaledFormat

_SATURATING = replace(NEAREST, saturate=True)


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


@fast_dataclass
class ScaledBlocks:
    stored_scales: Array
    # With the tensor's scale applied, where there is one.
    scales: Array
    # The values over their scales, and those rounded to the element format.
    quotients: Array
    elements: Array
    values: Array


def cast_blocks(
    values: Array,
    maxima: Array,
    largest: float,
    fmt: ScaledFormat,
    rounding: Rounding = NEAREST,
    start: int = 0,
    stream: int = 0,
) -> ScaledBlocks:
    """`maxima` holds the largest magnitude of each column's block, and `largest` the tensor's.

    `rounding` applies to the elements, which always saturate. A NaN scale makes its block NaN.
    """
    if rounding.via_f32 or not fmt.is_mx:
        values, maxima = (array.astype(np.float32, copy=False) for array in (values, maxima))
    if rounding.saturate:
        maxima, largest = np.minimum(maxima, F32.max_value), min(largest, F32.max_value)
    stored = _stored_scales(maxima, largest, fmt, rounding.saturate)
    scales = stored * tensor_scale(largest, fmt) if fmt.has_tensor_scale else stored.copy()
    # A scale that underflows in f32 could not be divided by.
    scales[scales == 0] = 1
    quotients = values / scales
    held = quotients.clip(-fmt.element.max_value, fmt.element.max_value)
    if not np.isfinite(scales).all():
        held[:, ~np.isfinite(scales)] = 0
    elements = round_array(held, fmt.element, rounding, start, stream)
    cast = elements * scales
    if rounding.saturate:
        cast.clip(-F32.max_value, F32.max_value, out=cast)
    return ScaledBlocks(stored, scales, quotients, elements, cast)
