"""One number or one bit pattern, explained. None of this needs NumPy."""

import math
from dataclasses import replace
from fractions import Fraction

from bf16cli.commands.scalar.record import Decoded, Encoded, Pattern, Rounded
from bf16cli.formats.elements import BF16, F32, FloatFormat
from bf16cli.formats.rounding import STEPS_AWAY, Mode, Rounding
from bf16cli.formats.scalar import Number, encode, is_odd, nearest_float, neighbours, split


def describe_bits(text: str, bits: int, fmt: FloatFormat) -> Decoded:
    value = fmt.value(bits)
    sign, exponent, fraction = fmt.fields(bits)
    previous, following = neighbours(bits, fmt)
    return Decoded(
        input=text,
        bits=fmt.hex(bits),
        value=value,
        sign=sign,
        exponent=exponent,
        fraction=fraction,
        class_=fmt.classify(bits),
        previous=previous,
        next=following,
        spacing=fmt.spacing(value) if math.isfinite(value) else None,
    )


def _direction(number: Number, value: float) -> str:
    if number.is_nan or value == number.signed:
        return "exact"
    # A NaN here stands for an overflow, in a format without infinity.
    is_up = not number.negative if math.isnan(value) else value > number.signed
    return "up" if is_up else "down"


def _errors(number: Number, value: float, fmt: FloatFormat) -> tuple[float | None, ...]:
    """The absolute error, the relative error and the error in ULP."""
    if number.is_nan:
        return None, None, None
    if value == number.signed:
        return 0.0, 0.0, 0.0
    if not math.isfinite(value) or not isinstance(number.size, Fraction):
        return math.inf, math.inf, math.inf
    error = abs(Fraction(abs(value)) - number.size)
    toward_zero = fmt.value(max(0, min(split(number.size, fmt)[0], fmt.max_bits)))
    ulp = Fraction(fmt.spacing(toward_zero))
    return nearest_float(error), nearest_float(error / number.size), nearest_float(error / ulp)


def _in_mode(number: Number, fmt: FloatFormat, rounding: Rounding, mode: Mode) -> Pattern:
    bits = encode(number, fmt, replace(rounding, mode=mode))
    return Pattern(fmt.hex(bits), fmt.value(bits))


def _both_routes(
    number: Number, fmt: FloatFormat, rounding: Rounding, position: int
) -> tuple[str, str]:
    """The bits when rounded via f32, and when rounded once."""
    via, once = (encode(number, fmt, replace(rounding, via_f32=v), position) for v in (True, False))
    return fmt.hex(via), fmt.hex(once)


def describe_number(
    text: str, number: Number, fmt: FloatFormat, rounding: Rounding, position: int
) -> Encoded:
    decoded = describe_bits(text, encode(number, fmt, rounding, position), fmt)
    direction = _direction(number, decoded.value)
    below, above = (
        None if direction == "exact" else _in_mode(number, fmt, Rounding(), mode).value
        for mode in (Mode.DOWN, Mode.UP)
    )
    absolute, relative, ulp = _errors(number, decoded.value, fmt)
    via_f32, once = _both_routes(number, fmt, rounding, position)
    truncated = _in_mode(number, fmt, rounding, Mode.TRUNCATE).value
    return Encoded(
        **vars(decoded),
        abs_error=absolute,
        rel_error=relative,
        ulp_error=ulp,
        direction=direction,
        via_f32_bits=via_f32,
        once_bits=once,
        truncated=truncated,
        below=below,
        above=above,
    )


def _reason(
    number: Number, value: float, fmt: FloatFormat, rounding: Rounding
) -> tuple[str, Fraction | None]:
    """Why `number` became `value`, and the part that was dropped, as a share of one ULP."""
    if not isinstance(number.size, Fraction):
        return "nan" if number.is_nan else "infinity", None
    kept, rest = split(number.size, fmt)
    if kept < 0 or (number.negative and not fmt.is_signed):
        return "below-range", None
    # It would round up from the largest value, but saturates.
    is_saturated = (
        kept == fmt.max_bits
        and rounding.is_nearest
        and STEPS_AWAY[rounding.mode](rest, is_odd(kept, fmt), False, 0)
    )
    if kept > fmt.max_bits or is_saturated or not math.isfinite(value):
        return "overflow", rest if kept == fmt.max_bits else None
    if rounding.ftz and number.size and not value:
        return "flushed", rest
    if rest in (0, 0.5):
        return "tie" if rest else "exact", rest
    return "below-half" if rest < 0.5 else "above-half", rest


def _bias(word: int, mode: Mode) -> tuple[int | None, int | None]:
    """What a cast to bf16 adds to f32's bits, and the lowest kept bit if that is part of it."""
    if mode is Mode.NEAREST_EVEN:
        lsb = word >> 16 & 1
        return 0x7FFF + lsb, lsb
    return 0x8000 if mode is Mode.NEAREST_AWAY else None, None


def explain_rounding(
    text: str,
    number: Number,
    fmt: FloatFormat,
    rounding: Rounding,
    position: int,
    f32_bits: int | None = None,
) -> Rounded:
    """`f32_bits` is the pattern that the user gave, whose NaN payload a Number does not hold."""
    word = encode(number, F32) if f32_bits is None else f32_bits
    in_f32 = Number.of(F32.value(word))
    bits = encode(number, fmt, rounding, position)
    bias, lsb = _bias(word, rounding.mode) if fmt is BF16 and not number.is_nan else (None, None)
    reason, rest = _reason(in_f32 if rounding.via_f32 else number, fmt.value(bits), fmt, rounding)
    is_finite = isinstance(number.size, Fraction) and isinstance(in_f32.size, Fraction)
    modes = {m.value: _in_mode(number, fmt, rounding, m) for m in Mode if m is not Mode.STOCHASTIC}
    chance_up = None if not rest else float(1 - rest if number.negative else rest)
    via_f32, once = _both_routes(number, fmt, rounding, position)
    return Rounded(
        input=text,
        f32_bits=F32.hex(word),
        lsb=lsb,
        bias=None if bias is None else f"0x{bias:04X}",
        sum=None if bias is None else F32.hex(word + bias),
        bits=fmt.hex(bits),
        via_f32_bits=via_f32,
        direction=_direction(number, fmt.value(bits)),
        value=fmt.value(bits),
        once_bits=once,
        reason=reason,
        dropped=None if rest is None else float(rest),
        f32_loss=nearest_float(number.signed - in_f32.signed) if is_finite else None,
        mode=rounding.mode.value,
        modes=modes,
        below=modes[Mode.DOWN] if rest else None,
        above=modes[Mode.UP] if rest else None,
        probabilities=None if chance_up is None else {"below": 1 - chance_up, "above": chance_up},
    )
