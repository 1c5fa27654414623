"""Reorders the axes of a tensor of any size in bounded memory, tile by tile."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from bf16cli.files.storage import Spool, deferred
from bf16cli.files.tensor import Reader, Tensor

TILE_ELEMENTS = 1 << 21


def _tile_shape(shape: Sequence[int], axes: Sequence[int]) -> list[int]:
    """The largest tile whose runs are about as long in the source as in the result."""

    def with_runs(length: int) -> list[int]:
        extents = [1] * len(shape)
        for order in (range(len(shape)), axes):
            wanted = length
            for axis in reversed(order):
                extents[axis] = max(extents[axis], min(shape[axis], wanted))
                wanted = -(-wanted // shape[axis])
        return extents

    tiles = (with_runs(1 << power) for power in range(TILE_ELEMENTS.bit_length(), -1, -1))
    return next(tile for tile in tiles if math.prod(tile) <= TILE_ELEMENTS)


def _runs(shape: Sequence[int], box: Sequence[range]) -> Iterator[tuple[int, int]]:
    """The contiguous stretches of a box inside a C-order array."""
    last = max((axis for axis, span in enumerate(box) if len(span) < shape[axis]), default=0)
    inner = math.prod(shape[last + 1 :])
    for outer in product(*box[:last]):
        start = int(np.ravel_multi_index((*outer, box[last].start), shape[: last + 1])) * inner
        yield start, start + len(box[last]) * inner


def transposed(tensor: Tensor, axes: Sequence[int]) -> Tensor:
    old_shape, storage = tensor.shape, tensor.element.storage
    shape = tuple(old_shape[axis] for axis in axes)
    moving = [axis for axis in axes if old_shape[axis] > 1]
    if moving == sorted(moving) or not tensor.count:
        return replace(tensor, shape=shape)

    def copy() -> Reader:
        spool = Spool()
        cuts = [
            [range(start, min(start + step, size)) for start in range(0, size, step)]
            for size, step in zip(old_shape, _tile_shape(old_shape, axes), strict=True)
        ]
        for box in product(*cuts):
            tile = np.concatenate([tensor.read(*run) for run in _runs(old_shape, box)])
            turned = tile.reshape([len(span) for span in box]).transpose(axes).ravel()
            for start, stop in _runs(shape, [box[axis] for axis in axes]):
                spool.write_at(start * storage.itemsize, turned[: stop - start])
                turned = turned[stop - start :]
        return spool.reader(0, storage)

    return replace(tensor, shape=shape, read=deferred(copy), is_forkable=False)
