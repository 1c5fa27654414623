"""`check` of a matmul or an attention: the standard is the f64 result, with room for f32 sums."""

import threading
from collections.abc import Callable, Iterator
from functools import partial
from itertools import combinations
from typing import Any, Generic

import numpy as np

from bf16cli.analysis.judging.standard import Excerpt, Grade, References, Standard
from bf16cli.engine.attention import Attention, Scene, cast_softmax, flash
from bf16cli.engine.contraction import Contraction, Piece, Reach, replayed
from bf16cli.engine.matmul import Matmul, Terms
from bf16cli.engine.problem import Method
from bf16cli.formats.arrays import Array, round_array, spacing
from bf16cli.formats.elements import F32, Format
from bf16cli.formats.encoding import same_values
from bf16cli.ops import bounds
from bf16cli.tensors.order import Order
from bf16cli.tensors.tensor import Span, Tensor, spans

# So many results are drawn to learn something about them all.
DRAWN = 8192


def excess(got: Array, values: Array, fmt: Format) -> Array:
    """How far the values lie from those that round to the output."""
    gap = np.abs(got - values) - spacing(got, fmt) / 2
    is_same = same_values(round_array(values, fmt), got)
    return np.where(is_same, 0, np.nan_to_num(gap.clip(0), nan=np.inf, posinf=np.inf))


class ContractionExcerpt(Excerpt, Generic[Piece]):
    def __init__(self, standard: "ContractionStandard", positions: Array, reach: Reach) -> None:
        self.standard, self.positions, self.reach = standard, positions, reach
        self.contraction: Contraction[Piece] = standard.contraction
        # The few elements on which suspects are tried first, by which of them are blamed.
        self.trials: dict[bytes, tuple[Array, list[tuple[Array, Piece, Array]]]] = {}
        self.is_explained = False

    @property
    def exact(self) -> Array:
        return self.reach.exact

    @property
    def noise(self) -> Array:
        noise: Array = 2 * self.error_units(self.standard.fmt)
        return noise

    def run(self, way: Callable[[Piece], Array]) -> Array:
        return replayed(way, self.contraction.pieces(self.positions), self.positions.size)

    @property
    def has_spare_room(self) -> bool:
        """Whether a mistake that stays inside the room can be told from a sound kernel's noise."""
        return True

    def sound_results(self) -> Iterator[Array]:
        """What the frameworks' kernels hold before they round, where it is not the reference."""
        return iter(())

    def as_the_frameworks(self) -> Iterator[Array]:
        return (round_array(values, self.standard.fmt) for values in self.sound_results())

    def _stored(self, reached: Array) -> Array:
        return bounds.rounded(reached, self.standard.fmt, self.standard.rounding)

    def _around(self, values: Array, room: Array) -> Array:
        return bounds.widened(bounds.spanning([values]), 0, room)

    def _habits(self, at: Array, got: Array) -> dict[Grade, Array]:
        # Which of NaN and inf a sum with an infinite term ends as depends on a kernel's padding.
        return {Grade.CONVENTION: ~np.isfinite(got) & ~np.isfinite(self.reach.other[at])}

    def grades(self, got: Array) -> Array:
        is_noise = bounds.holds(self._stored(self._around(self.exact, self.reach.room)), got)
        grades, at = np.full(got.size, Grade.NOISE), np.flatnonzero(~is_noise)
        if at.size:
            habits = self._habits(at, got[at])
            grades[at] = np.select(list(habits.values()), list(habits), Grade.OUTSIDE)
        return grades

    def error_units(self, fmt: Format) -> Array:
        return np.fmax(spacing(self.exact, fmt), self.reach.room)


class MatmulExcerpt(ContractionExcerpt[Terms]):
    contraction: Matmul

    def sound_results(self) -> Iterator[Array]:
        if "bias" in self.contraction.operands:
            bias = self.contraction.bias_at(self.positions)
            yield round_array(self.exact - bias, self.standard.fmt) + bias

    def _habits(self, at: Array, got: Array) -> dict[Grade, Array]:
        habits = super()._habits(at, got)
        if "bias" in self.contraction.operands and self.standard.fmt is not F32:
            # Eager x @ w + b rounds the product, and then the sum.
            bias = self.contraction.bias_at(self.positions[at])
            product = self._stored(self._around(self.exact[at] - bias, self.reach.room[at]))
            ends = [(product[end] + bias).astype(np.float32) for end in ("low", "high")]
            habits[Grade.ROUNDED_STEPS] = bounds.holds(self._stored(bounds.spanning(ends)), got)
        return habits

    def usual_in(self, grade: Grade, got: Array) -> str | None:
        return "PyTorch and JAX" if grade is Grade.ROUNDED_STEPS else None


