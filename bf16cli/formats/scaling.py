"""The arithmetic of a cast to a scaled format. Each column of an array shares one scale."""

import math
from dataclasses import dataclass, replace

import numpy as np

from bf16cli.formats.arrays import Array, round_array
from bf16cli.formats.elements import E8M0, F32
from bf16cli.formats.rounding import NEAREST, Rounding
from bf16cli.formats.scaled import Rule, ScaledFormat

_SATURATING = replace(NEAREST, saturate=True)


def _powers_of_two(maxima: Array, fmt: ScaledFormat, stays_finite: bool) -> Array:
    """Each MX rule is floor's, but for the significand above which it takes the next power."""
    top, top_exponent = math.frexp(fmt.element.max_value)
    significands, exponents = np.frexp(maxima)
    if fmt.rule is Rule.EVEN:
        exponents += significands >= 1 - fmt.element.epsilon / 4
    elif fmt.rule is not Rule.FLOOR:
        exponents += significands > (top if fmt.rule is Rule.RCEIL else 0.5)
    exponents -= top_exponent
    highest = E8M0.bias + (1 - top_exponent) * stays_finite
    exponents[maxima == 0] = -E8M0.bias
    exponents[maxima == np.inf] = highest
    scales: Array = np.ldexp(np.float32(1), exponents.clip(-E8M0.bias, highest))
    scales[np.isnan(maxima)] = np.nan
    return scales


def tensor_scale(largest: float, fmt: ScaledFormat) -> np.float32:
    return np.float32(largest) / np.float32(fmt.element.max_value * fmt.scale.max_value)


def stored_scales(maxima: Array, largest: float, fmt: ScaledFormat, saturate: bool) -> Array:
    """The blocks' scales, from their largest magnitudes and the tensor's."""
    if fmt.is_mx:
        return _powers_of_two(maxima, fmt, saturate)
    maxima, top = maxima.astype(np.float32), np.float32(fmt.element.max_value)
    if fmt.has_tensor_scale:
        ratios = maxima / (top * tensor_scale(largest, fmt))
        scales = round_array(np.maximum(ratios, fmt.scale.min_positive), fmt.scale, _SATURATING)
    else:
        scales = maxima / top
    scales[maxima == 0] = 1
    return scales


@dataclass(frozen=True)
class ScaledBlocks:
    stored_scales: Array
    # With the tensor's scale applied, where there is one.
    scales: Array
    # The values over their scales, and those rounded to the element format.
    quotients: Array
    elements: Array
    values: Array


def clipping_point(fmt: ScaledFormat) -> float:
    """A scale that was rounded to f32 can put its own maximum a hair past the largest element."""
    return fmt.element.max_value * (1 if fmt.is_mx else 1 + 4 * F32.epsilon)


def cast_blocks(
    values: Array,
    maxima: Array,
    largest: float,
    fmt: ScaledFormat,
    rounding: Rounding = NEAREST,
    start: int = 0,
    stream: int = 0,
) -> ScaledBlocks:
    """The mode is that of the elements, which always saturate. A NaN scale spoils its block."""
    if rounding.via_f32 or not fmt.is_mx:
        values, maxima = (array.astype(np.float32, copy=False) for array in (values, maxima))
    if rounding.saturate:
        maxima, largest = np.minimum(maxima, F32.max_value), min(largest, F32.max_value)
    stored = stored_scales(maxima, largest, fmt, rounding.saturate)
    scales = stored * tensor_scale(largest, fmt) if fmt.has_tensor_scale else stored.copy()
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
