"""Numbers as text, in the one style that every command shares."""

import math
from decimal import Decimal


def exact(value: float) -> str:
    """Every digit, so that the text reads back to the same bits in any rounding mode."""
    if not value or not math.isfinite(value):
        return repr(float(value))
    if 1e-4 <= abs(value) < 1e16:
        text = format(Decimal.from_float(value), "f")
        return text if "." in text else text + ".0"
    digits, exponent = format(Decimal.from_float(value), "e").split("e")
    return f"{digits.rstrip('0').rstrip('.')}e{int(exponent):+03}"


def brief(value: float, digits: int = 6) -> str:
    """A value for a report: whole if that takes little more room than `digits` digits."""
    whole = repr(float(value)).removesuffix(".0")
    # Five more characters is what a point and an exponent would take.
    return whole if len(whole.lstrip("-")) <= digits + 5 else f"{value:.{digits}g}"


def rough(value: float) -> str:
    """The size of an error, to three digits."""
    return f"{value:,.0f}" if 999.5 <= abs(value) < 1e6 else f"{value:.3g}"
