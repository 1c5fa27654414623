"""Interval arithmetic on arrays: the least and the most that a value can be, or NaN.

This is most of the time of a check. So each function first asks whether its operands hold any NaN,
infinity or subnormal value, and leaves out the passes that only those need.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, reduce
from itertools import product

import numpy as np

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array, has_nan, round_array
from bf16cli.formats.elements import F32, FloatFormat, Format
from bf16cli.formats.rounding import NEAREST, Mode, Rounding
from bf16cli.ops.primitives import PRIMITIVES

# The relative error of one rounding to f32.
UNIT = 2.0**-24

_PACKED = np.dtype([("low", np.float64), ("high", np.float64), ("nan", np.bool_)], align=True)
# These turn, or have a pole or the end of their domain, at 0. So does a product with infinity.
_BREAK_AT_ZERO = ("abs", "sqrt", "log", "log10", "pow", "div")


@fast_dataclass(eq=False)
class Bounds:
    """An interval for each element. A value that can only be NaN has NaN for both ends."""

    # Of one shape, and never written to. Where every interval is a point, they may be one array.
    low: Array
    high: Array
    # Where the value may be NaN. None if that is nowhere.
    nan: Array | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.low.shape

    @property
    def ends(self) -> list[Array]:
        return [self.low] if self.low is self.high else [self.low, self.high]

    @cached_property
    def least(self) -> float:
        """The lowest end of all, or NaN if one is."""
        return float(self.low.item(self.low.argmin())) if self.low.size else 0.0

    @cached_property
    def most(self) -> float:
        return float(self.high.item(self.high.argmax())) if self.high.size else 0.0

    def is_within(self, size: float) -> bool:
        """Whether every end is a number of at most that magnitude."""
        return -size <= self.least and self.most <= size

    @property
    def is_finite(self) -> bool:
        return self.nan is None and math.isfinite(self.least + self.most)

    def take(self, places: Array, mode: str) -> "Bounds":
        """Looks up a table of bounds, as `ndarray.take` does one of values."""
        nan = None if self.nan is None else np.broadcast_to(self.nan, self.shape)[places]
        return Bounds(self.low[places], self.high[places], _if_any(nan))

    def packed(self) -> Array:
        """As one array, which can be reshaped and indexed like any other result."""
        packed = np.empty(self.shape, _PACKED)
        packed["low"], packed["high"] = self.low, self.high
        packed["nan"] = False if self.nan is None else self.nan
        return packed


def unpacked(packed: Array) -> Bounds:
    return Bounds(packed["low"].copy(), packed["high"].copy(), _if_any(packed["nan"]))


def _if_any(*masks: Array | None) -> Array | None:
    """Their union, or None if that is empty."""
    given = [mask for mask in masks if mask is not None and mask.any()]
    return reduce(np.logical_or, given) if given else None


def spanning(values: Sequence[Array], nan: Array | None = None) -> Bounds:
    """The narrowest bounds that hold all the values."""
    values = [each.astype(np.float64, copy=False) for each in values]
    high = reduce(np.maximum, values)
    if not has_nan(high):
        return Bounds(reduce(np.minimum, values), high, _if_any(nan))
    return Bounds(reduce(np.fmin, values), reduce(np.fmax, values), _if_any(np.isnan(high), nan))


def union(first: Bounds, second: Bounds) -> Bounds:
    low, high = np.fmin(first.low, second.low), np.fmax(first.high, second.high)
    return Bounds(low, high, _if_any(first.nan, second.nan))


def where(mask: Array, chosen: Bounds, other: Bounds) -> Bounds:
    low = np.where(mask, chosen.low, other.low)
    are_points = chosen.low is chosen.high and other.low is other.high
    high = low if are_points else np.where(mask, chosen.high, other.high)
    nans = (None if b.nan is None else b.nan & m for b, m in ((chosen, mask), (other, ~mask)))
    return Bounds(low, high, _if_any(*nans))


def holds(bounds: Bounds, values: Array) -> Array:
    is_inside: Array = (bounds.low <= values) & (values <= bounds.high)
    return is_inside if bounds.nan is None else is_inside | (np.isnan(values) & bounds.nan)


def applied(function: str, *operands: Bounds) -> Bounds:
    """The bounds of a function's exact value, with no error of its own."""
    if function == "where":
        test, chosen, other = operands
        if test.low is not test.high:
            other = where(test.high == 0, other, union(chosen, other))
        return where(test.low != 0, chosen, other)
    are_finite = all(operand.is_finite for operand in operands)
    if are_finite and (result := _if_monotonic(function, *operands)):
        return result
    corners = [operand.ends for operand in operands]
    if function in _BREAK_AT_ZERO or (function == "mul" and not are_finite):
        for ends in corners:
            if (straddles := np.signbit(ends[0]) & ~np.signbit(ends[-1])).any():
                ends += [np.where(straddles, zero, ends[0]) for zero in (0.0, -0.0)]
    run = PRIMITIVES[function].run
    # An operand that is surely NaN is left to the function, since a comparison does not pass it on.
    may_be_nan = (each.nan & ~np.isnan(each.low) for each in operands if each.nan is not None)
    return spanning([run(*point) for point in product(*corners)], _if_any(*may_be_nan))


