"""Rounding of whole arrays. Values of a format are held as f32, which is exact for all."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bf16cli.formats.elements import BF16, F32, Codebook, FloatFormat, Format, IntegerFormat, no_nan
from bf16cli.formats.rounding import (
    NEAREST,
    STEPS_AWAY,
    Mode,
    Rounding,
    overflows_outward,
    uniform_draw,
)

Array = NDArray[Any]

# By item size: the word type, the exponent's mask and the largest power of two.
_LAYOUTS = {4: (np.uint32, 0x7F80_0000, 2.0**127), 8: (np.uint64, 0x7FF0_0000_0000_0000, 2.0**1023)}
# The modes in which NumPy rounds to whole numbers in one pass.
_TO_WHOLE: dict[Mode, np.ufunc] = {
    Mode.NEAREST_EVEN: np.rint,
    Mode.TRUNCATE: np.trunc,
    Mode.UP: np.ceil,
    Mode.DOWN: np.floor,
}


def has_nan(values: Array) -> bool:
    """One pass and no temporary: argmax stops at the first NaN."""
    return bool(values.size) and math.isnan(values.item(values.argmax()))


def select(condition: Array, chosen: Array, other: Array) -> Array:
    """np.where by bit masks, which is several times faster where the condition is random."""
    word = np.dtype(f"i{chosen.itemsize}")
    mask = np.negative(condition, dtype=word)
    picked: Array = ((chosen.view(word) ^ other.view(word)) & mask) ^ other.view(word)
    return picked.view(chosen.dtype)


def spacing(values: Array, fmt: Format) -> Array:
    """The format's spacing at each value, in the values' own type."""
    if isinstance(fmt, IntegerFormat):
        return np.ones_like(values)
    word, mask, largest = _LAYOUTS[values.itemsize]
    binade: Array = (values.view(word) & mask).view(values.dtype)
    binade.clip(fmt.min_normal, largest, out=binade)
    binade *= fmt.epsilon
    return binade


def draws(rounding: Rounding, stream: int, start: int, shape: tuple[int, ...]) -> Array:
    """The random draws of the elements that begin at position `start`."""
    positions = np.arange(start, start + int(np.prod(shape)), dtype=np.uint64)
    drawn: Array = uniform_draw(rounding.seed, stream, positions)
    return drawn.reshape(shape)


def _bias_round(values: Array) -> Array:
    """f32 to bf16, nearest-even: add 0x7FFF and the kept half's lowest bit, then cut."""
    words = values.view(np.uint32)
    biased: Array = words >> 16
    biased &= 1
    biased += words
    biased += 0x7FFF
    biased &= 0xFFFF0000
    rounded = biased.view(np.float32)
    if has_nan(values):
        rounded.put(np.flatnonzero(np.isnan(values)), np.nan)
    return rounded


def _bias_round_f64(values: Array) -> Array:
    """Through f32, which rounds twice only where it lands on a tie. Those are rounded anew."""
    with np.errstate(all="ignore"):
        narrow = values.astype(np.float32, order="C")
        rounded = _bias_round(narrow)
        ties = np.flatnonzero(narrow.view(np.uint32) & 0xFFFF == 0x8000)
        if ties.size:
            rounded.put(ties, round_to_steps(values.take(ties), BF16, Mode.NEAREST_EVEN, None))
    return rounded


def round_to_steps(values: Array, fmt: Format, mode: Mode, draw: Array | None) -> Array:
    """As if the range had no end: count in steps of the spacing, round the count, scale back."""
    step = spacing(values, fmt)
    rounded: Array = values / step
    if to_whole := _TO_WHOLE.get(mode):
        to_whole(rounded, out=rounded)
    else:
        size = np.abs(rounded)
        kept = np.floor(size)
        kept += STEPS_AWAY[mode](size - kept, False, np.signbit(values), draw)
        np.copysign(kept, values, out=rounded)
    rounded *= step
    return rounded


def _count_below(limits: Array, values: Array) -> Array:
    """How many of a few limits lie below each value. A binary search takes five times as long."""
    counts = np.zeros_like(values, np.uint8)
    for limit in limits:
        counts += (values > limit).view(np.uint8)
    return counts


