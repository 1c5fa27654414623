"""The reference of a matmul or an attention: the f64 result, with an error bound for f32 sums.

For "band", "block" and "piece", see blocked.py. A "known kernel" is one that gives up precision in
a known way: see known_kernels.py.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Generic, NamedTuple

import numpy as np

from bf16cli.formats.arrays import Array, round_array, spacing
from bf16cli.formats.elements import F32, Format
from bf16cli.ops import bounds
from bf16cli.reference import thresholds
from bf16cli.reference.attention import Attention, QueryBlock, cast_softmax, flash
from bf16cli.reference.base import (
    BoundTraits,
    ErrorClass,
    Reference,
    ReferenceBatch,
    ReferenceSample,
    Sampling,
)
from bf16cli.reference.blocked import BoundedResult, Contraction, KnownKernel, Piece, replayed
from bf16cli.reference.matmul import Matmul, Terms
from bf16cli.reference.method import Method, Replay
from bf16cli.stats import thresholds as stats_thresholds
from bf16cli.tensors.order import Order
from bf16cli.tensors.tensor import CHUNK, Span, spans

# The size of the random sample that stands for the whole output, as in its effective bits.
RANDOM_SAMPLE_SIZE = 8192
# How many results are replayed to measure a known kernel's errors, and to probe a band's failures.
_MEASURED_RESULTS, _FIRST_REPLAYED = 2048, 64


class ContractionSample(ReferenceSample, Generic[Piece]):
    def __init__(
        self, reference: "ContractionReference", positions: Array, bounded: BoundedResult
    ) -> None:
        self.reference, self.positions, self.bounded = reference, positions, bounded
        self.contraction: Contraction[Piece] = reference.contraction
        # How far a behaviour that the kernel is known to have has moved each reference.
        self.offsets = np.zeros(positions.size)

    @property
    def exact(self) -> Array:
        return self.bounded.exact

    @property
    def rows(self) -> Array:
        return self.positions // self.contraction.width

    @property
    def replay_noise(self) -> Array:
        noise: Array = thresholds.REPLAY_NOISE * self.error_units(self.reference.fmt)
        return noise

    def run(self, way: Callable[[Piece], Array]) -> Array:
        """The sampled results, as another way to compute them gives them."""
        results = replayed(way, self.contraction.pieces(self.positions), self.positions.size)
        return np.where(self.offsets, results + self.offsets, results)

    @property
    def has_loose_bound(self) -> bool:
        """Whether the bound is so far above a correct kernel's noise that it can hide a fault."""
        return True

    def framework_values(self) -> Iterator[Array]:
        """What the frameworks' kernels hold before they round, where it is not the reference."""
        return iter(())

    def framework_results(self) -> Iterator[Array]:
        return (round_array(values, self.reference.fmt) for values in self.framework_values())

    def error_classes(self, got: Array) -> Array:
        within_bound = self._stored_range(self.exact, error_bound=self.bounded.error_bound)
        error_classes = np.full(got.size, ErrorClass.NOISE)
        if (at := np.flatnonzero(~bounds.holds(within_bound, got))).size:
            masks = self._framework_behaviours(at, got[at])
            error_classes[at] = np.select(list(masks.values()), list(masks), ErrorClass.OUTSIDE)
        return error_classes

    def _framework_behaviours(self, at: Array, got: Array) -> dict[ErrorClass, Array]:
        """For each behaviour of a framework, a mask of the values `got` that it can give.

        They are those of the sampled elements `at`, which all lie outside the error bound.
        """
        # A sum with an infinite term may end as inf or as NaN, depending on a kernel's padding.
        is_not_finite = ~np.isfinite(got) & ~np.isfinite(self.bounded.conventional[at])
        return {ErrorClass.CONVENTION: is_not_finite}

    def _stored_range(self, *ends: Array, error_bound: Array | float = 0) -> bounds.Bounds:
        """What the output can hold for a value between the ends, or within the bound of them."""
        interval = bounds.widened(bounds.spanning(ends), error_bound)
        return bounds.rounded(interval, self.reference.fmt, self.reference.rounding)

    def error_units(self, fmt: Format) -> Array:
        return np.fmax(spacing(self.exact, fmt), self.bounded.error_bound)

    def bias_units(self, fmt: Format) -> Array:
        deviations = self.bounded.error_bound / thresholds.SIGMAS_IN_BOUND
        return np.fmax(spacing(self.exact, fmt), deviations)


