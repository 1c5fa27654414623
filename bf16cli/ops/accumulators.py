"""Ways to add up rows that arrive in pieces of shape (rows, columns)."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Protocol

import numpy as np

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array, draws, round_array
from bf16cli.formats.elements import Format
from bf16cli.formats.rounding import Rounding
from bf16cli.formats.running_sums import partial_sums
from bf16cli.ops import thresholds
from bf16cli.ops.compiler import Step
from bf16cli.ops.op import Compute

# Under this many elements a plain loop ends before ml_dtypes has loaded.
LOOP_LIMIT = 300_000
# NumPy adds a shorter row from left to right, so adding columns gives the same bits.
_SHORT_ROW = 8
# Far from the streams of draws that a formula's own steps take.
_STREAM = 1 << 20

# The terms of each of some totals, of shape (rows, columns), and the position of the first.
Piece = tuple[Sequence[Array], int]


def _of_each_row(function: np.ufunc, rows: Array) -> Array:
    """NumPy's own reduction, which is up to ten times as slow on many short rows."""
    is_short = rows.shape[1] < _SHORT_ROW
    totals: Array = function.reduce(rows.T.copy()) if is_short else function.reduce(rows, axis=1)
    return totals


class _Adder(Protocol):
    def add(self, piece: Array, start: int) -> None:
        """Takes the next piece, whose first element is at position `start`."""

    def result(self) -> Array: ...


class _Pairwise:
    """In the pieces' own type. Left to right, an f32 sum would stall at 2^24."""

    def __init__(self, function: np.ufunc) -> None:
        self._function, self._parts = function, list[Array]()

    def add(self, piece: Array, start: int) -> None:
        self._parts.append(_of_each_row(self._function, piece))

    def result(self) -> Array:
        return _of_each_row(self._function, np.stack(self._parts, axis=1))[:, None]


class _ExactSum:
    """In f64, and added again without error where the terms cancel."""

    def __init__(self, again: Callable[[], Iterator[Array]]) -> None:
        self._again, self._parts = again, list[tuple[Array, Array]]()

    def add(self, piece: Array, start: int) -> None:
        # A bound on the sum of the terms' sizes, which takes one quick pass unless it overflows.
        mass = np.sqrt(np.vecdot(piece, piece) * piece.shape[1])
        if not np.isfinite(mass).all():
            mass = np.abs(piece).sum(axis=1)
        self._parts.append((_of_each_row(np.add, piece), mass))

    def result(self) -> Array:
        total, mass = np.sum(self._parts, axis=0)
        is_small = np.abs(total) < mass * thresholds.CANCELLED_F64_SUM
        cancelled = np.flatnonzero(is_small & (mass < np.inf))
        if len(self._parts) == 1 and cancelled.size:
            total[cancelled] = [math.fsum(row) for row in next(self._again())[cancelled].tolist()]
        elif cancelled.size:
            # Only a single row comes in several pieces.
            total[0] = math.fsum(chain.from_iterable(piece[0].tolist() for piece in self._again()))
        result: Array = total[:, None]
        return result


class _WideRunningSum:
    """Partial sums in the pieces' own type. The carry between pieces is added pairwise."""

    def __init__(self) -> None:
        self._sums: list[Array] = []

    def add(self, piece: Array, start: int) -> None:
        self._partial: Array = np.cumsum(piece, axis=1)
        if self._sums:
            self._partial += np.concatenate(self._sums, axis=1).sum(axis=1, keepdims=True)
        self._sums.append(piece.sum(axis=1, keepdims=True))

    def result(self) -> Array:
        """The partial sums of the last piece."""
        return self._partial


@fast_dataclass
class Stall:
    """From `column` on, the terms of a row, which add up to `lost`, changed nothing."""

    # How many rows stall. The other fields are of the first.
    rows: int
    row: int
    column: int
    value: float
    lost: float


