"""Ways to add up rows that arrive in pieces of shape (rows, columns)."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, starmap

import numpy as np

from bf16cli.formats.arrays import Array, draws, round_array
from bf16cli.formats.elements import Format
from bf16cli.formats.rounding import NEAREST, STEPS_AWAY, Rounding, overflows_outward
from bf16cli.ops.compiler import Step, Total
from bf16cli.ops.op import Compute

# Under this many elements a plain loop ends before ml_dtypes has loaded.
LOOP_LIMIT = 300_000
# From this many rows up, one array step for each column beats a loop over the elements.
_MANY_ROWS = 64
# An f64 sum that is this small beside its terms has lost digits that the reference needs.
_CANCELLED = 2.0**-30


# Far from the streams of draws that a formula's own steps take.
_STREAM = 1 << 20

# Terms of shape (rows, columns), and the position of the first.
Piece = tuple[Array, int]


def _exact_total(pieces: Callable[[], Iterator[Array]]) -> Array:
    """Row sums in f64, added again without error where they cancel."""
    sums = [(piece.sum(axis=1), np.abs(piece).sum(axis=1)) for piece in pieces()]
    total, mass = np.sum(sums, axis=0)
    cancelled = np.flatnonzero((np.abs(total) < mass * _CANCELLED) & (mass < np.inf))
    if len(sums) == 1 and cancelled.size:
        total[cancelled] = [math.fsum(row) for row in next(pieces())[cancelled].tolist()]
    elif cancelled.size:
        # Only a single row comes in several pieces.
        total[0] = math.fsum(chain.from_iterable(piece[0].tolist() for piece in pieces()))
    result: Array = total[:, None]
    return result


def _pairwise_total(pieces: Iterator[Array]) -> Array:
    """Row sums in the pieces' own type. Left to right, an f32 sum would stall at 2^24."""
    sums = np.stack([piece.sum(axis=1) for piece in pieces], axis=1)
    total: Array = sums.sum(axis=1, keepdims=True)
    return total


class _WideRunningSum:
    """Partial sums in the pieces' own type. The carry between pieces is added pairwise."""

    def __init__(self) -> None:
        self._sums: list[Array] = []

    def add(self, piece: Array, start: int) -> Array:
        partial: Array = np.cumsum(piece, axis=1)
        if self._sums:
            partial += np.concatenate(self._sums, axis=1).sum(axis=1, keepdims=True)
        self._sums.append(piece.sum(axis=1, keepdims=True))
        return partial


