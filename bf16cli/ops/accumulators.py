"""Ways to add up rows that arrive in pieces of shape (rows, columns)."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np

from bf16cli.formats.arrays import Array, draws, round_array
from bf16cli.formats.elements import BF16, F16, Format
from bf16cli.formats.rounding import STEPS_AWAY, Mode, Rounding, overflows_outward

# Under this many elements a plain loop ends before ml_dtypes has loaded.
LOOP_LIMIT = 300_000
# From this many rows up, one array step for each column beats a loop over the elements.
_MANY_ROWS = 64
# An f64 sum that is this small beside its terms has lost digits that the reference needs.
_CANCELLED = 2.0**-30


def exact_total(pieces: Callable[[], Iterator[Array]]) -> Array:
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


def pairwise_total(pieces: Iterator[Array]) -> Array:
    """Row sums in the pieces' own type. Left to right, an f32 sum would stall at 2^24."""
    sums = np.stack([piece.sum(axis=1) for piece in pieces], axis=1)
    total: Array = sums.sum(axis=1, keepdims=True)
    return total


class WideRunningSum:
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

    row: int
    column: int
    value: float
    lost: float


class NarrowRunningSum:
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
        if self._is_large and self._rounding.mode is Mode.NEAREST_EVEN and not self._rounding.ftz:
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

        names = {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2", BF16.name: "bfloat16"}
        dtype = np.float16 if self._fmt is F16 else getattr(ml_dtypes, names[self._fmt.name])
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
                        size = fmt.value(
                            fmt.max_bits + overflows_outward(self._rounding, total < 0)
                        )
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

    def stalls(self) -> tuple[int, Stall | None]:
        """How many rows lost over two steps' worth after their last change, and the first."""
        values = self.total[:, 0]
        limit = 2 * self._fmt.epsilon * np.abs(values)
        rows = np.flatnonzero(np.isfinite(values) & (np.abs(self._lost) > limit))
        if not rows.size:
            return 0, None
        row = int(rows[0])
        column = int(self._stalled_from[row])
        return rows.size, Stall(row, column, float(values[row]), float(self._lost[row]))
