"""The reference of `compare`: a given tensor, whose error bound is the noise that the output shows.

A sum that cancels errs as much as its neighbours that do not. So errors are measured against an
element's size: its reference, or the typical magnitude in its row if that is larger.
"""

import copy
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from bf16cli.formats.arrays import Array, round_array, spacing
from bf16cli.formats.elements import F32, Format
from bf16cli.formats.encoding import is_far
from bf16cli.formats.rounding import Rounding
from bf16cli.ops import bounds
from bf16cli.ops.op import Compute
from bf16cli.reference import thresholds
from bf16cli.reference.base import (
    BoundTraits,
    ErrorClass,
    Reference,
    ReferenceBatch,
    ReferenceSample,
    Sampling,
)
from bf16cli.reference.noise import ShownNoise, shown_noise
from bf16cli.report.ids import Id
from bf16cli.report.records import Baseline, Finding, Subject
from bf16cli.stats.positions import distinct, drawn
from bf16cli.stats.typical_size import column_factors, neighbourhoods, row_length, typical_sizes
from bf16cli.stats.workers import tasks_of
from bf16cli.tensors.order import Order
from bf16cli.tensors.tensor import CHUNK, LONG_CHUNK, Span, Tensor, spans

# The noise is measured in so many runs of neighbours. An element's size comes from its row, so
# scattered elements would each need a read of their own.
_NOISE_RUNS = 256
# How many rows are read to find the `Scales`.
_SCALE_ROWS = 32


class Scales(NamedTuple):
    # The typical magnitude in one of the tensor's larger rows. It is 0 if there are too few rows.
    large_row: float
    # How many times larger each column is than the rest of its row, and at least 1.
    column_factors: Array


class TensorSample(ReferenceSample):
    def __init__(self, reference: "TensorReference", positions: Array) -> None:
        self.tensor, self.positions, self._reference = reference.tensor, positions, reference

    @cached_property
    def exact(self) -> Array:
        return self.tensor.take(self.positions).astype(np.float64)

    @cached_property
    def sizes(self) -> Array:
        neighbours, row_of = neighbourhoods(self.positions, self.tensor.shape)
        typical = typical_sizes(self.tensor.take(neighbours.ravel()).reshape(neighbours.shape))
        large_row, factors = self._reference.scales
        # A whole row may cancel, as the first query's gradient does in causal attention.
        typical[typical <= thresholds.F64_NOISE * large_row] = large_row
        of_row = typical[row_of] * factors[self.positions % factors.size]
        sizes: Array = np.maximum(np.abs(self.exact), of_row)
        return sizes

    @property
    def rows(self) -> Array:
        return self.positions // row_length(self.tensor.shape)

    def error_classes(self, got: Array) -> Array:
        is_near = ~is_far(got, self.expected(self._reference), self._reference.fmt)
        is_noise = self._is_f32_noise(got, is_near)
        return np.where(is_noise, ErrorClass.NOISE, self._beyond_noise(got, is_near | is_noise))

    def _is_f32_noise(self, got: Array, is_near: Array) -> Array:
        """`is_near` masks the values that are at most one ULP from the expected one."""
        reference, exact = self._reference, self.exact

        def is_within(error_bound: Array) -> Array:
            return bounds.rounds_to(got, exact, error_bound, reference.fmt, reference.rounding)

        # Which way an exact tie goes depends on the kernel's cast, and is not noise.
        is_tie = np.abs(exact - self.expected(reference)) == spacing(exact, reference.fmt) / 2
        may_be_noise = is_within(thresholds.F32_NOISE * self.sizes * ~(is_tie & is_near))
        # A larger error of that kind counts only if the rest of the output shows it too.
        is_credible = is_near | is_within(thresholds.UNSHOWN_F32_NOISE * self.sizes)
        if (may_be_noise & ~is_credible).any():
            is_credible |= is_within(self._shown_noise())
        return may_be_noise & is_credible

    def _beyond_noise(self, got: Array, is_near: Array) -> Array:
        """The error classes of the values that f32 arithmetic does not account for."""
        if is_near.all():
            return np.full(got.size, ErrorClass.ONE_ULP_OUTSIDE)
        share = self._reference.max_rounding
        in_small_row = np.minimum(
            share * self._reference.scales.large_row, thresholds.MAX_SMALL_ROW_ERROR * self.sizes
        )
        allowed = np.maximum(
            np.minimum(self._shown_noise(), share * self.sizes),
            np.minimum(self._noise_of_large_rows(), in_small_row),
        )
        is_finite = np.isfinite(got) & np.isfinite(self.expected(self._reference))
        is_rounding = is_finite & (np.abs(got - self.exact) <= allowed)
        return np.select(
            [is_near, is_rounding],
            [ErrorClass.ONE_ULP_OUTSIDE, ErrorClass.ROUNDED_STEPS],
            ErrorClass.OUTSIDE,
        )

    def _shown_noise(self) -> Array:
        """The largest errors that the noise in the rest of the output accounts for."""
        return self._reference.noise.allowed(self.exact, self.sizes)

    def _noise_of_large_rows(self) -> Array:
        """The same, on the assumption that a small row is small only because it cancels."""
        sizes = np.maximum(self._reference.scales.large_row, self.sizes)
        return self._reference.noise.allowed(self.exact, sizes)

    def error_units(self, fmt: Format) -> Array:
        return spacing(self.sizes, fmt)

    def bias_units(self, fmt: Format) -> Array:
        # A row that is small because it cancels has the errors of the large rows.
        least = thresholds.SMALL_ROW_SHARE * self._reference.scales.large_row
        return spacing(np.maximum(self.sizes, least), fmt)


