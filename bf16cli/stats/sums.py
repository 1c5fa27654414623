"""Sums that are nearly as quick as f32 and nearly as accurate as f64."""

import math

import numpy as np

from bf16cli.formats.arrays import Array

# Rows this short are added in f32 with a relative error near 1e-7; their sums are added in f64.
_ROW = 1024
_ONES = np.ones(_ROW, np.float32)
# Outside this range, squares may have overflowed or underflowed in f32.
_SAFE_SQUARES = (1e-25, 1e37)


def is_long(values: Array) -> bool:
    """Whether speed matters. Shorter arrays are measured in f64 throughout."""
    return values.size > 4 * _ROW


def _in_rows(values: Array) -> tuple[Array, Array]:
    """As many whole rows as there are, and the rest."""
    flat, end = values.ravel(), values.size - values.size % _ROW
    return flat[:end].reshape(-1, _ROW), flat[end:]


def total(values: Array) -> float:
    if is_long(values) and values.dtype == np.float32:
        rows, rest = _in_rows(values)
        quick = sum((rows @ _ONES).tolist(), float(rest.sum(dtype=np.float64)) if rest.size else 0)
        if abs(quick) < math.inf:
            return float(quick)
    return float(values.sum(dtype=np.float64))


def norm(values: Array) -> float:
    """The L2 norm, even where the squares would overflow or underflow."""
    if is_long(values):
        rows, rest = _in_rows(values)
        quick = sum(np.vecdot(rows, rows).tolist(), float(rest @ rest) if rest.size else 0)
        if _SAFE_SQUARES[0] < quick < _SAFE_SQUARES[1] or (quick == 0 and not (values != 0).any()):
            return math.sqrt(quick)
    scale = float(np.abs(values).max(initial=0))
    if not 0 < scale < math.inf:
        return scale
    return scale * math.sqrt(np.square(np.divide(values, scale, dtype=np.float64)).sum())


def how_many(marked: Array) -> int:
    return int(np.count_nonzero(marked))


def largest(values: Array) -> float:
    """The largest value, or NaN if any value is NaN."""
    return float(values[values.argmax()])


def ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0