def _round_to_levels(values: Array, fmt: Codebook, mode: Mode, draw: Array | None) -> Array:
    levels = np.unique(np.array(fmt.levels, np.float32))
    if mode is Mode.NEAREST_EVEN:
        places = _count_below((levels[1:] + levels[:-1]) / 2, values)
    else:
        below, is_negative = _count_below(levels[1:-1], values), np.signbit(values)
        inner, outer = below + is_negative, below + ~is_negative
        rest = ((values - levels[inner]) / (levels[outer] - levels[inner])).clip(0, 1)
        is_away = STEPS_AWAY[mode](rest, False, is_negative, draw) | (rest == 1)
        places = np.where(is_away, outer, inner)
    rounded: Array = levels.take(places)
    return rounded


def _fit_range(rounded: Array, values: Array, fmt: FloatFormat, rounding: Rounding) -> None:
    """Replaces, in place, each rounded value that the format lacks."""
    if not np.abs(rounded).max(initial=0) <= fmt.max_value:
        if not fmt.takes_nan and has_nan(values):
            raise no_nan(fmt)
        beyond = np.flatnonzero(np.abs(rounded) > fmt.max_value)
        large = values.take(beyond)
        outward = overflows_outward(rounding, np.signbit(large), np.isinf(large))
        size = np.where(outward, fmt.overflow_value, fmt.max_value)
        rounded.put(beyond, np.copysign(size, large))
        rounded.put(np.flatnonzero(np.isnan(rounded)), np.nan)
    if not fmt.has_subnormals:
        rounded[np.abs(rounded) < fmt.min_normal] = fmt.min_normal
        rounded[values == 0] = np.nan
    if not fmt.is_signed:
        rounded[values < 0] = np.nan


def flush(values: Array, fmt: Format) -> Array:
    flushed: Array = values * (np.abs(values) >= fmt.min_normal)
    return flushed


def round_array(
    values: Array, fmt: Format, rounding: Rounding = NEAREST, start: int = 0, stream: int = 0
) -> Array:
    """Round f32 or f64 values once. `start` and `stream` pick the stochastic draws."""
    drawn = draws(rounding, stream, start, values.shape) if rounding.is_random else None
    return round_with_draws(values, fmt, rounding, drawn)


def round_with_draws(values: Array, fmt: Format, rounding: Rounding, draw: Array | None) -> Array:
    """`draw` has a random number for each value, which only stochastic rounding reads."""
    is_plain = rounding.mode is Mode.NEAREST_EVEN and not rounding.ftz and not rounding.saturate
    if is_plain and fmt is BF16 and values.itemsize == 4:
        return _bias_round(values)
    if is_plain and fmt is BF16 and not rounding.via_f32:
        return _bias_round_f64(values)
    with np.errstate(all="ignore"):
        if rounding.via_f32 and fmt is not F32:
            values = values.astype(np.float32, copy=False)
        if isinstance(fmt, Codebook):
            return _round_to_levels(values, fmt, rounding.mode, draw)
        rounded = round_to_steps(values, fmt, rounding.mode, draw)
        if isinstance(fmt, FloatFormat):
            _fit_range(rounded, values, fmt, rounding)
        elif isinstance(fmt, IntegerFormat):
            # Adding zero clears the sign of a zero, which an integer does not have.
            rounded = np.nan_to_num(rounded.clip(fmt.lowest, fmt.max_value)) + 0.0
        rounded = rounded.astype(np.float32, copy=False)
        rounded = flush(rounded, fmt) if rounding.ftz else rounded
        if isinstance(fmt, FloatFormat) and not fmt.has_negative_zero:
            rounded += 0.0
        return rounded


def is_beyond_range(values: Array, fmt: Format, rounding: Rounding) -> Array:
    """Which values would round past the largest one, if the format went on."""
    mode = Mode.TRUNCATE if rounding.is_random else rounding.mode
    beyond: Array = np.abs(round_to_steps(values, fmt, mode, None)) > fmt.max_value
    return beyond


def is_exact(values: Array, fmt: Format) -> Array:
    """Which values the format holds as they are. Any NaN counts."""
    is_nan = np.isnan(values)
    if not fmt.takes_nan:
        values = np.where(is_nan, 0, values)
    same: Array = (round_array(values, fmt) == values) | is_nan
    return same
