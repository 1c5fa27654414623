"""What matmul and attention share: a stack of result matrices, computed in blocks of rows."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import field, replace
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import numpy as np

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array, round_array
from bf16cli.formats.elements import Format
from bf16cli.ops.op import Compute
from bf16cli.reference.method import Method, Replay
from bf16cli.report.ids import Id
from bf16cli.report.records import Subject
from bf16cli.tensors.tensor import Span, Tensor, spans
from bf16cli.tensors.views import broadcast

# How many values a block may hold. At 4096 x 4096 that is 256 rows, where BLAS is at full speed.
BLOCK = 1 << 21

# The inputs of a few results, from which those can be computed in other ways.
Piece = TypeVar("Piece")
# Which of some positions a piece covers, the piece, and where in its flat results they are.
Placed = tuple[Array, Piece, Array]


def stacked(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The tensor broadcast to the shape, or only reshaped if it has all the elements."""
    if tensor.count == math.prod(shape):
        return replace(tensor, shape=shape)
    return broadcast(tensor, shape)


def broadcasts_to(own: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    sizes = zip(own[::-1], shape[::-1], strict=False)
    return len(own) <= len(shape) and all(size in (1, full) for size, full in sizes)


class BoundedResult(NamedTuple):
    exact: Array
    # How far from `exact` a correct kernel may be before it rounds its result.
    error_bound: Array
    # What some framework gives instead, such as for a query that sees no key.
    conventional: Array


class KnownKernel(NamedTuple):
    """One variant of a way in which matmul or attention kernels give up precision.

    A fault model replays it to name a cause, and `allow` makes a `KnownBehaviour` of it.
    """

    id: Id
    description: str
    # Gives its results for a piece, before they are rounded to the output's format.
    run: Callable[[Any], Array]
    replay: Replay = Replay.NEARLY


class Costs(NamedTuple):
    """How many values a block holds for each of its rows, and for each of its matrices."""

    per_row: int
    per_matrix: int


@fast_dataclass(kw_only=True)
class Contraction(ABC, Generic[Piece]):
    """A matmul or an attention on its operands. Each result is a long sum of products.

    The rows of the result are numbered through the whole stack of matrices.

    - A block is the rows that are computed at once: a 2-D array of their numbers, with a line for
      each matrix that it touches.
    - A band is a range of consecutive rows that makes one block.
    - A position is a flat index into the result.
    - A piece is the inputs of a few results, from which those can be computed in other ways.
    """

    name: ClassVar[str]

    # The inputs as the user gave them.
    given: Mapping[str, Tensor]
    # The same, broadcast to one matrix for each matrix of the result.
    operands: Mapping[str, Tensor]
    # The inputs that are rounded as they are read.
    casts: Mapping[str, Format] = field(default_factory=dict)
    shape: tuple[int, ...]
    # The size of one matrix of the result.
    height: int
    width: int
    # How many terms are added up for each result.
    depth: int

    @property
    @abstractmethod
    def costs(self) -> Costs: ...

    @property
    @abstractmethod
    def summed_axes(self) -> dict[str, int]:
        """The inputs that are multiplied, and the axis of each along which products are summed."""

    @abstractmethod
    def exact(self, block: Array) -> Array: ...

    @abstractmethod
    def bounded(self, block: Array, fmt: Format) -> BoundedResult:
        """The exact results, with the error bound of a kernel whose output has this format."""

    @abstractmethod
    def computed(self, block: Array, method: Method) -> Array:
        """What a kernel holds before it rounds its result."""

    @abstractmethod
    def pieces(self, positions: Array) -> Iterator[Placed[Piece]]:
        """The inputs of these results, a bounded part at a time."""

    @abstractmethod
    def alternatives(self, positions: Array, fmt: Format) -> dict[str, Array]:
        """These results, computed in each of the ways that are worth a comparison."""

    @property
    def parameters(self) -> dict[str, float]:
        return {}

    @property
    def row_count(self) -> int:
        return math.prod(self.shape) // self.width

    def subject(self, method: Method) -> Subject:
        return Subject(
            op=self.name,
            dtype=method.fmt.name,
            compute=method.compute.value,
            rounding=method.rounding.mode.value,
            ftz=method.rounding.ftz,
            count=math.prod(self.shape),
            shape=self.shape,
            result_shape=self.shape,
            input_names=tuple(self.given),
            parameters=self.parameters,
            is_partly_rounded=method.compute is Compute.STEPWISE,
        )

    def casting(self, names: Iterable[str], fmt: Format) -> Self:
        return replace(self, casts=dict.fromkeys(names, fmt))

    @property
    def data(self) -> dict[str, Tensor]:
        """The inputs without the mask, which may well hold -inf, and without any scales."""
        return {name: t for name, t in self.given.items() if name in (*self.summed_axes, "bias")}

    def nonfinite_inputs(self) -> int:
        chunks = (chunk for tensor in self.data.values() for chunk in tensor.chunks())
        return sum(int((~np.isfinite(chunk)).sum()) for chunk in chunks)

    def cast(self, name: str, values: Array) -> Array:
        return round_array(values, self.casts[name]) if name in self.casts else values

    def rows(self, name: str, numbers: Array) -> Array:
        """The rows of an operand that have these rising numbers, along a new last axis."""
        tensor, flat = self.operands[name], numbers.ravel()
        width = tensor.shape[-1]
        runs = np.split(flat, np.flatnonzero(np.diff(flat) != 1) + 1)
        parts = [tensor.values(int(run[0]) * width, int(run[-1] + 1) * width) for run in runs]
        values = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return self.cast(name, values).reshape(*numbers.shape, width)

    def inner_rows(self, name: str, block: Array, start: int, stop: int) -> Array:
        """Some rows of the block's matrices of B, K or V, which have a row for each term."""
        matrices = block[:, :1] // self.height
        return self.rows(name, matrices * self.depth + np.arange(start, stop))

    def _fitting(self, rows: int) -> tuple[int, int]:
        """How many matrices with so many rows go in a block, and how many rows of each."""
        per_row, per_matrix = self.costs
        return max(1, BLOCK // (rows * per_row + per_matrix)), min(rows, max(1, BLOCK // per_row))

    def bands(self) -> list[Span]:
        matrices, rows = self._fitting(self.height)
        wholes = spans(0, self.row_count, matrices * self.height)
        return [band for whole in wholes for band in spans(*whole, matrices * rows)]

    def block_of(self, band: Span) -> Array:
        return np.arange(*band).reshape(-1, min(self.height, band[1] - band[0]))

    def blocks(self, positions: Array) -> Iterator[Placed[Array]]:
        """Blocks that hold just the rows in which these results lie."""
        row_of, column_of = np.divmod(positions, self.width)
        wanted = np.unique(row_of)
        counts = np.unique(wanted // self.height, return_counts=True)[1]
        # A block is rectangular, so it joins matrices of which equally many rows are wanted.
        for count in np.unique(counts).tolist():
            alike = wanted[np.repeat(counts == count, counts)].reshape(-1, count)
            matrices, rows = self._fitting(count)
            for first, last in spans(0, len(alike), matrices):
                for start, stop in spans(0, count, rows):
                    block = alike[first:last, start:stop]
                    at = np.flatnonzero(np.isin(row_of, block))
                    picks = block.ravel().searchsorted(row_of[at]) * self.width + column_of[at]
                    yield at, block, picks

    def gathered(self, compute: Callable[[Array], Iterable[Array]], positions: Array) -> Array:
        """Each of the arrays that `compute` gives for a block, at these positions."""
        places, values = [], []
        for at, block, picks in self.blocks(positions):
            places.append(at)
            values.append(np.stack([part.ravel()[picks] for part in compute(block)]))
        return np.concatenate(values, axis=1)[:, np.argsort(np.concatenate(places))]

    def exact_at(self, positions: Array) -> Array:
        return replayed(self.exact, self.blocks(positions), positions.size)

    def drawn(self, count: int, least_rows: int = 16) -> Array:
        """About so many random positions. They lie in few rows, since a row is computed whole."""
        rng, width = np.random.default_rng(0), self.width
        row_count = min(self.row_count, max(least_rows, count // width))
        rows = rng.choice(self.row_count, row_count, replace=False)
        columns = rng.choice(width, min(width, count // row_count), replace=False)
        # Shifted, so that each row has other columns.
        columns = (columns + rng.integers(width, size=(row_count, 1))) % width
        return np.sort((rows[:, None] * width + columns).ravel())


def replayed(way: Callable[[Piece], Array], pieces: Iterable[Placed[Piece]], count: int) -> Array:
    """What `way` gives at the `count` positions that the pieces cover."""
    values = np.empty(count)
    for at, piece, picks in pieces:
        values[at] = way(piece).ravel()[picks]
    return values
