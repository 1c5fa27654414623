"""Between arrays of a format's values and arrays of its bit patterns."""

from functools import cache

import numpy as np

from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import BF16, F16, F32, FloatFormat, Format


def word_type(fmt: Format) -> np.dtype[np.unsignedinteger]:
    return np.min_scalar_type((1 << fmt.width) - 1)


@cache
def all_values(fmt: Format) -> Array:
    """Every value of a narrow format, so that index = bits."""
    words = np.arange(1 << fmt.width, dtype=word_type(fmt))
    if fmt is BF16:
        values = from_bits(words, fmt)
    elif fmt is F16:
        values = words.view(np.float16).astype(np.float32)
    else:
        values = np.array([fmt.value(bits) for bits in words.tolist()], dtype=np.float32)
    values.flags.writeable = False
    return values


def from_bits(words: Array, fmt: Format) -> Array:
    if fmt is F32:
        return words.view(np.float32)
    if fmt is BF16:
        wide = words.astype(np.uint32)
        wide <<= 16
        return wide.view(np.float32)
    return all_values(fmt).take(words, mode="wrap")


@cache
def _byte_patterns(fmt: Format) -> Array:
    """An 8-bit format's patterns by their bf16 pattern: bf16 holds each such value exactly."""
    nan_bits = fmt.nan_bits if isinstance(fmt, FloatFormat) else None
    table = np.full(1 << 16, nan_bits or 0, dtype=np.uint8)
    values = all_values(fmt)
    numbers = np.flatnonzero(~np.isnan(values))
    table[0x8000] = 0
    table[values[numbers].view(np.uint32) >> 16] = numbers
    return table


def table_index(values: Array, fmt: Format) -> Array:
    """The bit patterns in the integer type that NumPy indexes with."""
    words = values.view(np.uint32) >> 16 if fmt is BF16 else to_bits(values, fmt)
    return words.astype(np.intp)


def to_bits(values: Array, fmt: Format) -> Array:
    """The patterns of f32 values that the format holds exactly."""
    if fmt is F32:
        return values.view(np.uint32)
    if fmt is F16:
        return values.astype(np.float16).view(np.uint16)
    upper: Array = values.view(np.uint32) >> 16
    return upper.astype(np.uint16) if fmt is BF16 else _byte_patterns(fmt).take(upper)


def ordinals(values: Array, fmt: Format) -> Array:
    """Each value's place among the format's values, with both zeros at 0."""
    magnitude = to_bits(np.abs(values), fmt).astype(np.int64)
    return np.where(np.signbit(values), -magnitude, magnitude)


def steps_between(first: Array, second: Array, fmt: Format) -> Array:
    distance: Array = np.abs(ordinals(first, fmt) - ordinals(second, fmt))
    return distance


def same_values(first: Array, second: Array) -> Array:
    """Equality in which +0 equals -0 and NaN equals NaN."""
    same: Array = (first == second) | (np.isnan(first) & np.isnan(second))
    return same


def hex_lines(words: Array, prefix: bytes = b"") -> bytes:
    """One upper-case hex word to a line."""
    digits = words.astype(f">u{words.itemsize}").tobytes().hex("\n", words.itemsize).upper()
    return prefix + digits.encode().replace(b"\n", b"\n" + prefix) + b"\n"
