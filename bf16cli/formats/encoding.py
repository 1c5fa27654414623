"""Between arrays of a format's values and arrays of its bit patterns."""

from functools import cache

import numpy as np

from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import BF16, F16, F32, FloatFormat, Format, IntegerFormat


def word_type(fmt: Format) -> np.dtype[np.unsignedinteger]:
    return np.min_scalar_type((1 << fmt.width) - 1)


def _ieee_layout(fmt: Format) -> tuple[FloatFormat, int, np.float32]:
    """Moved up by this many bits, and times this factor, a finite pattern is its f32 value."""
    assert isinstance(fmt, FloatFormat) and fmt.has_infinity
    return fmt, F32.fraction_bits - fmt.fraction_bits, np.float32(2.0 ** (F32.bias - fmt.bias))


def _from_ieee_bits(words: Array, given: Format) -> Array:
    fmt, shift, factor = _ieee_layout(given)
    wide = words.astype(np.uint32)
    magnitude = wide & (fmt.sign_mask - 1)
    with np.errstate(all="ignore"):
        sizes = (magnitude << shift).view(np.float32) * factor
    sizes[magnitude == fmt.exponent_mask] = np.inf
    sizes[magnitude > fmt.exponent_mask] = np.nan
    values: Array = (sizes.view(np.uint32) | wide >> fmt.magnitude_bits << 31).view(np.float32)
    return values


def _to_ieee_bits(values: Array, given: Format) -> Array:
    fmt, shift, factor = _ieee_layout(given)
    with np.errstate(all="ignore"):
        magnitude = np.minimum(
            (np.abs(values) / factor).view(np.uint32) >> shift, fmt.exponent_mask
        )
    words: Array = magnitude | values.view(np.uint32) >> 31 << fmt.magnitude_bits
    words[np.isnan(values)] = fmt.nan_bits or 0
    return words.astype(word_type(fmt))


@cache
def all_values(fmt: Format) -> Array:
    """Every value, so that index = bits. Ask `has_table` first: a wide format has too many."""
    words = np.arange(1 << fmt.width, dtype=word_type(fmt))
    if fmt is BF16:
        values = from_bits(words, fmt)
    elif fmt is F16:
        values = words.view(np.float16).astype(np.float32)
    elif fmt.width > 8:
        values = _from_ieee_bits(words, fmt)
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
    if not fmt.has_table:
        return _from_ieee_bits(words, fmt)
    return all_values(fmt).take(words, mode="wrap")


@cache
def _byte_patterns(fmt: Format) -> Array:
    """The patterns of up to 8 bits by their values' upper halves, which tell all apart."""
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
    if fmt.width > 8 and isinstance(fmt, IntegerFormat):
        return (values.astype(np.int32) % (1 << fmt.width)).astype(word_type(fmt))
    if fmt.width > 8 and fmt is not BF16:
        return _to_ieee_bits(values, fmt)
    upper: Array = values.view(np.uint32) >> 16
    return upper.astype(np.uint16) if fmt is BF16 else _byte_patterns(fmt).take(upper)


def ordinals(values: Array, fmt: Format) -> Array:
    """Each value's place among the format's values, with both zeros at 0."""
    places: Array = to_bits(np.abs(values), fmt).astype(np.int32 if fmt.width <= 16 else np.int64)
    # -1 for a negative value and 0 for any other. With random signs, np.where is far slower.
    sign = np.negative(np.signbit(values), dtype=places.dtype)
    places ^= sign
    places -= sign
    return places


def steps_between(first: Array, second: Array, fmt: Format) -> Array:
    distance: Array = np.abs(ordinals(first, fmt) - ordinals(second, fmt))
    return distance


def same_values(first: Array, second: Array) -> Array:
    """Equality in which +0 equals -0 and NaN equals NaN."""
    same: Array = (first == second) | (np.isnan(first) & np.isnan(second))
    return same


def hex_lines(words: Array, fmt: Format, prefix: bytes = b"") -> bytes:
    """One upper-case hex word to a line."""
    digits = words.astype(f">u{words.itemsize}").tobytes().hex("\n", words.itemsize).upper()
    padding = b"\n" + b"0" * (2 * words.itemsize - fmt.hex_digits)
    return (b"\n" + digits.encode()).replace(padding, b"\n" + prefix)[1:] + b"\n"


def is_far(values: Array, expected: Array, fmt: Format) -> Array:
    """More than one ULP from the expected value, or NaN or inf on one side."""
    is_near = np.isfinite(values) & np.isfinite(expected)
    is_near &= steps_between(values, expected, fmt) <= 1
    far: Array = ~is_near & ~same_values(values, expected)
    return far