class MatmulSample(ContractionSample[Terms]):
    contraction: Matmul

    def framework_values(self) -> Iterator[Array]:
        if self.contraction.has_bias:
            bias = self.contraction.bias_at(self.positions)
            yield round_array(self.exact - bias, self.reference.fmt) + bias

    def _framework_behaviours(self, at: Array, got: Array) -> dict[ErrorClass, Array]:
        masks = super()._framework_behaviours(at, got)
        if self.contraction.has_bias and self.reference.fmt is not F32:
            # Eager x @ w + b rounds the product, and then the sum.
            bias = self.contraction.bias_at(self.positions[at])
            error_bound = self.bounded.error_bound[at]
            product = self._stored_range(self.exact[at] - bias, error_bound=error_bound)
            ends = [(end + bias).astype(np.float32) for end in product.ends]
            masks[ErrorClass.ROUNDED_STEPS] = bounds.holds(self._stored_range(*ends), got)
        return masks

    def usual_in(self, error_class: ErrorClass, got: Array) -> str | None:
        return "PyTorch and JAX" if error_class is ErrorClass.ROUNDED_STEPS else None


class AttentionSample(ContractionSample[QueryBlock]):
    contraction: Attention

    @property
    def has_loose_bound(self) -> bool:
        # Without rounded weights, the bound is little more than the f32 noise of the scores.
        return self.contraction.weights_format(self.reference.fmt) is not F32

    def framework_values(self) -> Iterator[Array]:
        narrow = self.contraction.weights_format(self.reference.fmt)
        return (self.run(partial(way, narrow)) for way in (flash, cast_softmax))

    def _framework_behaviours(self, at: Array, got: Array) -> dict[ErrorClass, Array]:
        masks, exact = super()._framework_behaviours(at, got), self.exact[at]
        # A query that sees no key may give the mean of V, with the error of rounded weights.
        mean = self.bounded.conventional[at]
        share = thresholds.MEAN_OF_V_EPSILONS * self.reference.fmt.epsilon
        is_mean = np.abs(got - mean) <= share * np.abs(mean) + thresholds.MEAN_OF_V_NOISE
        masks[ErrorClass.CONVENTION] |= is_mean & (exact == 0) & (mean != 0)
        # With only a few keys, PyTorch treats a query that holds a NaN as one that sees no key.
        is_zero = (got == 0) & np.isnan(exact)
        is_zero[is_zero] = self._row_has("q", np.isnan, at[is_zero])
        masks[ErrorClass.CONVENTION] |= is_zero
        if "mask" in self.contraction.given and self.contraction.given["mask"].element.is_float:
            # JAX gives NaN for a row of -inf. No framework does so for a mask of booleans.
            is_nan = np.isnan(got) & (exact == 0)
            is_nan[is_nan] = ~self._row_has("mask", lambda mask: mask != -np.inf, at[is_nan])
            masks[ErrorClass.CONVENTION] |= is_nan
        return masks

    def _row_has(self, name: str, test: Callable[[Array], Array], at: Array) -> Array:
        """For each sampled element `at`, whether its row of that operand has such a value."""
        if not at.size:
            return np.zeros(0, bool)
        rows, row_of = np.unique(self.rows[at], return_inverse=True)
        return np.asarray(test(self.contraction.rows(name, rows)).any(axis=1))[row_of]


class _KernelErrors(NamedTuple):
    """What a known kernel errs, as measured by a replay of some results."""

    # The share by which it makes each result larger. It is negative for a sum that truncates.
    growth: float
    # How many times the usual error bound holds the rest of its error.
    widening: float


