"""Views that undo the ways in which kernels want their bytes arranged."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from bf16cli.formats.arrays import Array
from bf16cli.tensors.tensor import CHUNK, Tensor, spans
from bf16cli.tensors.views import cropped

# cuBLAS keeps block scales in tiles of this many rows and columns.
_TILE_ROWS, _TILE_COLUMNS = 128, 4

# A matrix is transposed in bands of about this many bytes.
_BAND = 1 << 21
# Reading this many unwanted bytes takes about as long as starting another read.
_WORTH_SKIPPING = 1 << 15

# Calls a function with its arguments, unless it has done so lately.
Cache = Callable[..., Any]


def high_nibble_first(packed: Tensor) -> Tensor:
    """With the halves of each byte swapped."""

    def read(start: int, stop: int) -> Array:
        stored = packed.read(start, stop)
        swapped: Array = stored << 4 | stored >> 4
        return swapped

    return replace(packed, read=read)


def tiled_shape(grid: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of a matrix of scales once it is padded to whole tiles."""
    rows, columns = grid
    return rows + -rows % _TILE_ROWS, columns + -columns % _TILE_COLUMNS


def untiled(scales: Tensor, grid: tuple[int, ...]) -> Tensor:
    """Scales in cuBLAS's tiles, as a plain matrix without the padding."""
    columns = scales.shape[1]
    band = _TILE_ROWS * columns

    def read(start: int, stop: int) -> Array:
        first, last = start - start % band, stop + -stop % band
        # Within a tile, the rows r, r + 32, r + 64 and r + 96 lie side by side.
        tiles = scales.read(first, last).reshape(-1, columns // _TILE_COLUMNS, 32, 4, _TILE_COLUMNS)
        return tiles.transpose(0, 3, 2, 1, 4).ravel()[start - first : stop - first]

    return cropped(replace(scales, read=read), grid)


def recent_results() -> Cache:
    """It has room for the parts of two weights, as workers may straddle two."""
    return lru_cache(maxsize=8)(lambda function, *arguments: function(*arguments))


def _band(matrices: Tensor, number: int, first: int, last: int) -> Array:
    """Some columns of one matrix, as rows."""
    rows, columns = matrices.shape[-2:]
    storage, origin = matrices.element.storage, number * rows * columns
    band = np.empty((last - first, rows), storage)
    is_sparse = (columns - len(band)) * storage.itemsize > _WORTH_SKIPPING
    for top, bottom in spans(0, rows, max(CHUNK // (len(band) if is_sparse else columns), 1)):
        starts = range(origin + top * columns, origin + bottom * columns, columns)
        if is_sparse:
            part = np.stack([matrices.read(start + first, start + last) for start in starts])
        else:
            part = matrices.read(starts.start, starts.stop).reshape(-1, columns)[:, first:last]
        band[:, top:bottom] = part.T
    return band.ravel()


def with_matrices_transposed(tensor: Tensor, cache: Cache) -> Tensor:
    """With its last two axes swapped. It needs memory for one band, and no temporary file."""
    *leading, rows, columns = tensor.shape
    size, height = rows * columns, max(_BAND // (max(rows, 1) * tensor.element.storage.itemsize), 1)
    load = partial(_band, tensor)

    def read(start: int, stop: int) -> Array:
        parts = [np.empty(0, tensor.element.storage)]
        while start < stop:
            number, place = divmod(start, size)
            first = place // rows // height * height
            band = cache(load, number, first, min(first + height, columns))
            parts.append(band[place - first * rows :][: stop - start])
            start += parts[-1].size
        return np.concatenate(parts)

    return replace(tensor, shape=(*leading, columns, rows), read=read)