@dataclass(frozen=True)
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
        self.total: Array = np.zeros((1, 1), np.float32)
        self._stalled_from: Array = np.zeros(1, np.int64)
        self._lost: Array = np.zeros(1)

    def add(self, piece: Array, start: int) -> Array:
        """The partial sums of the next piece, whose first element is at position `start`."""
        terms = round_array(piece, self._fmt, self._rounding, start, self._stream)
        carry = np.broadcast_to(self.total, (len(terms), 1))
        has_dtype = bool(self._fmt.aliases)
        if (
            self._is_large
            and has_dtype
            and replace(self._rounding, seed=0, via_f32=False) == NEAREST
        ):
            partial = self._by_dtype(carry, terms)
        elif len(terms) >= _MANY_ROWS and not self._rounding.is_random:
            partial = self._by_column(carry, terms)
        else:
            partial = self._by_element(carry, terms, start)
        self._track_stall(carry, terms, partial)
        self.total = partial[:, -1:]
        return partial

    def _by_dtype(self, carry: Array, terms: Array) -> Array:
        import ml_dtypes

        name = self._fmt.aliases[0]
        dtype = getattr(ml_dtypes, name, name)
        narrow = np.concatenate([carry, terms], axis=1).astype(dtype)
        return np.add.accumulate(narrow, axis=1)[:, 1:].astype(np.float32)

    def _by_column(self, carry: Array, terms: Array) -> Array:
        partial = np.empty_like(terms)
        total = carry[:, 0]
        for column in range(terms.shape[1]):
            total = round_array(
                total.astype(np.float64) + terms[:, column], self._fmt, self._rounding
            )
            partial[:, column] = total
        return partial

    def _by_element(self, carry: Array, terms: Array, start: int) -> Array:
        fmt, mode = self._fmt, self._rounding.mode
        steps_away, smallest = STEPS_AWAY[mode], fmt.min_normal if self._rounding.ftz else 0.0
        drawn = draws(self._rounding, self._stream + 1, start, terms.shape)
        partial = []
        for total, row, row_draws in zip(
            carry[:, 0].tolist(), terms.tolist(), drawn.tolist(), strict=True
        ):
            for term, draw in zip(row, row_draws, strict=True):
                total += term
                if math.isfinite(total):
                    step = fmt.spacing(total)
                    kept, rest = divmod(abs(total) / step, 1)
                    size = (kept + steps_away(rest, kept % 2 == 1, total < 0, draw)) * step
                    if size > fmt.max_value:
                        is_outward = overflows_outward(self._rounding, total < 0)
                        size = fmt.overflow_value if is_outward else fmt.max_value
                    total = math.copysign(0.0 if size < smallest else size, total)
                partial.append(total)
        return np.array(partial, np.float32).reshape(terms.shape)

    def _track_stall(self, carry: Array, terms: Array, partial: Array) -> None:
        width = terms.shape[1]
        changed = partial != np.concatenate([carry, partial[:, :-1]], axis=1)
        moved = changed.any(axis=1)
        idle_from = np.where(moved, width - changed[:, ::-1].argmax(axis=1), 0)
        idle = terms * (np.arange(width) >= idle_from[:, None]) if moved.any() else terms
        self._lost = np.where(moved, 0, self._lost) + idle.sum(axis=1, dtype=np.float64)
        self._stalled_from = np.where(moved, self._columns + idle_from, self._stalled_from)
        self._columns += width

    def stall(self, first_row: int) -> Stall | None:
        """The rows that lost over two steps' worth after their last change."""
        values = self.total[:, 0]
        limit = 2 * self._fmt.epsilon * np.abs(values)
        rows = np.flatnonzero(np.isfinite(values) & (np.abs(self._lost) > limit))
        if not rows.size:
            return None
        row = int(rows[0])
        column = int(self._stalled_from[row])
        return Stall(rows.size, first_row + row, column, float(values[row]), float(self._lost[row]))


class Totals:
    """Gives the steps that need whole rows their values, on one block of rows."""

    def __init__(self, job_size: int) -> None:
        self.known: dict[Step, Array] = {}
        self._is_large = job_size > LOOP_LIMIT
        self._running: dict[Step, _NarrowRunningSum | _WideRunningSum] = {}

    def _running_sum(self, step: Step, total: Total) -> _NarrowRunningSum | _WideRunningSum:
        if step not in self._running:
            policy = total.policy
            fmt, stream = policy.accumulator, _STREAM + 2 * total.number
            self._running[step] = (
                _NarrowRunningSum(fmt, policy.rounding, stream, self._is_large)
                if fmt
                else _WideRunningSum()
            )
        return self._running[step]

    def of_row(self, step: Step, pieces: Callable[[], Iterator[Piece]]) -> Array:
        assert step.total
        function, policy = step.total.function, step.total.policy

        def terms() -> Iterator[Array]:
            return (piece for piece, _ in pieces())

        if function == "amax":
            peak: Array = np.max([part.max(axis=1, keepdims=True) for part in terms()], axis=0)
            return peak
        if function == "cumsum" or policy.accumulator:
            running = self._running_sum(step, step.total)
            partial: Array = deque(starmap(running.add, pieces()), maxlen=1)[0]
            return partial[:, -1:] if step.per_row else partial
        if policy.compute is Compute.IDEAL:
            return _exact_total(terms)
        return _pairwise_total(terms())

    def of_piece(self, step: Step, terms: Array, start: int) -> Array:
        """For rows that are whole in one piece, and for a running sum."""
        return self.of_row(step, lambda: iter([(terms, start)]))

    def stalls(self, first_row: int) -> list[Stall]:
        narrow = (sum_ for sum_ in self._running.values() if isinstance(sum_, _NarrowRunningSum))
        return [stall for sum_ in narrow if (stall := sum_.stall(first_row))][:1]
