"""The approximate f32 functions of NVIDIA's special-function unit.

The unit interpolates each function by a quadratic on short segments (Oberman and Siu, ARITH 2005).
Its tables are not public, so these models fit their own. They do not give a GPU's bits, but errors
of the same kind, and about as large as the largest that the ptxv project measured on a GB300:

    ex2.approx   2.06 ULP        lg2.approx   1 ULP + 2.62 * 2^-24
    rcp.approx   0.98 ULP        tanh.approx  134 ULP
"""

import numpy as np

from hardware.tensor_cores import truncated

LOG2_E, LN_2 = np.float32(np.log2(np.e)), np.float32(np.log(2))


def _interpolated(function, x, width):
    """The quadratic through the three Chebyshev nodes of the segment in which each x lies."""
    middle, reach = (np.floor(x / width) + 0.5) * width, width * np.sqrt(3) / 4
    left, centre, right = (function(middle + side * reach) for side in (-1, 0, 1))
    t = (x - middle) / reach
    return centre + t * (right - left) / 2 + t * t * ((right + left) / 2 - centre)


def _flushed(values):
    with np.errstate(over="ignore"):
        return np.where(np.abs(values) < 2.0**-126, 0, values).astype(np.float32)


def ex2(x):
    """The argument is cut to 23 bits after the point."""
    whole, fraction = np.divmod(np.clip(np.asarray(x, np.float64), -300, 300), 1)
    fraction = np.floor(fraction * 2**23) / 2**23
    return _flushed(_interpolated(np.exp2, fraction, 1 / 64) * np.exp2(whole))


def rcp(x):
    """For any x but zero."""
    fraction, exponent = np.frexp(np.clip(np.asarray(x, np.float64), -1e60, 1e60))
    return _flushed(np.ldexp(_interpolated(np.reciprocal, fraction, 1 / 256), -exponent))


def lg2(x):
    """For a finite x over zero. Its error is absolute, and so large beside a result near zero."""
    fraction, exponent = np.frexp(np.asarray(x, np.float64))
    # The offset stands for the rounding of the table's entries.
    result = exponent - 1 + _interpolated(np.log2, 2 * fraction, 1 / 64) + 2.0**-23
    return np.where(x == 1, 0, result).astype(np.float32)


def tanh(x):
    """It reads 17 bits of its argument, and has no table under 2^-8 or from 8 on."""
    size = np.abs(np.asarray(x, np.float64))
    read = truncated(size.clip(2.0**-8, 8), 17)
    binade = truncated(read, 1)
    result = _interpolated(np.tanh, read + binade * 2.0**-17, binade / np.where(read < 1, 8, 12))
    result = np.select([size < 2.0**-8, size >= 8], [size, 1], result)
    return np.copysign(truncated(result, 24), x).astype(np.float32)


def exp(x):
    """CUDA's __expf, and Triton's tl.exp."""
    return ex2(np.asarray(x, np.float32) * LOG2_E)


def log(x):
    """CUDA's __logf."""
    return lg2(x) * LN_2
