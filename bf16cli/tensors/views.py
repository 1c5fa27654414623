"""Tensors that show other elements in another shape or order, in bounded memory."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from bf16cli.formats.arrays import Array
from bf16cli.tensors.storage import Spool, deferred
from bf16cli.tensors.tensor import Element, Reader, Span, Tensor

TILE_ELEMENTS = 1 << 21


def _boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[tuple[slice, ...]]:
    """Cuts a range of a C-order array into a few boxes, each whole along its later axes."""
    while start < stop:
        index = [int(n) for n in np.unravel_index(start, shape)]
        axis, inner = len(shape) - 1, 1
        while axis and not index[axis] and inner * shape[axis] <= stop - start:
            axis, inner = axis - 1, inner * shape[axis]
        length = min(shape[axis] - index[axis], (stop - start) // inner)
        extents = [*[1] * axis, length, *shape[axis + 1 :]]
        yield tuple(slice(first, first + n) for first, n in zip(index, extents, strict=True))
        start += length * inner


def _joined(parts: list[Array], element: Element) -> Array:
    """There may be no parts. A single one is not copied."""
    return parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, element.storage), *parts])


class _ArrayReader:
    def __init__(self, array: Array, element: Element) -> None:
        self.array, self._element = array, element
        self._is_plain = array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative
        self._flat = array.reshape(-1) if self._is_plain else np.atleast_1d(array)

    def __call__(self, start: int, stop: int) -> Array:
        if self._is_plain:
            return self._flat[start:stop]
        boxes, storage = _boxes(self._flat.shape, start, stop), self._element.storage
        parts = [self._flat[box].astype(storage, "C").ravel() for box in boxes]
        return _joined(parts, self._element)


def in_memory(name: str, array: Array, element: Element) -> Tensor:
    """The array may have any strides and byte order. It is neither copied whole nor changed."""
    array = array.view(element.storage.newbyteorder(array.dtype.byteorder))
    array.flags.writeable = False
    return Tensor(name, name, array.shape, element, _ArrayReader(array, element), is_forkable=True)


def broadcast(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Repeated along its axes of size 1, and along the leading axes that it lacks."""
    own = (1,) * (len(shape) - len(tensor.shape)) + tensor.shape

    def part(box: tuple[slice, ...]) -> Array:
        extents = [cut.stop - cut.start for cut in box]
        # Along a repeated axis, the tensor holds one element, at index 0.
        held = list(map(min, extents, own))
        first = int(np.ravel_multi_index([cut.start for cut in box], own, mode="clip"))
        stored = tensor.read(first, first + math.prod(held)).reshape(held)
        return np.broadcast_to(stored, extents).ravel()

    def read(start: int, stop: int) -> Array:
        return _joined(list(map(part, _boxes(shape, start, stop))), tensor.element)

    return replace(tensor, shape=shape, read=read if shape else tensor.read)


def sliced(tensor: Tensor, axis: int, span: Span) -> Tensor:
    """Only this range of an axis. What lies outside it is not read."""
    shape = list(tensor.shape)
    length, shape[axis] = shape[axis], span[1] - span[0]
    if shape[axis] == length:
        return tensor
    inner = math.prod(shape[axis:][1:])
    kept = shape[axis] * inner

    def run(number: int, start: int, stop: int) -> Array:
        offset = (number * length + span[0]) * inner - number * kept
        return tensor.read(
            offset + max(start, number * kept), offset + min(stop, (number + 1) * kept)
        )

    def read(start: int, stop: int) -> Array:
        numbers = range(start // kept, -(-stop // kept))
        return _joined([run(number, start, stop) for number in numbers], tensor.element)

    return replace(tensor, shape=tuple(shape), read=read)


def padded_shape(shape: tuple[int, ...], multiple: int) -> tuple[int, ...]:
    return tuple(size + -size % multiple for size in shape)


def cropped(matrix: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The first rows and columns of a matrix."""
    length, kept = matrix.shape[1], shape[1]

    def read(start: int, stop: int) -> Array:
        first, last = start // kept, -(-stop // kept)
        rows = matrix.read(first * length, last * length).reshape(-1, length)
        return rows[:, :kept].ravel()[start - first * kept : stop - first * kept]

    # A reader of an array in memory must not stand for fewer elements than the array has.
    return replace(matrix, shape=shape, read=matrix.read if shape == matrix.shape else read)


def with_columns_in_order(
    tensor: Tensor, order: Callable[[], Array | None], undoes: bool = False
) -> Tensor:
    """Column i is the tensor's column order[i], or the reverse. None leaves them as they are."""
    length = tensor.shape[-1]

    def read(start: int, stop: int) -> Array:
        if (columns := order()) is None:
            return tensor.read(start, stop)
        if undoes:
            places, columns = columns, np.empty_like(columns)
            columns[places] = np.arange(length)
        first, last = start // length, -(-stop // length)
        rows = tensor.read(first * length, last * length).reshape(-1, length)
        return rows.take(columns, axis=1).ravel()[start - first * length : stop - first * length]

    return replace(tensor, read=read)


def _tile_shape(shape: Sequence[int], axes: Sequence[int]) -> list[int]:
    """The largest tile whose contiguous runs are about as long to read as to write."""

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
    """With its axes in this order. What is not in memory is copied to a spool, tile by tile."""
    old_shape, storage = tensor.shape, tensor.element.storage
    shape = tuple(old_shape[axis] for axis in axes)
    moving = [axis for axis in axes if old_shape[axis] > 1]
    if moving == sorted(moving) or not tensor.count:
        return replace(tensor, shape=shape)
    if tensor.array is not None:
        moved = tensor.array.reshape(old_shape).transpose(axes)
        return replace(tensor, shape=shape, read=in_memory("", moved, tensor.element).read)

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
