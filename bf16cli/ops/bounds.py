"""Interval arithmetic on arrays: the least and the most that a value can be, or NaN."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import product

import numpy as np

from bf16cli.formats.arrays import Array, round_array
from bf16cli.formats.elements import F32, Format
from bf16cli.formats.rounding import Mode, Rounding
from bf16cli.ops.primitives import PRIMITIVES

# A value that can only be NaN has NaN for both ends.
BOUNDS = np.dtype([("low", np.float64), ("high", np.float64), ("nan", np.bool_)], align=True)
# The relative error of one rounding to f32.
UNIT = 2.0**-24

# These turn, or have a pole or the end of their domain, at 0. So does a product with infinity.
_BREAK_AT_ZERO = ("abs", "sqrt", "log", "log10", "pow", "div")


def between(low: Array, high: Array, nan: Array | bool) -> Array:
    bounds = np.empty(np.broadcast(low, high, nan).shape, BOUNDS)
    bounds["low"], bounds["high"], bounds["nan"] = low, high, nan
    return bounds


def spanning(values: Sequence[Array], nan: Array | bool = False) -> Array:
    """The narrowest bounds that hold all the values."""
    any_nan = np.isnan(reduce(np.maximum, values)) | nan
    return between(reduce(np.fmin, values), reduce(np.fmax, values), any_nan)


def union(*parts: Array) -> Array:
    ends = [part[end] for part in parts for end in ("low", "high")]
    return spanning(ends, reduce(np.logical_or, (part["nan"] for part in parts)))


def holds(bounds: Array, values: Array) -> Array:
    is_inside = (bounds["low"] <= values) & (values <= bounds["high"])
    return np.where(np.isnan(values), bounds["nan"], is_inside)


def applied(function: str, *operands: Array) -> Array:
    """The bounds of a function's exact value, with no error of its own."""
    if function == "where":
        test, chosen, other = operands
        either = np.where(test["high"] == 0, other, union(chosen, other))
        return np.where(test["low"] != 0, chosen, either)
    corners = [[operand["low"], operand["high"]] for operand in operands]
    meets_infinity = function == "mul" and any(
        np.isinf(end).any() for ends in corners for end in ends
    )
    for ends in corners if function in _BREAK_AT_ZERO or meets_infinity else ():
        if (straddles := (ends[0] < 0) & (ends[1] > 0)).any():
            ends += [np.where(straddles, zero, ends[0]) for zero in (0.0, -0.0)]
    run = PRIMITIVES[function].run
    # An operand that is surely NaN is left to the function, since a comparison does not pass it on.
    may_be_nan = (operand["nan"] & ~np.isnan(operand["low"]) for operand in operands)
    return spanning([run(*point) for point in product(*corners)], reduce(np.logical_or, may_be_nan))


def widened(bounds: Array, relative: Array | float, absolute: Array | float = 0.0) -> Array:
    low, high = bounds["low"], bounds["high"]
    down, up = np.abs(low) * relative + absolute, np.abs(high) * relative + absolute
    # Adding zero would turn -0 into 0.
    low, high = (
        np.where(np.isfinite(by) & (by != 0), end + by, end)
        for end, by in ((low, -down), (high, up))
    )
    return between(low, high, bounds["nan"])


def is_f32_point(bounds: Array) -> Array:
    is_point: Array = (bounds["low"] == bounds["high"].astype(np.float32)) & (
        bounds["low"] == bounds["high"]
    )
    return is_point


def within_f32(bounds: Array, flushes: bool) -> Array:
    """The bounds in f32's range, which overflows, and is coarse or flushes to zero near zero."""
    low, high = bounds["low"], bounds["high"]
    ends = []
    for end in (low, high):
        size = np.abs(end)
        is_normal = (size >= F32.min_normal) & (size <= F32.max_value)
        ends.append(np.where(is_normal, end, end.astype(np.float32)))
        if flushes:
            ends.append(np.where(size < F32.min_normal, end * 0, ends[-1]))
    return spanning(ends, bounds["nan"])


def rounded(bounds: Array, fmt: Format, rounding: Rounding) -> Array:
    modes = (Mode.DOWN, Mode.UP) if rounding.is_random else (rounding.mode, rounding.mode)
    low, high = (
        round_array(bounds[end].copy(), fmt, replace(rounding, mode=mode))
        for end, mode in zip(("low", "high"), modes, strict=True)
    )
    return spanning([low, high], bounds["nan"])


def perhaps_rounded(bounds: Array, fmt: Format, may_overflow: bool = True) -> Array:
    """The bounds of a value that a kernel may or may not round to the format."""
    narrow = rounded(bounds, fmt, Rounding())
    is_held = np.isfinite(narrow["low"]) & np.isfinite(narrow["high"])
    return union(bounds, narrow if may_overflow else np.where(is_held, narrow, bounds))
