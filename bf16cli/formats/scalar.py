"""Exact rounding of one number, in rational arithmetic."""

import math
from fractions import Fraction

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.elements import F32, FloatFormat, Format, no_nan
from bf16cli.formats.rounding import NEAREST, STEPS_AWAY, Rounding, overflows_outward, uniform_draw


@fast_dataclass
class Number:
    """A real number, a signed zero, an infinity or NaN. Only the last two have a float size."""

    negative: bool
    size: Fraction | float

    @classmethod
    def of(cls, value: float) -> "Number":
        size = Fraction(abs(value)) if math.isfinite(value) else abs(value)
        return cls(math.copysign(1, value) < 0, size)

    @property
    def is_nan(self) -> bool:
        return isinstance(self.size, float) and math.isnan(self.size)

    @property
    def signed(self) -> Fraction | float:
        return -self.size if self.negative else self.size

    def __float__(self) -> float:
        return math.copysign(nearest_float(self.size), -1 if self.negative else 1)


def nearest_float(value: Fraction | float) -> float:
    try:
        return float(value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf


def split(size: Fraction, fmt: FloatFormat) -> tuple[int, Fraction]:
    """The pattern at or below `size`, and the part that this drops, as a share of one ULP.

    The pattern is past `max_bits` where `size` is too large for the format.
    """
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    if size < Fraction(2) ** exponent:
        exponent -= 1
    exponent = max(exponent, fmt.min_exponent) if size else fmt.min_exponent
    steps, rest = divmod(size / Fraction(2) ** (exponent - fmt.fraction_bits), 1)
    # `steps` includes a normal value's leading 1, which adds one to the exponent field.
    exponent_field = exponent + fmt.bias - 1
    return (exponent_field << fmt.fraction_bits) + steps, rest


def is_odd(bits: int, fmt: FloatFormat) -> bool:
    """Whether the significand is odd. With no fraction bits, it is 1 for every value but zero."""
    return bits % 2 == 1 if fmt.fraction_bits else bits > 0 or not fmt.has_zero


def _magnitude(number: Number, fmt: FloatFormat, rounding: Rounding, position: int) -> int | None:
    """The bits beside the sign, or None for NaN."""
    lacks_zero = not number.size and not fmt.has_zero
    if number.is_nan or lacks_zero or (number.negative and not fmt.is_signed):
        return None
    if isinstance(number.size, Fraction):
        bits, rest = split(number.size, fmt)
        draw = uniform_draw(rounding.seed, 0, position) if rounding.is_random else 0.0
        steps_away = STEPS_AWAY[rounding.mode](rest, is_odd(bits, fmt), number.negative, draw)
        bits = max(0, bits + steps_away)
        if bits <= fmt.max_bits:
            return 0 if rounding.ftz and fmt.value(bits) < fmt.min_normal else bits
    if not overflows_outward(rounding, number.negative, number.size == math.inf):
        return fmt.max_bits
    return None if math.isnan(fmt.overflow_value) else fmt.max_bits + fmt.has_infinity


def encode(
    number: Number, fmt: FloatFormat, rounding: Rounding = NEAREST, position: int = 0
) -> int:
    """The bits of `number`. `position` picks the draw of stochastic rounding."""
    if rounding.via_f32 and fmt is not F32:
        number = Number.of(F32.value(encode(number, F32)))
    bits = _magnitude(number, fmt, rounding, position)
    if bits is not None:
        return bits | fmt.sign_mask if number.negative and (bits or fmt.has_negative_zero) else bits
    if fmt.nan_bits is None:
        raise no_nan(fmt)
    return fmt.nan_bits


def neighbours(bits: int, fmt: FloatFormat) -> tuple[float | None, float | None]:
    """The values just below and just above, where there are such."""
    if math.isnan(fmt.value(bits)):
        return None, None
    magnitude = bits & (fmt.sign_mask - 1)
    ordinal = -magnitude if bits & fmt.sign_mask else magnitude

    def value_at(place: int) -> float | None:
        if abs(place) > fmt.max_bits + fmt.has_infinity or (place < 0 and not fmt.is_signed):
            return None
        is_negative = place < 0 or (place == 0 and ordinal < 0 and fmt.has_negative_zero)
        return -fmt.value(-place) if is_negative else fmt.value(place)

    return value_at(ordinal - 1), value_at(ordinal + 1)


def is_tie(value: float, fmt: Format) -> bool:
    return math.isfinite(value) and abs(value) / fmt.spacing(value) % 1 == 0.5


def keep_side(number: Number) -> float:
    """A double that rounds as `number` does, into every format and in every mode.

    That is the nearest double, unless it falls on a value or a tie of f32 and `number` does not.
    Then it is the next double on the side where `number` lies.
    """
    nearest = float(number)
    if nearest == number.signed or math.isnan(nearest):
        return nearest
    if math.isfinite(nearest) and abs(nearest) / F32.spacing(nearest) % 0.5:
        return nearest
    return math.nextafter(nearest, math.inf if number.signed > nearest else -math.inf)
