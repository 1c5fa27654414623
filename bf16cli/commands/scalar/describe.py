"""One number or one bit pattern, explained. None of this needs NumPy."""

import math
from dataclasses import replace
from functools import lru_cache

from bf16cli.commands.scalar.record import Decoded, Encoded, Pattern, Rounded
from bf16cli.formats.elements import BF16, F32, FloatFormat
from bf16cli.formats.rounding import NEAREST, STEPS_AWAY, Mode, Rounding
from bf16cli.formats.scalar import Number, Rounder, Split, f32_bits, neighbours, quotient

_CACHED_PATTERNS = 1 << 16

# The fields of `Decoded` that follow its input.
_Facts = tuple[str, float, int, int, int, str, float | None, float | None, float | None]


def _direction(number: Number, value: float) -> str:
    if number.is_nan:
        return "exact"
    if not math.isfinite(value):
        if not number.is_finite and math.isinf(value):
            return "exact"
        # A NaN here stands for an overflow, in a format without infinity.
        return "down" if number.negative else "up"
    if not number.is_finite:
        return "up" if number.negative else "down"
    excess, _ = number.minus(value)
    return "up" if excess < 0 else "down" if excess else "exact"


def _bias(word: int, mode: Mode) -> tuple[int | None, int | None]:
    """What a cast to bf16 adds to f32's bits, and the lowest kept bit if that is part of it."""
    if mode is Mode.NEAREST_EVEN:
        lsb = word >> 16 & 1
        return 0x7FFF + lsb, lsb
    return 0x8000 if mode is Mode.NEAREST_AWAY else None, None


