"""`check` of a matmul or an attention: the standard is the f64 result, with room for f32 sums."""

import math
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Generic

import numpy as np

from bf16cli.analysis.judging.standard import Excerpt, Grade, References, Standard
from bf16cli.engine.attention import Attention, Scene, cast_softmax, flash
from bf16cli.engine.contraction import Contraction, Piece, Reach, replayed
from bf16cli.engine.matmul import Matmul, Terms
from bf16cli.engine.problem import Method
from bf16cli.formats.arrays import Array, round_array, spacing
from bf16cli.formats.elements import F32, Format
from bf16cli.measures.deviation import DAMAGED
from bf16cli.ops import bounds
from bf16cli.tensors.order import Order
from bf16cli.tensors.tensor import Span, spans

# The size of the random sample that tells of the whole output, such as its effective bits.
DRAWN = 8192


class ContractionExcerpt(Excerpt, Generic[Piece]):
    def __init__(self, standard: "ContractionStandard", positions: Array, reach: Reach) -> None:
        self.standard, self.positions, self.reach = standard, positions, reach
        self.contraction: Contraction[Piece] = standard.contraction

    @property
    def exact(self) -> Array:
        return self.reach.exact

    @property
    def rows(self) -> Array:
        return self.positions // self.contraction.width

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

    def _stored(self, *ends: Array, room: Array | float = 0) -> Array:
        """The range of values that lie between the ends, or within `room` of them, once rounded."""
        reached = bounds.widened(bounds.spanning(ends), 0, room)
        return bounds.rounded(reached, self.standard.fmt, self.standard.rounding)

    def _habits(self, at: Array, got: Array) -> dict[Grade, Array]:
        """Which of the elements `at`, all beyond the room, some framework would give too."""
        # A sum with an infinite term may end as inf or as NaN, depending on a kernel's padding.
        return {Grade.CONVENTION: ~np.isfinite(got) & ~np.isfinite(self.reach.conventional[at])}

    def grades(self, got: Array) -> Array:
        is_noise = bounds.holds(self._stored(self.exact, room=self.reach.room), got)
        grades, at = np.full(got.size, Grade.NOISE), np.flatnonzero(~is_noise)
        if at.size:
            habits = self._habits(at, got[at])
            grades[at] = np.select(list(habits.values()), list(habits), Grade.OUTSIDE)
        return grades

    def error_units(self, fmt: Format) -> Array:
        return np.fmax(spacing(self.exact, fmt), self.reach.room)

    def bias_units(self, fmt: Format) -> Array:
        # The room is six standard deviations or more.
        return np.fmax(spacing(self.exact, fmt), self.reach.room / 6)


class MatmulExcerpt(ContractionExcerpt[Terms]):
    contraction: Matmul

    def sound_results(self) -> Iterator[Array]:
        if self.contraction.has_bias:
            bias = self.contraction.bias_at(self.positions)
            yield round_array(self.exact - bias, self.standard.fmt) + bias

    def _habits(self, at: Array, got: Array) -> dict[Grade, Array]:
        habits = super()._habits(at, got)
        if self.contraction.has_bias and self.standard.fmt is not F32:
            # Eager x @ w + b rounds the product, and then the sum.
            bias = self.contraction.bias_at(self.positions[at])
            product = self._stored(self.exact[at] - bias, room=self.reach.room[at])
            ends = [(product[end] + bias).astype(np.float32) for end in ("low", "high")]
            habits[Grade.ROUNDED_STEPS] = bounds.holds(self._stored(*ends), got)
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
        """For each of the elements `at`, whether its row of that operand meets the test."""
        rows, row_of = np.unique(self.positions[at] // self.contraction.width, return_inverse=True)
        return test(self.contraction.rows(name, rows))[row_of] if at.size else np.zeros(0, bool)

    def _habits(self, at: Array, got: Array) -> dict[Grade, Array]:
        habits, mean = super()._habits(at, got), self.reach.conventional[at]
        # A query that sees no key may give the mean of V, with the error of rounded weights.
        is_mean = np.abs(got - mean) <= 4 * self.standard.fmt.epsilon * np.abs(mean) + 2.0**-20
        habits[Grade.CONVENTION] |= is_mean & (self.exact[at] == 0) & (mean != 0)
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
    # A band's room is dropped when the next band begins, so no element can wait to be graded.
    grades_late = False

    def __init__(self, contraction: Contraction[Any], method: Method) -> None:
        self.contraction, self.fmt, self.rounding = contraction, method.fmt, method.rounding
        self.subject, self.order = contraction.subject(method), Order.plain(contraction.shape)
        self.tensors = list(contraction.operands.values())
        self._excerpt = MatmulExcerpt if isinstance(contraction, Matmul) else AttentionExcerpt
        # A tensor core's f32 sum truncates, so a room that is for such sums may all be a bias.
        if self.fmt is F32 or isinstance(contraction, Matmul):
            self.most_bias = math.inf
        if isinstance(contraction, Attention):
            # Many faults spare the first queries, which see a single block of keys.
            self.most_noise = DAMAGED
            narrow = contraction.weights_format(self.fmt)
            if narrow is not F32:
                self.noise_message = (
                    f"The errors are no larger than those of weights rounded to {narrow.name}, as"
                    " in flash attention. That is normal."
                )
        # By thread, the first position and the reach of the band that it is judging.
        self._bands: dict[int, tuple[int, Reach]] = {}
        # The last excerpt that was computed. Most later ones are parts of it.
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

    def exact_values(self, span: Span) -> Iterator[tuple[int, Array]]:
        contraction = self.contraction
        yield span[0] * contraction.width, contraction.exact(contraction.block_of(span)).ravel()

    def _covering(self, positions: Array) -> ContractionExcerpt[Any]:
        if not self._last or not np.isin(positions, self._last.positions).all():
            rising = np.unique(positions)
            parts = self.contraction.gathered(partial(self.contraction.reach, fmt=self.fmt), rising)
            self._last = self._excerpt(self, rising, Reach(*parts))
        return self._last

    def at(self, positions: Array) -> ContractionExcerpt[Any]:
        if band := self._bands.get(threading.get_ident()):
            first, known = band
            picks = positions - first
        else:
            covering = self._covering(positions)
            known, picks = covering.reach, covering.positions.searchsorted(positions)
        return self._excerpt(self, positions, Reach(*(part[picks] for part in known)))
