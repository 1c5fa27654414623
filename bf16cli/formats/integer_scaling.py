"""Casts to integers and to NF4. Each works in f32 in its library's order, and so equals it."""

from collections.abc import Callable

import numpy as np

from bf16cli.formats.arrays import Array
from bf16cli.formats.blocks import ScaledBlocks
from bf16cli.formats.elements import F16, F32
from bf16cli.formats.scaled import Rule, ScaledFormat

# Rounds quotients, and stops at no end but NF4's. None stands for the library's own rounding.
Round = Callable[[Array], Array] | None

# Added to a magnitude, the f32 just under a half carries a tie upward and nothing below it.
_UNDER_HALF = np.float32(0.5 - 2.0**-25)
# bitsandbytes divides by at least this.
_LEAST_ABSMAX = np.float32(1e-38)


def _cleared(elements: Array, scales: Array) -> Array:
    """An integer has no NaN. A scale that is not finite makes its block NaN all the same."""
    if not np.isfinite(scales).all():
        elements[..., ~np.isfinite(scales)] = 0
    return elements


def symmetric(values: Array, maxima: Array, fmt: ScaledFormat, rounded: Round) -> ScaledBlocks:
    """As in compressed-tensors."""
    top = fmt.element.max_value
    scales = maxima / np.float32(top + 0.5)
    scales[scales == 0] = F32.epsilon
    quotients = values / scales
    elements = (rounded or np.rint)(quotients)
    elements = _cleared(elements.clip(-top - 1, top, out=elements), scales)
    return ScaledBlocks(scales, scales, quotients, elements, elements * scales)


def asymmetric(values: Array, maxima: Array, fmt: ScaledFormat, rounded: Round) -> ScaledBlocks:
    """As in compressed-tensors, which counts from the middle of the range while it rounds."""
    (above, below), top = maxima, np.float32(fmt.element.max_value)
    middle, scales = (top + 1) / 2, (above + below) / top
    # The span may pass the end of f32, though neither of its ends does.
    scales = np.where(np.isinf(scales), above / top + below / top, scales)
    scales[scales == 0] = F32.epsilon
    zeros = _cleared(np.rint((below / scales - middle).clip(-middle, middle - 1)), scales)
    # An integer's zero has no sign.
    zeros += np.float32(0)
    steps = values / scales
    quotients = steps + zeros
    elements = rounded(steps) + zeros if rounded else np.rint(quotients)
    elements = _cleared(elements.clip(-middle, middle - 1, out=elements), scales)
    cast = elements - zeros
    cast *= scales
    elements += middle
    quotients += middle
    return ScaledBlocks(scales, scales, quotients, elements, cast, zeros + middle)


def nf4(values: Array, maxima: Array, fmt: ScaledFormat, rounded: Round) -> ScaledBlocks:
    """As in bitsandbytes."""
    assert rounded
    quotients = values * (1 / np.maximum(maxima, _LEAST_ABSMAX))
    elements = _cleared(rounded(quotients), maxima)
    return ScaledBlocks(maxima, maxima, quotients, elements, elements * maxima)


def _signed_largest(values: Array, maxima: Array) -> Array:
    """Each column's first value of the largest magnitude."""
    high, low = values.max(axis=0), values.min(axis=0)
    largest = np.where(high > -low, maxima, -maxima)
    ties = np.flatnonzero(high == -low)
    firsts = values[np.abs(values[:, ties]).argmax(axis=0), ties]
    largest[ties] = np.copysign(maxima[ties], firsts)
    return largest


def gguf(values: Array, maxima: Array, fmt: ScaledFormat, rounded: Round) -> ScaledBlocks:
    """As in llama.cpp, which chooses the elements before it rounds their scale to f16."""
    top, is_signed = np.float32(fmt.element.max_value), fmt.rule is Rule.Q4_0
    exact = _signed_largest(values, maxima) / (-top - 1) if is_signed else maxima / top
    inverses = 1 / exact
    inverses[np.isinf(inverses)] = 0
    quotients = values * inverses
    if rounded:
        elements = rounded(quotients)
    elif is_signed:
        elements = np.trunc(quotients + (top + np.float32(1.5))) - (top + 1)
    else:
        # Adding zero clears the sign of a zero, which an integer does not have.
        elements = np.trunc(quotients + np.copysign(_UNDER_HALF, quotients)) + np.float32(0)
    scales = exact.astype(np.float16).astype(np.float32)
    elements = _cleared(elements.clip(-top - 1, top, out=elements), scales)
    return ScaledBlocks(scales, scales, quotients, elements, elements * scales)


def largest_maximum(fmt: ScaledFormat) -> float:
    """The largest magnitude that a block may hold for its scale to be finite."""
    steps = fmt.element.max_value + (fmt.rule is Rule.Q4_0)
    return F16.max_value * steps if fmt.scale is F16 else F32.max_value


CASTS = {
    Rule.SYMMETRIC: symmetric,
    Rule.ASYMMETRIC: asymmetric,
    Rule.NF4: nf4,
    Rule.Q8_0: gguf,
    Rule.Q4_0: gguf,
}
