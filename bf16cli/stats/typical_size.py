"""How large the values around an element are. The rounding error of a sum scales with that."""

import numpy as np

from bf16cli.formats.arrays import Array, round_array
from bf16cli.formats.elements import BF16
from bf16cli.stats import thresholds


def outlier_bound(sizes: Array) -> float:
    """The size above which a value is an outlier among these."""
    some = sizes[:: 1 + sizes.size // thresholds.MAX_RUN_LENGTH]
    some = np.sort(some[(some > 0) & np.isfinite(some)])
    return thresholds.OUTLIER_FACTOR * float(some[some.size // 2]) if some.size else np.inf


def row_length(shape: tuple[int, ...]) -> int:
    """The length of the last axis, joined with those before it for as long as it is short."""
    length = 1
    for size in reversed(shape):
        length *= size if length < thresholds.MIN_ROW_LENGTH else 1
    return length


def neighbourhoods(positions: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """The runs of neighbours that hold these positions.

    Returns a matrix with the positions of one run in each row, and the row of each given position.
    """
    length = row_length(shape)
    width = min(length, thresholds.MAX_RUN_LENGTH)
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
    counts &= sizes <= thresholds.OUTLIER_FACTOR * np.take_along_axis(
        sizes, middle[:, None], axis=1
    )
    squares = np.square(sizes).sum(axis=1, where=counts)
    typical: Array = np.sqrt(squares / np.maximum(counts.sum(axis=1), 1))
    return typical


def column_factors(rows: Array) -> Array:
    """How many times larger each column is than the typical size of its rows, but at least 1.

    The outlier channels of a language model have large factors.
    """
    sizes = np.abs(rows).astype(np.float64)
    # A column's largest magnitude may be a mask's value, which can fill much of the column.
    sizes[sizes == sizes.max(axis=0)] = 0
    factors: Array = typical_sizes((sizes / typical_sizes(rows)[:, None]).T).clip(1)
    return factors
