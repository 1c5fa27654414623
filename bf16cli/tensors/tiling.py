"""How the blocks that share a scale lie in a tensor, and how to walk them in bounded memory.

A strip is the part of one row that lies in one block, or CHUNK elements of it if it is longer.
A piece is about CHUNK consecutive elements that make whole strips.
"""

import math
from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array
from bf16cli.formats.scaled import PER_TENSOR, Block
from bf16cli.tensors.tensor import CHUNK, Reader, Span

# NumPy is slow along an axis this short, so such strips are copied to lie across memory.
_SHORT = 64


def _ceiling(count: int, size: int) -> int:
    return -(-count // size)


@fast_dataclass
class Tiling:
    """The last block of each axis may be short."""

    count: int
    # The last two axes, and a block's extent along each.
    rows: int
    length: int
    height: int
    width: int

    @classmethod
    def of(cls, shape: tuple[int, ...], block: Block) -> "Tiling":
        count = math.prod(shape)
        axes = (1, count) if block == PER_TENSOR else (1, 1, *shape)[-2:]
        rows, length = (max(size, 1) for size in axes)
        return cls(count, rows, length, min(block[0], rows), min(block[1], length))

    @cached_property
    def grid(self) -> tuple[int, int]:
        """The blocks along the last two axes."""
        return _ceiling(self.rows, self.height), _ceiling(self.length, self.width)

    @property
    def blocks(self) -> int:
        """How many there are in the whole tensor."""
        return self.count // (self.rows * self.length) * math.prod(self.grid)

    @cached_property
    def strip(self) -> int:
        """The length of a strip."""
        return min(self.width, CHUNK) if self.width == self.length else self.width

    @property
    def strips_are_blocks(self) -> bool:
        return self.height == 1 and self.strip == self.width

    def _piece_at(self, position: int) -> Span:
        # A piece is several whole rows, or a part of one long row.
        if self.length <= CHUNK:
            origin, size, end = 0, CHUNK // self.length * self.length, self.count
        else:
            origin = position - position % self.length
            size, end = max(CHUNK // self.strip, 1) * self.strip, origin + self.length
        start = position - (position - origin) % size
        return start, min(start + size, end)

    def pieces(self, start: int, stop: int) -> Iterator[Span]:
        """The pieces that cover a span. The first and the last may reach beyond it."""
        while start < stop:
            yield (piece := self._piece_at(start))
            start = piece[1]

    def spans(self, size: int) -> list[Span]:
        """The tensor in runs of whole pieces, each of about `size` elements."""
        starts = sorted({self._piece_at(position)[0] for position in range(0, self.count, size)})
        return list(zip(starts, [*starts[1:], self.count], strict=False))

    def block_numbers(self, piece: Span) -> Array:
        """The block of each strip, counted in C order."""
        start, stop = piece
        rows = np.arange(start // self.length, _ceiling(stop, self.length))
        matrix, row = np.divmod(rows, self.rows)
        first = start % self.length
        columns = np.arange(first, min(first + stop - start, self.length), self.strip)
        bands = matrix * self.grid[0] + row // self.height
        numbers: Array = (bands[:, None] * self.grid[1] + columns // self.width).ravel()
        return numbers

    def strips(self, values: Array) -> Array:
        """A piece's values with a strip to a column. Short strips are padded with zeros."""
        rows = values.reshape(-1, min(self.length, values.size))
        if padding := -rows.shape[1] % self.strip:
            rows = np.concatenate([rows, np.zeros((len(rows), padding), rows.dtype)], axis=1)
        columns = rows.reshape(-1, self.strip).T
        return np.ascontiguousarray(columns) if self.strip <= _SHORT else columns

    def joined(self, strips: Array, piece: Span) -> Array:
        """Undoes `strips`."""
        count = piece[1] - piece[0]
        length = min(self.length, count)
        return strips.T.reshape(count // length, -1)[:, :length].ravel()

    def reader(self, strips_of: Callable[[Span], Array]) -> Reader:
        """Reads any span of what a function gives for each piece."""

        def read(start: int, stop: int) -> Array:
            parts = [
                self.joined(strips_of(piece), piece)[max(start - piece[0], 0) : stop - piece[0]]
                for piece in self.pieces(start, stop)
            ]
            return parts[0] if len(parts) == 1 else np.concatenate(parts)

        return read