class AttentionExcerpt(ContractionExcerpt[Scene]):
    contraction: Attention

    @property
    def has_spare_room(self) -> bool:
        # Without rounded weights, the room is little more than the f32 noise of the scores.
        return self.contraction.weights_format(self.standard.fmt) is not F32

    def sound_results(self) -> Iterator[Array]:
        narrow = self.contraction.weights_format(self.standard.fmt)
        return (self.run(partial(way, narrow)) for way in (flash, cast_softmax))

    def _in_rows(self, name: str, test: Callable[[Array], Any], at: Array) -> Array:
        """The test of an operand's row, for each of those elements."""
        rows, row_of = np.unique(self.positions[at] // self.contraction.width, return_inverse=True)
        return test(self.contraction.rows(name, rows))[row_of] if at.size else np.zeros(0, bool)

    def _habits(self, at: Array, got: Array) -> dict[Grade, Array]:
        habits, other = super()._habits(at, got), self.reach.other[at]
        # The mean of the values, in a row that sees no key, from rounded weights.
        is_mean = np.abs(got - other) <= 4 * self.standard.fmt.epsilon * np.abs(other) + 2.0**-20
        habits[Grade.CONVENTION] |= is_mean & (self.exact[at] == 0) & (other != 0)
        # Over a few keys, PyTorch takes a query that holds a NaN for one that sees no key.
        is_zero = (got == 0) & np.isnan(self.exact[at])
        is_zero[is_zero] = self._in_rows("q", lambda q: np.isnan(q).any(axis=1), at[is_zero])
        habits[Grade.CONVENTION] |= is_zero
        if "mask" in self.contraction.given and self.contraction.given["mask"].element.is_float:
            # JAX gives NaN for a row of -inf. No framework does so for a mask of booleans.
            is_nan = np.isnan(got) & (self.exact[at] == 0)
            is_nan[is_nan] = self._in_rows("mask", lambda m: np.isneginf(m).all(axis=1), at[is_nan])
            habits[Grade.CONVENTION] |= is_nan
        return habits


class ContractionStandard(Standard):
    holds_each_step = True
    # Each sampled result is replayed term by term, so the sample is small.
    stretch, affordable_stretches = 16, 192
    # A band is gone once its last references are taken, so no element can wait to be graded.
    grades_late = False

    def __init__(self, contraction: Contraction[Any], method: Method) -> None:
        self.contraction, self.fmt, self.rounding = contraction, method.fmt, method.rounding
        self.subject, self.order = contraction.subject(method), Order.plain(contraction.shape)
        self.tensors = list(contraction.operands.values())
        self._excerpt = MatmulExcerpt if isinstance(contraction, Matmul) else AttentionExcerpt
        if isinstance(contraction, Attention):
            narrow = contraction.weights_format(self.fmt)
            if narrow is not F32:
                self.noise_message = (
                    f"The errors are no larger than those of weights rounded to {narrow.name}, as"
                    " in flash attention. That is normal."
                )
        # The band that each worker is judging, and the last excerpt that had to be computed.
        self._bands: dict[int, tuple[int, Reach]] = {}
        self._last: ContractionExcerpt[Any] | None = None
        self.drawn = self.at(contraction.drawn(DRAWN))

    def tasks(self) -> list[Span]:
        return self.contraction.bands()

    def references(self, span: Span) -> Iterator[References]:
        first, worker = span[0] * self.contraction.width, threading.get_ident()
        reach = self.contraction.reach(self.contraction.block_of(span), self.fmt)
        reach = Reach(*(part.ravel() for part in reach))
        self._bands[worker] = first, reach
        for start, stop in spans(0, reach.exact.size):
            exact = reach.exact[start:stop]
            expected = round_array(exact, self.fmt, self.rounding, first + start)
            reference = exact if self.fmt is F32 else exact.astype(np.float32)
            yield References(first + start, reference, expected)
        del self._bands[worker]

    def at(self, positions: Array) -> ContractionExcerpt[Any]:
        if band := self._bands.get(threading.get_ident()):
            known, picks = band[1], positions - band[0]
        else:
            if not self._last or not np.isin(positions, self._last.positions).all():
                rising, compute = (
                    np.unique(positions),
                    partial(self.contraction.reach, fmt=self.fmt),
                )
                reach = Reach(*self.contraction.gathered(compute, rising))
                self._last = self._excerpt(self, rising, reach)
            known, picks = self._last.reach, self._last.positions.searchsorted(positions)
        return self._excerpt(self, positions, Reach(*(part[picks] for part in known)))


def as_the_kernel_casts(
    contraction: Contraction[Any], got: Tensor, fmt: Format
) -> Contraction[Any]:
    """A kernel may cast any of its wide inputs to the output's format, or not. The output tells."""
    wide = contraction.changed_by(fmt)
    if not wide or fmt is F32:
        return contraction.casting(wide, fmt)
    positions = contraction.drawn(DRAWN)
    values = got.take(positions).astype(np.float32)

    def misfit(candidate: Contraction[Any]) -> float:
        (exact,) = candidate.gathered(lambda block: [candidate.exact(block)], positions)
        steps = excess(values, exact, fmt) / spacing(values, fmt)
        return float(np.log1p(np.fmin(steps, 2.0**30)).sum())

    subsets = (names for count in range(len(wide) + 1) for names in combinations(wide, count))
    return min((contraction.casting(names, fmt) for names in subsets), key=misfit)