class _BandSample(ReferenceSample):
    """Classifies the elements of a band for a known kernel, of which a replay is slow.

    So it takes the errors that the kernel usually has, and replays only the elements beyond those.
    """

    def __init__(
        self, reference: "ContractionReference", positions: Array, bounded: BoundedResult
    ) -> None:
        self._reference, self.positions, self._bounded = reference, positions, bounded

    @property
    def exact(self) -> Array:
        return self._bounded.exact

    def error_classes(self, got: Array) -> Array:
        reference = self._reference
        error_classes = reference.with_typical_errors(self.positions, self._bounded).error_classes(
            got
        )
        outside = np.flatnonzero(error_classes == ErrorClass.OUTSIDE)
        # A fault may put millions outside, so a few are tried first.
        for at in (
            (outside[:: 1 + outside.size // _FIRST_REPLAYED], outside) if outside.size else ()
        ):
            replay = reference.replayed(self.positions[at], _picked(self._bounded, at))
            error_classes[at] = replay.error_classes(got[at])
            if at.size == outside.size or error_classes[at].min() == ErrorClass.OUTSIDE:
                break
        return error_classes


class ContractionReference(Reference):
    """The reference of a matmul or an attention.

    With a known `kernel`, an output is held to that kernel's results and not to the exact ones.
    The batches still have the exact results, so that a report gives the true error.
    """

    # A fault model replays each sampled result term by term, so the sample is small.
    sampling = Sampling(run_length=16, max_runs=192, is_cheap_to_repeat=False)

    def __init__(
        self, contraction: Contraction[Any], method: Method, kernel: KnownKernel | None = None
    ) -> None:
        self.contraction, self.fmt, self.rounding = contraction, method.fmt, method.rounding
        self.subject, self.order = contraction.subject(method), Order.plain(contraction.shape)
        self.tensors, self._kernel = list(contraction.operands.values()), kernel
        self.bound = self._bound_traits()
        # The last results that had to be computed. Most later samples are parts of them.
        self._computed: ContractionSample[Any] | None = None
        # The bands of a small output, which are kept so that no sample computes them again.
        self._bands: dict[Span, BoundedResult] = {}
        if kernel:
            self._kernel_errors = self._measured_errors(kernel)
            if kernel.replay is Replay.NONE:
                # Such a kernel rounds to nearest, and only this test finds a small factor in it.
                self.bound = replace(self.bound, max_bias=thresholds.MAX_BIAS)

    @abstractmethod
    def _bound_traits(self) -> BoundTraits: ...

    @abstractmethod
    def _sample(self, positions: Array, bounded: BoundedResult) -> ContractionSample[Any]: ...

    @cached_property
    def random_sample(self) -> ContractionSample[Any]:
        return self.at(self.contraction.drawn(RANDOM_SAMPLE_SIZE))

    def tasks(self) -> list[Span]:
        return self.contraction.bands()

    def batches(self, span: Span) -> Iterator[ReferenceBatch]:
        first = span[0] * self.contraction.width
        of_block = self.contraction.bounded(self.contraction.block_of(span), self.fmt)
        band = BoundedResult(*(part.ravel() for part in of_block))
        if self.order.count <= CHUNK:
            self._bands[span] = band

        def sample_at(positions: Array) -> ReferenceSample:
            bounded = _picked(band, positions - first)
            if self._kernel:
                return _BandSample(self, positions, bounded)
            return self._sample(positions, bounded)

        for start, stop in spans(0, band.exact.size):
            exact = band.exact[start:stop]
            expected = round_array(exact, self.fmt, self.rounding, first + start)
            reference = exact if self.fmt is F32 else exact.astype(np.float32)
            yield ReferenceBatch(first + start, reference, expected, sample_at=sample_at)

    def exact_values(self, span: Span) -> Iterator[tuple[int, Array]]:
        contraction = self.contraction
        yield span[0] * contraction.width, contraction.exact(contraction.block_of(span)).ravel()

    def at(self, positions: Array) -> ContractionSample[Any]:
        known = self._computed
        if not known or not np.isin(positions, known.positions).all():
            rising = np.unique(positions)
            known = self._computed = self.replayed(rising, self._bounded_at(rising))
        picks = known.positions.searchsorted(positions)
        sample = self._sample(positions, _picked(known.bounded, picks))
        sample.offsets = known.offsets[picks]
        return sample

    def _bounded_at(self, positions: Array) -> BoundedResult:
        if self._bands and len(self._bands) == len(self.tasks()):
            parts = zip(*(self._bands[span] for span in self.tasks()), strict=True)
            return _picked(BoundedResult(*map(np.concatenate, parts)), positions)
        bounded = partial(self.contraction.bounded, fmt=self.fmt)
        return BoundedResult(*self.contraction.gathered(bounded, positions))

    def _measured_errors(self, kernel: KnownKernel) -> _KernelErrors:
        positions = self.contraction.drawn(_MEASURED_RESULTS)
        sample = self._sample(positions, self._bounded_at(positions))
        exact, errors = (
            values / sample.bounded.error_bound
            for values in (sample.exact, sample.run(kernel.run) - sample.exact)
        )
        exact, errors = (values[np.isfinite(exact + errors)] for values in (exact, errors))
        growth = 0.0
        if kernel.replay is not Replay.NONE:
            growth = float(errors @ exact / (exact @ exact or 1))
        largest = float(np.abs(errors - growth * exact).max(initial=0))
        return _KernelErrors(growth, 1 + thresholds.TIMES_THE_REPLAY * largest)

    def with_typical_errors(
        self, positions: Array, bounded: BoundedResult
    ) -> ContractionSample[Any]:
        """A sample whose error bound holds what the known kernel usually gives."""
        (growth, widening), (exact, error_bound, conventional) = self._kernel_errors, bounded
        return self._sample(
            positions, BoundedResult((1 + growth) * exact, widening * error_bound, conventional)
        )

    def replayed(self, positions: Array, bounded: BoundedResult) -> ContractionSample[Any]:
        """A sample whose references are the known kernel's own results, as far as they repeat."""
        if not self._kernel:
            return self._sample(positions, bounded)
        sample = self.with_typical_errors(positions, bounded)
        if self._kernel.replay is not Replay.NONE:
            results = sample.run(self._kernel.run)
            # The bound stays wide if f32 noise may tip one of the kernel's roundings.
            around = bounded if self._kernel.replay is Replay.EXACT else sample.bounded
            sample.bounded = around._replace(exact=results)
            sample.offsets = np.nan_to_num(results - bounded.exact, posinf=0, neginf=0)
        return sample


def _picked(bounded: BoundedResult, picks: Array) -> BoundedResult:
    return BoundedResult(*(part[picks] for part in bounded))


class MatmulReference(ContractionReference):
    contraction: Matmul

    def _bound_traits(self) -> BoundTraits:
        # A tensor core's f32 sum truncates, so the bound for such sums may be all bias.
        return BoundTraits(is_certain=True, max_bias=math.inf)

    def _sample(self, positions: Array, bounded: BoundedResult) -> MatmulSample:
        return MatmulSample(self, positions, bounded)


class AttentionReference(ContractionReference):
    contraction: Attention

    def _bound_traits(self) -> BoundTraits:
        narrow = self.contraction.weights_format(self.fmt)
        message = (
            f"The errors are no larger than those of weights rounded to {narrow.name}, as in flash"
            " attention. That is normal."
        )
        return BoundTraits(
            is_certain=True,
            # In f32 the truncating sums of tensor cores show, as they do in a matmul.
            max_bias=math.inf if self.fmt is F32 else thresholds.MAX_BIAS,
            # Many faults spare the first queries, which see a single block of keys.
            min_region_error=stats_thresholds.DAMAGED_ERROR,
            noise_message="" if narrow is F32 else message,
        )

    def _sample(self, positions: Array, bounded: BoundedResult) -> AttentionSample:
        return AttentionSample(self, positions, bounded)
