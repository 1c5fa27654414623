"""Many decimal numbers at once, read as fast as float() but rounding as their digits do."""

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


def _settle(token: str, fmt: Format, is_strict: bool) -> float:
    value = float(token)
    # A dump's 1.0011717677116394e-08 names a value of the format, though it lacks some digits.
    if not is_strict and not is_tie(value, fmt) and _prints(token, value):
        return value
    number = try_number(token)
    if number is None:
        raise ValueError(token)
    return keep_side(number)


def read_decimals(tokens: Sequence[str], fmt: Format, is_strict: bool = False) -> Array:
    """Doubles for plain decimals, each on the same side of every tie of `fmt` as its text.

    With `is_strict`, that holds for the format's values too.
    Raises ValueError for a token that float() does not read.
    """
    values = np.fromiter(map(float, tokens), np.float64, len(tokens))
    half_steps = values / spacing(values, fmt) * 2
    # Only a double that fell on a value or a tie of the format can have lost its side.
    places = np.flatnonzero(half_steps == np.rint(half_steps))
    doubtful = [tokens[place] for place in places.tolist()]
    settled = {token: _settle(token, fmt, is_strict) for token in set(doubtful)}
    values[places] = [settled[token] for token in doubtful]
    return values


def _places(token: str) -> tuple[int, int]:
    """The token's exponent, and the decimals that it vouches for."""
    whole, fraction, exponent = _DIGITS.findall(token)[0]
    # The shortest digits that name f16's 65504 are 65500.
    padding = len(whole) - len(whole.rstrip("0") or "0") if fraction in ("", "0") else 0
    return int(exponent or 0), -padding if padding else len(fraction)


def values_that_print(
    tokens: Sequence[str], printed: Array, fmt: Format, precision: int
) -> tuple[Array, Array, Array]:
    """The nearest values of `fmt`, and which of them print as their token does.

    Last, which have a neighbour that also would, with `precision` decimals.
    """
    values = round_array(printed, fmt)
    exponents, decimals = np.array([*map(_places, tokens)], float).reshape(-1, 2).T
    size, nearest = np.abs(printed), np.abs(values).astype(np.float64)
    with np.errstate(all="ignore"):
        is_near = np.abs(nearest - size) <= 10 ** (exponents - decimals) / 2 + size * 1e-15
        above = nearest + spacing(nearest, fmt)
        below = nearest - spacing(np.nextafter(nearest, 0), fmt)
        is_shared = np.minimum(above - size, size - below) <= 10 ** (exponents - precision) / 2
    return values, same_values(values, printed) | (is_near & np.isfinite(nearest)), is_shared