class TensorReference(Reference):
    sampling = Sampling()
    advice_on_wrong_format = ", or swap the operands: the output under test comes first"

    def __init__(self, got: Tensor, reference: Tensor, fmt: Format, rounding: Rounding) -> None:
        shape = got.shape if got.has_shape or not reference.has_shape else reference.shape
        self.tensor, self.fmt, self.rounding = replace(reference, shape=shape), fmt, rounding
        self.order, self.tensors = Order.plain(shape), [reference]
        self.output = got
        # The largest share of an element's size that rounded intermediate results explain.
        self.max_rounding = max(
            thresholds.MAX_ROUNDING_EPSILONS * fmt.epsilon, thresholds.MAX_F32_ROUNDING
        )
        self.bound = BoundTraits(
            min_region_error=thresholds.MIN_REGION_ERROR,
            # The bound is already made from the noise that shows.
            needs_visible_rounding=False,
            excuses_one_sided_errors=False,
            is_guessed=True,
        )
        self.subject = Subject(
            op="compare",
            dtype=fmt.name,
            compute=Compute.IDEAL.value,
            rounding=rounding.mode.value,
            ftz=rounding.ftz,
            count=got.count,
            shape=shape,
            result_shape=shape,
        )

    @cached_property
    def scales(self) -> Scales:
        length = row_length(self.tensor.shape)
        row_count = self.tensor.count // length
        if row_count < thresholds.MIN_ROWS or length > CHUNK:
            return Scales(0.0, np.ones(1))
        chosen = drawn(_SCALE_ROWS, row_count).tolist()
        rows = np.stack([self.tensor.values(row * length, (row + 1) * length) for row in chosen])
        large_row = float(np.quantile(typical_sizes(rows), thresholds.LARGE_ROW_QUANTILE))
        return Scales(large_row, column_factors(rows))

    @cached_property
    def random_sample(self) -> TensorSample:
        """Runs that are drawn at random, or the whole tensor if it is small."""
        count, length = self.order.count, self.sampling.run_length
        starts = drawn(_NOISE_RUNS, -(-count // length)) * length
        return self.at(distinct((starts[:, None] + np.arange(length)).clip(max=count - 1)))

    def noise_of(self, result: Tensor) -> ShownNoise:
        sample = self.random_sample
        values = result.take(sample.positions).astype(np.float64)
        return shown_noise(values, sample.exact, sample.sizes, self.fmt, self.max_rounding)

    @cached_property
    def noise(self) -> ShownNoise:
        return self.noise_of(self.output)

    def tasks(self) -> list[Span]:
        return tasks_of(self.tensor.count)

    def batches(self, span: Span) -> Iterator[ReferenceBatch]:
        rounding = self.rounding
        is_nearest = rounding.is_nearest and not (rounding.ftz or rounding.via_f32)
        for start, stop in spans(*span, LONG_CHUNK):
            values = self.tensor.values(start, stop)
            expected = None if is_nearest else round_array(values, self.fmt, rounding, start)
            yield ReferenceBatch(start, values, expected, {"reference": values})

    def at(self, positions: Array) -> TensorSample:
        return TensorSample(self, positions)

    def with_rounding(self, rounding: Rounding) -> Self:
        other = copy.copy(self)
        other.rounding = rounding
        other.subject = replace(self.subject, rounding=rounding.mode.value, ftz=rounding.ftz)
        # The sample belongs to the reference that drew it.
        vars(other).pop("random_sample", None)
        return other

    def baseline_record(self, rel_l2: float) -> Baseline | None:
        """Sets an output's relative L2 error beside that of the baseline, if there is one."""
        return None

    def findings(self, mismatches: int) -> list[Finding]:
        stored = self.tensor.narrow_format
        is_widened_copy = mismatches < thresholds.MAX_MISMATCHES_OF_COPY * self.order.count
        if not stored or self.fmt is not F32 or is_widened_copy:
            return []
        message = (
            f"The reference is {stored.name}, and so coarser than the f32 output. The output under"
            " test comes first: swap them, or give a wider reference."
        )
        return [Finding(Id.NARROW_REFERENCE, self.tensor.count, message)]
