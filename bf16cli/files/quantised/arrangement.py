"""Views that undo the ways in which kernels want their bytes arranged."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

import numpy as np

from bf16cli.formats.arrays import Array
from bf16cli.tensors.tensor import Reader, Tensor
from bf16cli.tensors.views import cropped

# cuBLAS keeps block scales in tiles of this many rows and columns.
_TILE_ROWS, _TILE_COLUMNS = 128, 4

# Reads a whole matrix, given its tensor's reader and its span.
MatrixCache = Callable[[Reader, int, int], Array]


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


def matrix_cache() -> MatrixCache:
    """It has room for the bytes and the scales of two matrices, as workers may straddle two."""
    return lru_cache(maxsize=4)(lambda read, start, stop: read(start, stop))


def with_matrices_transposed(tensor: Tensor, cache: MatrixCache) -> Tensor:
    """With its last two axes swapped. It needs memory for one matrix, and no temporary file."""
    *leading, rows, columns = tensor.shape
    size = rows * columns

    def part(number: int, start: int, stop: int) -> Array:
        matrix = cache(tensor.read, number * size, (number + 1) * size).reshape(rows, columns)
        first, last = start // rows, math.ceil(stop / rows)
        return matrix[:, first:last].T.ravel()[start - first * rows : stop - first * rows]

    def read(start: int, stop: int) -> Array:
        return np.concatenate(
            [
                part(number, max(start - number * size, 0), min(stop - number * size, size))
                for number in range(start // size, (stop - 1) // size + 1)
            ]
        )

    return replace(tensor, shape=(*leading, columns, rows), read=read)