class _NarrowRunningSum:
    """Adds left to right and rounds every term and every partial sum to the format."""

    def __init__(self, fmt: Format, rounding: Rounding, stream: int, is_large: bool) -> None:
        self._fmt, self._rounding, self._stream, self._is_large = fmt, rounding, stream, is_large
        self._columns = 0
        self._partial: Array = np.zeros((1, 1), np.float32)
        self._stalled_from: Array = np.zeros(1, np.int64)
        self._lost: Array = np.zeros(1)

    def add(self, piece: Array, start: int) -> None:
        terms = round_array(piece, self._fmt, self._rounding, start, self._stream)
        carry = np.broadcast_to(self._partial[:, -1:], (len(terms), 1))
        drawn = np.broadcast_to(0.0, terms.shape)
        if self._rounding.is_random:
            drawn = draws(self._rounding, self._stream + 1, start, terms.shape)
        sums = partial_sums(carry[:, 0], terms, self._fmt, self._rounding, drawn, self._is_large)
        self._track_stall(carry, terms, sums)
        self._partial = sums

    def result(self) -> Array:
        """The partial sums of the last piece."""
        return self._partial

    def _track_stall(self, carry: Array, terms: Array, sums: Array) -> None:
        width = terms.shape[1]
        changed = sums != np.concatenate([carry, sums[:, :-1]], axis=1)
        moved = changed.any(axis=1)
        idle_from = np.where(moved, width - changed[:, ::-1].argmax(axis=1), 0)
        idle = terms * (np.arange(width) >= idle_from[:, None]) if moved.any() else terms
        self._lost = np.where(moved, 0, self._lost) + idle.sum(axis=1, dtype=np.float64)
        self._stalled_from = np.where(moved, self._columns + idle_from, self._stalled_from)
        self._columns += width

    def stall(self, first_row: int) -> Stall | None:
        """The rows whose sums stopped changing while their terms still mattered."""
        values = self._partial[:, -1]
        limit = thresholds.STALL_EPSILONS * self._fmt.epsilon * np.abs(values)
        rows = np.flatnonzero(np.isfinite(values) & (np.abs(self._lost) > limit))
        if not rows.size:
            return None
        row = int(rows[0])
        column = int(self._stalled_from[row])
        return Stall(rows.size, first_row + row, column, float(values[row]), float(self._lost[row]))


class _NarrowScan:
    """A running sum as PyTorch's CUDA kernel takes it, with every addition rounded to the format.

    Each block begins with the sum so far, and is scanned by Sklansky's tree: at each level, the
    upper half of a group adds the last sum of its lower half.
    """

    def __init__(self, fmt: Format, block: int) -> None:
        self._fmt, self._block = fmt, block
        self._partial: Array = np.zeros((1, 1), np.float32)

    def add(self, piece: Array, start: int) -> None:
        rows, length = piece.shape
        sums = np.pad(round_array(piece, self._fmt), ((0, 0), (0, -length % self._block)))
        so_far = self._partial[:, -1]
        for first in range(0, length, self._block):
            block = sums[:, first : first + self._block]
            block[:, 0] = round_array(block[:, 0] + so_far, self._fmt)
            for level in range(self._block.bit_length() - 1):
                halves = block.reshape(rows, -1, 2, 1 << level)
                halves[:, :, 1] = round_array(halves[:, :, 1] + halves[:, :, 0, -1:], self._fmt)
            so_far = block[:, -1]
        self._partial = sums[:, :length]

    def result(self) -> Array:
        """The partial sums of the last piece."""
        return self._partial


class Totals:
    """Gives the steps that need whole rows their values, on one block of rows."""

    def __init__(self, element_count: int) -> None:
        self.known: dict[Step, Array] = {}
        self._is_large = element_count > LOOP_LIMIT
        self._running: dict[Step, _Adder] = {}

    def _adder(self, step: Step, again: Callable[[], Iterator[Array]]) -> _Adder:
        assert step.total
        function, policy = step.total.function, step.total.policy
        if function == "amax":
            return _Pairwise(np.maximum)
        if policy.accumulator and policy.scan_block and function == "cumsum":
            return self._running.setdefault(
                step, _NarrowScan(policy.accumulator, policy.scan_block)
            )
        if policy.accumulator:
            stream = _STREAM + 2 * step.total.number
            narrow = _NarrowRunningSum(policy.accumulator, policy.rounding, stream, self._is_large)
            return self._running.setdefault(step, narrow)
        if function == "cumsum":
            return self._running.setdefault(step, _WideRunningSum())
        # The ends of an interval need no exact sum, since they are widened by f32's noise.
        is_reference = policy.compute is Compute.IDEAL and not policy.rounding_model
        return _ExactSum(again) if is_reference else _Pairwise(np.add)

    def of_rows(
        self, steps: Sequence[Step], pieces: Callable[[], Iterator[Piece]]
    ) -> dict[Step, Array]:
        """Several totals, in one pass over the pieces."""

        def terms_of(number: int) -> Iterator[Array]:
            return (terms[number] for terms, _ in pieces())

        adders = {step: self._adder(step, partial(terms_of, n)) for n, step in enumerate(steps)}
        for terms, start in pieces():
            for adder, piece in zip(adders.values(), terms, strict=True):
                adder.add(piece, start)
        return {s: a.result()[:, -1:] if s.per_row else a.result() for s, a in adders.items()}

    def of_piece(self, step: Step, terms: Array, start: int) -> Array:
        """For rows that are whole in one piece, and for a running sum."""
        return self.of_rows([step], lambda: iter([([terms], start)]))[step]

    def stalls(self, first_row: int) -> list[Stall]:
        narrow = (sum_ for sum_ in self._running.values() if isinstance(sum_, _NarrowRunningSum))
        return [stall for sum_ in narrow if (stall := sum_.stall(first_row))][:1]