class Describer:
    """Makes the records of many values, and works out only once what they have in common."""

    def __init__(self, fmt: FloatFormat, rounding: Rounding = NEAREST) -> None:
        self._fmt, self._rounding, self._rounder = fmt, rounding, Rounder(fmt, rounding)
        self._by_mode = {
            mode.value: Rounder(fmt, replace(rounding, mode=mode))
            for mode in Mode
            if mode is not Mode.STOCHASTIC
        }
        self._down, self._up = Rounder(fmt, Rounding(Mode.DOWN)), Rounder(fmt, Rounding(Mode.UP))
        self._value = lru_cache(_CACHED_PATTERNS)(fmt.value)
        self._pattern = lru_cache(_CACHED_PATTERNS)(self._uncached_pattern)
        self._facts = lru_cache(_CACHED_PATTERNS)(self._uncached_facts)

    def _uncached_pattern(self, bits: int) -> Pattern:
        return Pattern(self._fmt.hex(bits), self._value(bits))

    def _uncached_facts(self, bits: int) -> _Facts:
        fmt, value = self._fmt, self._value(bits)
        below, above = (None, None) if math.isnan(value) else neighbours(bits, fmt)
        return (
            fmt.hex(bits),
            value,
            *fmt.fields(bits),
            fmt.classify(bits),
            None if below is None else self._value(below),
            None if above is None else self._value(above),
            fmt.spacing(value) if math.isfinite(value) else None,
        )

    def decoded(self, text: str, bits: int) -> Decoded:
        return Decoded(text, *self._facts(bits))

    def _errors(
        self, split: Split, value: float, direction: str
    ) -> tuple[float | None, float | None, float | None]:
        """The absolute error, the relative error and the error in ULP."""
        number, fmt = split.number, self._fmt
        if direction == "exact":
            return (None, None, None) if number.is_nan else (0.0, 0.0, 0.0)
        if not math.isfinite(value) or not number.is_finite:
            return math.inf, math.inf, math.inf
        excess, scale = number.minus(value)
        error = abs(excess)
        # Past the format's range, a ULP is that of its largest value.
        ulp = fmt.spacing(fmt.max_value) if split.kept > fmt.max_bits else 2.0**split.power
        top, bottom = ulp.as_integer_ratio()
        return (
            quotient(error, scale),
            quotient(error * number.denominator, scale * number.numerator),
            quotient(error * bottom, scale * top),
        )

    def _routes(self, number: Number, in_f32: Number) -> tuple[Split, Split, Split]:
        """The number as it is rounded once, via f32, and in the way that was asked for."""
        once = Split(number, self._fmt)
        via = once if self._fmt is F32 else Split(in_f32, self._fmt)
        return once, via, via if self._rounding.via_f32 else once

    def encoded(self, text: str, number: Number, position: int) -> Encoded:
        once, via, asked = self._routes(number, Number.of(F32.value(f32_bits(number))))
        once_bits, via_bits = self._rounder.bits(once, position), self._rounder.bits(via, position)
        facts = self._facts(once_bits if asked is once else via_bits)
        direction = _direction(number, facts[1])
        is_exact = direction == "exact"
        return Encoded(
            text,
            *facts,
            *self._errors(once, facts[1], direction),
            direction=direction,
            via_f32_bits=self._pattern(via_bits).bits,
            once_bits=self._pattern(once_bits).bits,
            truncated=self._value(self._by_mode["truncate"].bits(asked)),
            below=None if is_exact else self._value(self._down.bits(once)),
            above=None if is_exact else self._value(self._up.bits(once)),
        )

    def _reason(self, split: Split, value: float) -> tuple[str, bool]:
        """Why the number became `value`, and whether it makes sense to say what was dropped."""
        number, kept, fmt, rounding = split.number, split.kept, self._fmt, self._rounding
        if not number.is_finite:
            return "nan" if number.is_nan else "infinity", False
        if kept < 0 or (number.negative and not fmt.is_signed):
            return "below-range", False
        # It would round up from the largest value, but saturates.
        is_saturated = (
            kept == fmt.max_bits
            and rounding.is_nearest
            and STEPS_AWAY[rounding.mode](split.rest, split.is_odd, False, 0)
        )
        if kept > fmt.max_bits or is_saturated or not math.isfinite(value):
            return "overflow", kept == fmt.max_bits
        if rounding.ftz and number.numerator and not value:
            return "flushed", True
        if split.rest in (0, 0.5):
            return "tie" if split.rest else "exact", True
        return "below-half" if split.rest < 0.5 else "above-half", True

    def rounded(self, text: str, number: Number, position: int, word: int | None) -> Rounded:
        """`word` is an f32 pattern that the user gave, whose NaN payload a Number does not hold."""
        fmt, rounding = self._fmt, self._rounding
        word = f32_bits(number) if word is None else word
        f32_value = F32.value(word)
        in_f32 = Number.of(f32_value)
        once, via, asked = self._routes(number, in_f32)
        once_result = self._pattern(self._rounder.bits(once, position))
        via_result = self._pattern(self._rounder.bits(via, position))
        result = once_result if asked is once else via_result
        has_bias = fmt is BF16 and not number.is_nan
        bias, lsb = _bias(word, rounding.mode) if has_bias else (None, None)
        cut = Split(in_f32, fmt) if rounding.via_f32 else once
        reason, has_dropped = self._reason(cut, result.value)
        modes = {name: self._pattern(each.bits(asked)) for name, each in self._by_mode.items()}
        is_between = has_dropped and cut.dropped
        chance_up = (cut.ulp - cut.dropped if number.negative else cut.dropped) / cut.ulp
        return Rounded(
            input=text,
            f32_bits=F32.hex(word),
            lsb=lsb,
            bias=None if bias is None else f"0x{bias:04X}",
            sum=None if bias is None else F32.hex(word + bias),
            bits=result.bits,
            via_f32_bits=via_result.bits,
            direction=_direction(number, result.value),
            value=result.value,
            once_bits=once_result.bits,
            reason=reason,
            dropped=cut.dropped / cut.ulp if has_dropped else None,
            f32_loss=quotient(*number.minus(f32_value)) if in_f32.is_finite else None,
            mode=rounding.mode.value,
            modes=modes,
            below=modes["down"] if is_between else None,
            above=modes["up"] if is_between else None,
            probabilities={"below": 1 - chance_up, "above": chance_up} if is_between else None,
        )
