"""What a format can hold: the members of C++'s numeric_limits, and a few more."""

import math

from bf16cli.commands.scalar.record import Limit, Pattern
from bf16cli.formats.elements import FloatFormat
from bf16cli.formats.scalar import Number, encode


def limits_of(fmt: FloatFormat) -> dict[str, Limit]:
    def pattern(bits: int) -> Pattern:
        return Pattern(fmt.hex(bits), fmt.value(bits))

    def holding(value: float) -> Pattern | None:
        held = pattern(encode(Number.of(value), fmt))
        return held if held.value == value else None

    digits = fmt.fraction_bits + 1
    has_signaling_nan = fmt.has_infinity and fmt.fraction_bits > 1
    # As in C++, only the second highest bit of the fraction is set.
    signaling_nan = fmt.exponent_mask | (1 << fmt.fraction_bits) // 4
    return {
        "max": pattern(fmt.max_bits),
        "lowest": pattern(fmt.sign_mask | fmt.max_bits if fmt.is_signed else 0),
        "min": holding(fmt.min_normal),
        "denorm_min": holding(fmt.min_positive),
        "epsilon": holding(fmt.epsilon),
        "round_error": holding(0.5),
        "infinity": holding(math.inf) if fmt.has_infinity else None,
        "quiet_nan": None if fmt.nan_bits is None else pattern(fmt.nan_bits),
        "signaling_nan": pattern(signaling_nan) if has_signaling_nan else None,
        "integers_up_to": min(2**digits, math.floor(fmt.max_value)),
        "rounds_to_one": 1 - fmt.spacing(0.5) / 2,
        "digits": digits,
        "digits10": math.floor((digits - 1) * math.log10(2)),
        "max_digits10": math.ceil(digits * math.log10(2)) + 1,
        "radix": 2,
        "min_exponent": fmt.min_exponent + 1,
        "max_exponent": math.frexp(fmt.max_value)[1],
        "min_exponent10": math.ceil(math.log10(fmt.min_normal)),
        "max_exponent10": math.floor(math.log10(fmt.max_value)),
        "round_style": "to_nearest",
        "is_specialized": True,
        "is_signed": fmt.is_signed,
        "is_bounded": True,
        "has_infinity": fmt.has_infinity,
        "has_quiet_nan": fmt.nan_bits is not None,
        "has_signaling_nan": has_signaling_nan,
        "has_denorm": fmt.has_subnormals and fmt.fraction_bits > 0,
        "is_integer": False,
        "is_exact": False,
        "is_modulo": False,
        # IEEE 754 fixes the exponent width of its binary16 and binary32.
        "is_iec559": (fmt.width, fmt.exponent_bits) in ((16, 5), (32, 8)),
        "has_denorm_loss": False,
        "traps": False,
        "tinyness_before": False,
    }
