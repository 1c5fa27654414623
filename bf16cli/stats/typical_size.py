"""How large the values around an element are. The rounding error of a sum scales with that."""

import numpy as np

from bf16cli.formats.arrays import Array, round_array
from bf16cli.formats.elements import BF16
from bf16cli.stats import thresholds
from bf16cli.stats.positions import distinct_with_places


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
    # NumPy divides by a constant several times as fast as it takes a remainder.
    column = positions - positions // length * length
    starts = positions - column + np.minimum(column // width * width, length - width)
    starts, which = distinct_with_places(starts)
    return starts[:, None] + np.arange(width), which


def _may_have_outliers(sizes: Array, counts: Array) -> Array:
    """A mask of the rows whose largest size may be over OUTLIER_FACTOR times their median."""
    is_large = thresholds.OUTLIER_FACTOR * sizes >= sizes.max(axis=1, keepdims=True)
    mask: Array = 2 * is_large.sum(axis=1, dtype=np.int32) <= counts
    return mask


def typical_sizes(rows: Array) -> Array:
    """Each row's rms, over its distinct finite sizes that are not outlying."""
    sizes = np.ascontiguousarray(round_array(np.abs(rows), BF16))
    if not np.isfinite(sizes.max(initial=0)):
        sizes[~np.isfinite(sizes)] = 0
    sizes.sort(axis=1)
    # A size that does not count becomes 0.
    sizes[:, 1:] *= sizes[:, 1:] != sizes[:, :-1]
    counts = (sizes > 0).sum(axis=1, dtype=np.int32)
    counted = sizes.astype(np.float64)
    mean_squares = np.vecdot(counted, counted) / np.maximum(counts, 1)
    if (at := np.flatnonzero(_may_have_outliers(counted, counts))).size:
        some = counted[at]
        middle = (2 * (some > 0).cumsum(axis=1) >= counts[at, None]).argmax(axis=1)
        some *= some <= thresholds.OUTLIER_FACTOR * some[np.arange(at.size), middle, None]
        mean_squares[at] = np.vecdot(some, some) / np.maximum((some > 0).sum(axis=1), 1)
    typical: Array = np.sqrt(mean_squares)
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
