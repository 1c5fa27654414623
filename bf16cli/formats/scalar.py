"""Exact rounding of one number. It works in whole numbers: `Fraction` takes ten times as long."""

import math

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.elements import F32, FloatFormat, Format, no_nan
from bf16cli.formats.rounding import NEAREST, STEPS_AWAY, Rounding, overflows_outward, uniform_draw


def quotient(numerator: int, denominator: int) -> float:
    """The nearest double."""
    try:
        return numerator / denominator
    except OverflowError:
        return math.inf if numerator > 0 else -math.inf


@fast_dataclass
class Number:
    """A sign and a ratio, which is 1/0 for an infinity and 0/0 for NaN."""

    negative: bool
    numerator: int
    denominator: int

    @classmethod
    def of(cls, value: float) -> "Number":
        ratio = abs(value).as_integer_ratio() if math.isfinite(value) else (math.isinf(value), 0)
        return cls(math.copysign(1, value) < 0, *ratio)

    @property
    def is_finite(self) -> bool:
        return self.denominator > 0

    @property
    def is_nan(self) -> bool:
        return not self.denominator and not self.numerator

    def minus(self, value: float) -> tuple[int, int]:
        """The numerator and the denominator of the difference. Both numbers must be finite."""
        other, scale = value.as_integer_ratio()
        own = -self.numerator if self.negative else self.numerator
        return own * scale - other * self.denominator, scale * self.denominator

    def __float__(self) -> float:
        if self.is_finite:
            size = quotient(self.numerator, self.denominator)
        else:
            size = math.nan if self.is_nan else math.inf
        return -size if self.negative else size


class Split:
    """A number, cut where a format's digits end. Each way to round it starts from here."""

    __slots__ = ("dropped", "is_odd", "is_refused", "kept", "number", "power", "rest", "ulp")

    def __init__(self, number: Number, fmt: FloatFormat) -> None:
        numerator, denominator, self.number = number.numerator, number.denominator, number
        # Whether it becomes NaN in every mode.
        self.is_refused: bool = (number.negative and not fmt.is_signed) or (
            not numerator and not (denominator and fmt.has_zero)
        )
        exponent = fmt.min_exponent
        if numerator and denominator:
            own = numerator.bit_length() - denominator.bit_length()
            own -= (numerator >> own if own > 0 else numerator << -own) < denominator
            exponent = own if own > exponent else exponent
        # One ULP is two to this power.
        self.power = power = exponent - fmt.fraction_bits
        if not denominator:
            self.kept, self.dropped, self.ulp = fmt.max_bits + 1, 0, 1
        else:
            self.ulp = denominator << power if power > 0 else denominator
            # The part that rounding drops is `dropped / ulp` of one ULP.
            steps, self.dropped = divmod(numerator if power > 0 else numerator << -power, self.ulp)
            # The pattern at or below its size. That is past `max_bits` if the size is too large.
            # `steps` includes a normal value's leading 1, which adds one to the exponent field.
            self.kept = ((exponent + fmt.bias - 1) << fmt.fraction_bits) + steps
        # The same part as a double. An inexact one is made odd, so that it is never 0 or a tie.
        digits, beyond = divmod(self.dropped << 53, self.ulp)
        self.rest = (digits | (beyond > 0)) * 2.0**-53
        # With no fraction bits, the significand is 1 for every value but zero.
        self.is_odd = self.kept % 2 == 1 if fmt.fraction_bits else self.kept > 0 or not fmt.has_zero


class Rounder:
    """Rounds in one way to one format. It leaves `via_f32` to whoever makes the split."""

    def __init__(self, fmt: FloatFormat, rounding: Rounding = NEAREST) -> None:
        self._fmt, self._rounding = fmt, rounding
        self._steps_away, self._is_random = STEPS_AWAY[rounding.mode], rounding.is_random

    def bits(self, split: Split, position: int = 0) -> int:
        """`position` picks the draw of stochastic rounding."""
        fmt, negative = self._fmt, split.number.negative
        if split.is_refused:
            return self._nan()
        draw = uniform_draw(self._rounding.seed, 0, position) if self._is_random else 0.0
        bits: int = split.kept + self._steps_away(split.rest, split.is_odd, negative, draw)
        if bits > fmt.max_bits:
            is_outward = overflows_outward(self._rounding, negative, not split.number.is_finite)
            if is_outward and math.isnan(fmt.overflow_value):
                return self._nan()
            bits = fmt.max_bits + (is_outward and fmt.has_infinity)
        elif bits < 0 or (self._rounding.ftz and fmt.value(bits) < fmt.min_normal):
            bits = 0
        return bits | fmt.sign_mask if negative and (bits or fmt.has_negative_zero) else bits

    def _nan(self) -> int:
        if self._fmt.nan_bits is None:
            raise no_nan(self._fmt)
        return self._fmt.nan_bits


_TO_F32 = Rounder(F32)


def f32_bits(number: Number) -> int:
    return _TO_F32.bits(Split(number, F32))


def encode(
    number: Number, fmt: FloatFormat, rounding: Rounding = NEAREST, position: int = 0
) -> int:
    """The bits of `number`. `position` picks the draw of stochastic rounding."""
    if rounding.via_f32 and fmt is not F32:
        number = Number.of(F32.value(f32_bits(number)))
    return Rounder(fmt, rounding).bits(Split(number, fmt), position)


def neighbours(bits: int, fmt: FloatFormat) -> tuple[int | None, int | None]:
    """The patterns just below and just above one that is not NaN, where there are such."""
    magnitude, last = bits & (fmt.sign_mask - 1), fmt.max_bits + fmt.has_infinity
    if not magnitude:
        return fmt.sign_mask | 1 if fmt.is_signed else None, 1
    inner = bits - 1 if magnitude > 1 or fmt.has_negative_zero else 0
    outer = bits + 1 if magnitude < last else None
    return (outer, inner) if bits & fmt.sign_mask else (inner, outer)


def is_tie(value: float, fmt: Format) -> bool:
    return math.isfinite(value) and abs(value) / fmt.spacing(value) % 1 == 0.5


def keep_side(number: Number) -> float:
    """A double that rounds as `number` does, into every format and in every mode.

    That is the nearest double, unless it falls on a value or a tie of f32 and `number` does not.
    Then it is the next double on the side where `number` lies.
    """
    nearest = float(number)
    if not number.is_finite:
        return nearest
    if math.isinf(nearest):
        return math.nextafter(nearest, 0)
    excess, _ = number.minus(nearest)
    if not excess or abs(nearest) / F32.spacing(nearest) % 0.5:
        return nearest
    return math.nextafter(nearest, math.inf if excess > 0 else -math.inf)
