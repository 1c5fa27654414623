"""Reads many decimals as fast as float() does, without the double rounding that it can cause."""

import re
from collections.abc import Sequence
from decimal import Context, Decimal, InvalidOperation

import numpy as np

from bf16cli.formats.arrays import Array, round_array, spacing
from bf16cli.formats.elements import Format
from bf16cli.formats.encoding import same_values
from bf16cli.formats.parsing import try_number
from bf16cli.formats.scalar import is_tie, keep_side

_DIGITS = re.compile(r"\D*?(?=[\d.]|$)(\d*)\.?(\d*)(?:[eE]([-+]?\d{1,3}))?")


def _prints(token: str, value: float) -> bool:
    """Whether the token is `value` printed to that many digits."""
    try:
        written = Decimal(token)
    except InvalidOperation:
        return False
    return Context(prec=len(written.as_tuple().digits)).create_decimal_from_float(value) == written


def _read_exactly(token: str, fmt: Format, is_strict: bool) -> float:
    value = float(token)
    # Dumps print a value of the format with fewer digits than it has, and still mean that value.
    if not is_strict and not is_tie(value, fmt) and _prints(token, value):
        return value
    number = try_number(token)
    if number is None:
        raise ValueError(token)
    return keep_side(number)


def read_decimals(tokens: Sequence[str], fmt: Format, is_strict: bool = False) -> Array:
    """Doubles that round to the same nearest value of `fmt` as the plain decimals do.

    With `is_strict`, they round the same way in the other modes too.
    Raises ValueError for a token that float() does not read.
    """
    values = np.fromiter(map(float, tokens), np.float64, len(tokens))
    half_steps = values / spacing(values, fmt) * 2
    # Only a double that fell on a value or a tie of the format can have lost its side.
    places = np.flatnonzero(half_steps == np.rint(half_steps))
    doubtful = [tokens[place] for place in places.tolist()]
    exact = {token: _read_exactly(token, fmt, is_strict) for token in set(doubtful)}
    values[places] = [exact[token] for token in doubtful]
    return values


def _exponent_and_decimals(token: str) -> tuple[int, int]:
    """The decimals are negative for a whole number whose last zeros may be padding."""
    whole, fraction, exponent = _DIGITS.findall(token)[0]
    # The shortest digits that name f16's 65504 are 65500.
    padding = len(whole) - len(whole.rstrip("0") or "0") if fraction in ("", "0") else 0
    return int(exponent or 0), -padding if padding else len(fraction)


def values_that_print(
    tokens: Sequence[str], printed: Array, fmt: Format, precision: int
) -> tuple[Array, Array, Array]:
    """Recovers the values of `fmt` that were printed as `tokens`, and read back as `printed`.

    Returns the nearest values, whether each would print as its token, and whether a neighbour
    would too when printed with `precision` decimals.
    """
    values = round_array(printed, fmt)
    exponents, decimals = np.array([*map(_exponent_and_decimals, tokens)], float).reshape(-1, 2).T
    size, nearest = np.abs(printed), np.abs(values).astype(np.float64)
    with np.errstate(all="ignore"):
        is_near = np.abs(nearest - size) <= 10 ** (exponents - decimals) / 2 + size * 1e-15
        above = nearest + spacing(nearest, fmt)
        below = nearest - spacing(np.nextafter(nearest, 0), fmt)
        is_shared = np.minimum(above - size, size - below) <= 10 ** (exponents - precision) / 2
    return values, same_values(values, printed) | (is_near & np.isfinite(nearest)), is_shared