def _if_monotonic(function: str, first: Bounds, second: Bounds | None = None) -> Bounds | None:
    """For finite operands, whose signs tell which of their ends give the result's. Else None."""
    if second is None or (first.low is first.high and second.low is second.high):
        return None
    if function == "add":
        return Bounds(first.low + second.low, first.high + second.high)
    if function == "sub":
        return Bounds(first.low - second.high, first.high - second.low)
    if function == "mul" and second.least <= 0:
        first, second = second, first
    if function not in ("mul", "div") or second.least <= 0:
        return None
    run = PRIMITIVES[function].run
    shrinking, growing = (second.low, second.high)[:: 1 if function == "mul" else -1]
    if first.least >= 0 or shrinking is growing:
        return Bounds(run(first.low, shrinking), run(first.high, growing))
    return Bounds(
        np.minimum(run(first.low, shrinking), run(first.low, growing)),
        np.maximum(run(first.high, shrinking), run(first.high, growing)),
    )


def with_relative_error(bounds: Bounds, relative: Array | float) -> Bounds:
    """Moves each end outward by a share of itself, which must be under 1."""
    low, high, less, more = bounds.low, bounds.high, 1 - relative, 1 + relative
    if bounds.least >= 0:
        return Bounds(low * less, high * more, bounds.nan)
    low, high = np.minimum(low * less, low * more), np.maximum(high * less, high * more)
    return Bounds(low, high, bounds.nan)


def widened(bounds: Bounds, absolute: Array | float, relative: Array | float = 0.0) -> Bounds:
    def moved(end: Array, by: Array | float) -> Array:
        # Adding zero would turn -0 into 0.
        is_moved = np.isfinite(by) & (by != 0)
        result: Array = end + by if is_moved.all() else np.where(is_moved, end + by, end)
        return result

    low, high, down, up = bounds.low, bounds.high, absolute, absolute
    if np.any(relative):
        down, up = np.abs(low) * relative + absolute, np.abs(high) * relative + absolute
    return Bounds(moved(low, -down), moved(high, up), bounds.nan)


def with_f32_rounding(bounds: Bounds) -> Bounds:
    """The bounds of a correctly rounded result. A point that f32 holds has no error."""
    low, high = bounds.low, bounds.high
    if low is not high and not (low == high).any():
        return with_relative_error(bounds, UNIT)
    is_rounded = (low != high) | (low != high.astype(np.float32))
    return with_relative_error(bounds, UNIT * is_rounded) if is_rounded.any() else bounds


def _has_subnormals(values: Array) -> bool:
    is_small = np.abs(values) < F32.min_normal
    return bool(is_small.any() and values[is_small].any())


def within_f32(bounds: Bounds, flushes: bool) -> Bounds:
    """The bounds in f32's range, which overflows, and is coarse or flushes to zero near zero."""
    if bounds.is_within(F32.max_value) and (
        bounds.least >= F32.min_normal or not any(map(_has_subnormals, bounds.ends))
    ):
        return bounds
    ends = []
    for end in bounds.ends:
        size = np.abs(end)
        is_normal = (size >= F32.min_normal) & (size <= F32.max_value)
        ends.append(np.where(is_normal, end, end.astype(np.float32)))
        if flushes:
            ends.append(np.where(size < F32.min_normal, end * 0, ends[-1]))
    return spanning(ends, bounds.nan)


def rounded(bounds: Bounds, fmt: Format, rounding: Rounding) -> Bounds:
    down, up = (
        (replace(rounding, mode=mode) for mode in (Mode.DOWN, Mode.UP))
        if rounding.is_random
        else (rounding, rounding)
    )
    ends = [round_array(bounds.low, fmt, down), round_array(bounds.high, fmt, up)]
    return spanning(ends, bounds.nan)


def perhaps_rounded(bounds: Bounds, fmt: Format, may_overflow: bool = True) -> Bounds:
    """The bounds of a value that a kernel may or may not round to the format."""
    if isinstance(fmt, FloatFormat) and fmt.is_signed and bounds.is_within(fmt.max_value):
        low, high = round_array(bounds.low, fmt), round_array(bounds.high, fmt)
        return Bounds(np.minimum(bounds.low, low), np.maximum(bounds.high, high), bounds.nan)
    narrow = rounded(bounds, fmt, NEAREST)
    is_held = np.isfinite(narrow.low) & np.isfinite(narrow.high)
    return union(bounds, narrow if may_overflow else where(is_held, narrow, bounds))


def rounds_to(
    values: Array, exact: Array, error: Array, fmt: Format, rounding: Rounding = NEAREST
) -> Array:
    """A mask of the values that are stored for a result within that error of the exact one."""
    return holds(rounded(widened(spanning([exact]), error), fmt, rounding), values)
