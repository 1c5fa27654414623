"""How large the values around an element are, which is what the noise of a sum goes by."""

import numpy as np

from bf16cli.formats.arrays import Array, round_array
from bf16cli.formats.elements import BF16

# A value this many times the median is a mask or an outlier. Normal data ends near 8 times.
_OUTLYING = 16
# Fewer values tell little of a scale, and more only take time.
_SHORTEST, _LONGEST = 16, 1024


def outlier_bound(sizes: Array) -> float:
    """The size above which a value is an outlier among these."""
    some = sizes[:: 1 + sizes.size // _LONGEST]
    some = np.sort(some[(some > 0) & np.isfinite(some)])
    return _OUTLYING * float(some[some.size // 2]) if some.size else np.inf


def row_length(shape: tuple[int, ...]) -> int:
    length = 1
    for size in reversed(shape):
        length *= size if length < _SHORTEST else 1
    return length


def neighbourhoods(positions: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """The positions of each stretch of a row in which one lies, and the stretch of each."""
    length = row_length(shape)
    width = min(length, _LONGEST)
    column = positions % length
    starts = positions - column + np.minimum(column // width * width, length - width)
    starts, which = np.unique(starts, return_inverse=True)
    return starts[:, None] + np.arange(width), which


def typical_sizes(rows: Array) -> Array:
    """Each row's rms, over its distinct finite sizes that are not outlying."""
    sizes = np.sort(round_array(np.abs(rows), BF16), axis=1).astype(np.float64)
    counts = np.isfinite(sizes) & (np.diff(sizes, axis=1, prepend=0) > 0)
    ranks = counts.cumsum(axis=1)
    middle = (2 * ranks >= ranks[:, -1:]).argmax(axis=1)
    counts &= sizes <= _OUTLYING * np.take_along_axis(sizes, middle[:, None], axis=1)
    squares = np.square(sizes).sum(axis=1, where=counts)
    typical: Array = np.sqrt(squares / np.maximum(counts.sum(axis=1), 1))
    return typical


def column_factors(rows: Array) -> Array:
    """How many times its row's typical size each column is, where that is more, as in the outlier
    channels of a language model."""
    sizes = np.abs(rows).astype(np.float64)
    # A column's largest size may be a mask's, which recurs.
    sizes[sizes == sizes.max(axis=0)] = 0
    factors: Array = typical_sizes((sizes / typical_sizes(rows)[:, None]).T).clip(1)
    return factors
