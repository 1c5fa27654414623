"""`check` of a matmul or an attention: the standard is the f64 result, with room for f32 sums."""

import math
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Generic

import numpy as np

from bf16cli.formats.arrays import Array, round_array, spacing
from bf16cli.formats.elements import F32, Format
from bf16cli.ops import bounds
from bf16cli.reference.attention import Attention, QueryBlock, cast_softmax, flash
from bf16cli.reference.base import ErrorClass, Reference, ReferenceBatch, ReferenceSample
from bf16cli.reference.blocked import BoundedResult, Contraction, Piece, replayed
from bf16cli.reference.matmul import Matmul, Terms
from bf16cli.reference.method import Method
from bf16cli.stats import thresholds as stats_thresholds
from bf16cli.tensors.order import Order
from bf16cli.tensors.tensor import Span, spans

# The size of the random sample that tells of the whole output, such as its effective bits.
DRAWN = 8192


class ContractionSample(ReferenceSample, Generic[Piece]):
    def __init__(
        self, reference: "ContractionReference", positions: Array, bounded: BoundedResult
    ) -> None:
        self.reference, self.positions, self.bounded = reference, positions, bounded
        self.contraction: Contraction[Piece] = reference.contraction

    @property
    def exact(self) -> Array:
        return self.bounded.exact

    @property
    def rows(self) -> Array:
        return self.positions // self.contraction.width

    @property
    def noise(self) -> Array:
        noise: Array = 2 * self.error_units(self.reference.fmt)
        return noise

    def run(self, way: Callable[[Piece], Array]) -> Array:
        return replayed(way, self.contraction.pieces(self.positions), self.positions.size)

    @property
    def has_loose_bound(self) -> bool:
        """Whether a mistake that stays inside the room can be told from a sound kernel's noise."""
        return True

    def framework_values(self) -> Iterator[Array]:
        """What the frameworks' kernels hold before they round, where it is not the reference."""
        return iter(())

    def framework_results(self) -> Iterator[Array]:
        return (round_array(values, self.reference.fmt) for values in self.framework_values())

    def _stored(self, *ends: Array, error_bound: Array | float = 0) -> Array:
        """The range of values that lie between the ends, or within `room` of them, once rounded."""
        reached = bounds.widened(bounds.spanning(ends), 0, error_bound)
        return bounds.rounded(reached, self.reference.fmt, self.reference.rounding)

    def _habits(self, at: Array, got: Array) -> dict[ErrorClass, Array]:
        """Which of the elements `at`, all beyond the room, some framework would give too."""
        # A sum with an infinite term may end as inf or as NaN, depending on a kernel's padding.
        return {
            ErrorClass.CONVENTION: ~np.isfinite(got) & ~np.isfinite(self.bounded.conventional[at])
        }

    def error_classes(self, got: Array) -> Array:
        is_noise = bounds.holds(self._stored(self.exact, error_bound=self.bounded.error_bound), got)
        error_classes, at = np.full(got.size, ErrorClass.NOISE), np.flatnonzero(~is_noise)
        if at.size:
            habits = self._habits(at, got[at])
            error_classes[at] = np.select(list(habits.values()), list(habits), ErrorClass.OUTSIDE)
        return error_classes

    def error_units(self, fmt: Format) -> Array:
        return np.fmax(spacing(self.exact, fmt), self.bounded.error_bound)

    def bias_units(self, fmt: Format) -> Array:
        # The room is six standard deviations or more.
        return np.fmax(spacing(self.exact, fmt), self.bounded.error_bound / 6)


class MatmulSample(ContractionSample[Terms]):
    contraction: Matmul

    def framework_values(self) -> Iterator[Array]:
        if self.contraction.has_bias:
            bias = self.contraction.bias_at(self.positions)
            yield round_array(self.exact - bias, self.reference.fmt) + bias

    def _habits(self, at: Array, got: Array) -> dict[ErrorClass, Array]:
        habits = super()._habits(at, got)
        if self.contraction.has_bias and self.reference.fmt is not F32:
            # Eager x @ w + b rounds the product, and then the sum.
            bias = self.contraction.bias_at(self.positions[at])
            product = self._stored(self.exact[at] - bias, error_bound=self.bounded.error_bound[at])
            ends = [(product[end] + bias).astype(np.float32) for end in ("low", "high")]
            habits[ErrorClass.ROUNDED_STEPS] = bounds.holds(self._stored(*ends), got)
        return habits

    def usual_in(self, error_class: ErrorClass, got: Array) -> str | None:
        return "PyTorch and JAX" if error_class is ErrorClass.ROUNDED_STEPS else None


class AttentionSample(ContractionSample[QueryBlock]):
    contraction: Attention

    @property
    def has_loose_bound(self) -> bool:
        # Without rounded weights, the room is little more than the f32 noise of the scores.
        return self.contraction.weights_format(self.reference.fmt) is not F32

    def framework_values(self) -> Iterator[Array]:
        narrow = self.contraction.weights_format(self.reference.fmt)
        return (self.run(partial(way, narrow)) for way in (flash, cast_softmax))

    def _in_rows(self, name: str, test: Callable[[Array], Any], at: Array) -> Array:
        """For each of the elements `at`, whether its row of that operand meets the test."""
        rows, row_of = np.unique(self.positions[at] // self.contraction.width, return_inverse=True)
        return test(self.contraction.rows(name, rows))[row_of] if at.size else np.zeros(0, bool)

    def _habits(self, at: Array, got: Array) -> dict[ErrorClass, Array]:
        habits, mean = super()._habits(at, got), self.bounded.conventional[at]
        # A query that sees no key may give the mean of V, with the error of rounded weights.
        is_mean = np.abs(got - mean) <= 4 * self.reference.fmt.epsilon * np.abs(mean) + 2.0**-20
        habits[ErrorClass.CONVENTION] |= is_mean & (self.exact[at] == 0) & (mean != 0)
        # Over a few keys, PyTorch takes a query that holds a NaN for one that sees no key.
        is_zero = (got == 0) & np.isnan(self.exact[at])
        is_zero[is_zero] = self._in_rows("q", lambda q: np.isnan(q).any(axis=1), at[is_zero])
        habits[ErrorClass.CONVENTION] |= is_zero
        if "mask" in self.contraction.given and self.contraction.given["mask"].element.is_float:
            # JAX gives NaN for a row of -inf. No framework does so for a mask of booleans.
            is_nan = np.isnan(got) & (self.exact[at] == 0)
            is_nan[is_nan] = self._in_rows("mask", lambda m: np.isneginf(m).all(axis=1), at[is_nan])
            habits[ErrorClass.CONVENTION] |= is_nan
        return habits


class ContractionReference(Reference):
    holds_each_step = True
    # Each sampled result is replayed term by term, so the sample is small.
    run_length, most_sampled_runs = 16, 192
    # A band's room is dropped when the next band begins, so no element can wait to be graded.
    can_classify_later = False

    def __init__(self, contraction: Contraction[Any], method: Method) -> None:
        self.contraction, self.fmt, self.rounding = contraction, method.fmt, method.rounding
        self.subject, self.order = contraction.subject(method), Order.plain(contraction.shape)
        self.tensors = list(contraction.operands.values())
        self._sample_class = MatmulSample if isinstance(contraction, Matmul) else AttentionSample
        # A tensor core's f32 sum truncates, so a room that is for such sums may all be a bias.
        if self.fmt is F32 or isinstance(contraction, Matmul):
            self.most_bias = math.inf
        if isinstance(contraction, Attention):
            # Many faults spare the first queries, which see a single block of keys.
            self.most_noise = stats_thresholds.DAMAGED_ERROR
            narrow = contraction.weights_format(self.fmt)
            if narrow is not F32:
                self.noise_message = (
                    f"The errors are no larger than those of weights rounded to {narrow.name}, as"
                    " in flash attention. That is normal."
                )
        # By thread, the first position and the reach of the band that it is judging.
        self._bands: dict[int, tuple[int, BoundedResult]] = {}
        # The last excerpt that was computed. Most later ones are parts of it.
        self._last: ContractionSample[Any] | None = None
        self.drawn = self.at(contraction.drawn(DRAWN))

    def tasks(self) -> list[Span]:
        return self.contraction.bands()

    def batches(self, span: Span) -> Iterator[ReferenceBatch]:
        first, worker = span[0] * self.contraction.width, threading.get_ident()
        bounded = self.contraction.bounded(self.contraction.block_of(span), self.fmt)
        bounded = BoundedResult(*(part.ravel() for part in bounded))
        self._bands[worker] = first, bounded
        for start, stop in spans(0, bounded.exact.size):
            exact = bounded.exact[start:stop]
            expected = round_array(exact, self.fmt, self.rounding, first + start)
            reference = exact if self.fmt is F32 else exact.astype(np.float32)
            yield ReferenceBatch(first + start, reference, expected)
        del self._bands[worker]

    def exact_values(self, span: Span) -> Iterator[tuple[int, Array]]:
        contraction = self.contraction
        yield span[0] * contraction.width, contraction.exact(contraction.block_of(span)).ravel()

    def _covering(self, positions: Array) -> ContractionSample[Any]:
        if not self._last or not np.isin(positions, self._last.positions).all():
            rising = np.unique(positions)
            parts = self.contraction.gathered(
                partial(self.contraction.bounded, fmt=self.fmt), rising
            )
            self._last = self._sample_class(self, rising, BoundedResult(*parts))
        return self._last

    def at(self, positions: Array) -> ContractionSample[Any]:
        if band := self._bands.get(threading.get_ident()):
            first, known = band
            picks = positions - first
        else:
            covering = self._covering(positions)
            known, picks = covering.bounded, covering.positions.searchsorted(positions)
        return self._sample_class(self, positions, BoundedResult(*(part[picks] for part in known)))
