"""`compare`: the standard is a reference tensor, and the allowance is the noise that shows."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from bf16cli.formats.arrays import Array, round_array, spacing
from bf16cli.formats.elements import F32, Format
from bf16cli.formats.encoding import is_far
from bf16cli.formats.rounding import Rounding
from bf16cli.ops import bounds
from bf16cli.ops.op import Compute
from bf16cli.reference.base import ErrorClass, Reference, ReferenceBatch, ReferenceSample
from bf16cli.reference.noise import F32_NOISE, ShownNoise
from bf16cli.report.records import Baseline, Finding, Subject
from bf16cli.stats.positions import distinct, drawn
from bf16cli.stats.typical_size import column_factors, neighbourhoods, row_length, typical_sizes
from bf16cli.stats.workers import tasks_of
from bf16cli.tensors.order import Order
from bf16cli.tensors.tensor import CHUNK, LONG_CHUNK, Span, Tensor, spans

# What f32 may lose where no other element shows it, as when 1 + erf(x) cancels in GELU's tail: 8
# roundings of an x that is 4 times the row's size.
_UNSHOWN_NOISE = 2.0**-19
# Flash attention and the norms' gradients round a few intermediate results as large as the row's.
_ROUNDED_EPSILONS = 3
# In f32, a gradient or an interpolation errs up to this share. Inputs cut to tf32 err 8 times more.
_F32_STEPS = 2.0**-13
# A row that is small because it cancels errs as the others do. Garbage errs by its whole size.
_MOST_OF_A_SMALL_ROW = 1 / 2
# A row under this share of a large row's size counts as small.
_SMALL_ROW = 1 / 4
# What an f64 reference leaves of a sum that is 0.
_F64_NOISE = 2.0**-40
# Fewer rows tell little of a column.
_FEWEST_ROWS = 8
# The noise is measured in so many runs of so many neighbours. An element's size comes from its row,
# so scattered elements would each need a read.
_RUNS = _RUN_LENGTH = 256


def _narrow_reference(reference: Tensor, fmt: Format) -> list[Finding]:
    stored = reference.narrow_format
    if not stored or fmt is not F32:
        return []
    message = (
        f"The reference is {stored.name}, and so coarser than the f32 output. The output under test"
        " comes first: swap them, or give a wider reference."
    )
    return [Finding("narrow-reference", reference.count, message)]


class TensorSample(ReferenceSample):
    def __init__(self, reference: "TensorReference", positions: Array) -> None:
        self.tensor, self.positions, self._reference = reference.tensor, positions, reference

    @cached_property
    def exact(self) -> Array:
        return self.tensor.take(self.positions).astype(np.float64)

    @cached_property
    def sizes(self) -> Array:
        """A sum that cancels errs as much as its neighbours, which do not."""
        around, which = neighbourhoods(self.positions, self.tensor.shape)
        rows = self.tensor.take(around.ravel()).reshape(around.shape)
        overall, factors = self._reference.scales
        typical = typical_sizes(rows)
        # A whole row may cancel, as the first query's gradient does in causal attention.
        typical[typical <= _F64_NOISE * overall] = overall
        around = typical[which] * factors[self.positions % factors.size]
        sizes: Array = np.maximum(np.abs(self.exact), around)
        return sizes

    @property
    def rows(self) -> Array:
        return self.positions // row_length(self.tensor.shape)

    def _shown(self) -> Array:
        """The errors that the noise in the rest of the output accounts for."""
        return self._reference.noise.allowed(self.exact, self.sizes)

    def _shown_in_large_rows(self) -> Array:
        """The same, if this row is small only because it cancels."""
        overall = np.maximum(self._reference.scales[0], self.sizes)
        return self._reference.noise.allowed(self.exact, overall)

    def _is_f32_noise(self, got: Array, is_near: Array) -> Array:
        reference, exact = self._reference, self.exact

        def holds(error_bound: Array) -> Array:
            reached = bounds.widened(bounds.spanning([exact]), 0, error_bound)
            return bounds.holds(bounds.rounded(reached, reference.fmt, reference.rounding), got)

        # On an exact tie, the way that it goes is the cast's doing.
        is_tie = np.abs(exact - self.expected(reference)) == spacing(exact, reference.fmt) / 2
        is_noise = holds(F32_NOISE * self.sizes * ~(is_tie & is_near))
        is_sure = is_near | holds(_UNSHOWN_NOISE * self.sizes)
        if (is_noise & ~is_sure).any():
            is_sure |= holds(self._shown())
        return is_noise & is_sure

    def _beyond_noise(self, got: Array, is_near: Array) -> Array:
        """The grades of the elements that f32 does not account for."""
        if is_near.all():
            return np.full(got.size, ErrorClass.ONE_STEP_OUTSIDE)
        share = self._reference.most_share
        most = np.minimum(share * self._reference.scales[0], _MOST_OF_A_SMALL_ROW * self.sizes)
        allowed = np.maximum(
            np.minimum(self._shown(), share * self.sizes),
            np.minimum(self._shown_in_large_rows(), most),
        )
        is_finite = np.isfinite(got) & np.isfinite(self.expected(self._reference))
        is_rounding = is_finite & (np.abs(got - self.exact) <= allowed)
        return np.select(
            [is_near, is_rounding],
            [ErrorClass.ONE_STEP_OUTSIDE, ErrorClass.ROUNDED_STEPS],
            ErrorClass.OUTSIDE,
        )

    def error_classes(self, got: Array) -> Array:
        is_near = ~is_far(got, self.expected(self._reference), self._reference.fmt)
        is_noise = self._is_f32_noise(got, is_near)
        return np.where(is_noise, ErrorClass.NOISE, self._beyond_noise(got, is_near | is_noise))

    def error_units(self, fmt: Format) -> Array:
        return spacing(self.sizes, fmt)

    def bias_units(self, fmt: Format) -> Array:
        """A row that is small because it cancels has the errors of the large rows."""
        return spacing(np.maximum(self.sizes, _SMALL_ROW * self._reference.scales[0]), fmt)


class TensorReference(Reference):
    other_mix_up = ", or swap the operands: the output under test comes first"
    knows_the_op = False
    # The rounding of a whole model in bf16 comes to about half of this in its logits.
    most_noise = 1 / 16

    def __init__(self, got: Tensor, reference: Tensor, fmt: Format, rounding: Rounding) -> None:
        shape = got.shape if got.has_shape or not reference.has_shape else reference.shape
        self.tensor, self.fmt, self.rounding = replace(reference, shape=shape), fmt, rounding
        self.order, self.tensors = Order.plain(shape), [reference]
        self.output = got
        # The share of an element's size that rounded steps explain at most.
        self.most_share = max(_ROUNDED_EPSILONS * fmt.epsilon, _F32_STEPS)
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
    def scales(self) -> tuple[float, Array]:
        """A large row's size and each column's factor, from some rows."""
        length = row_length(self.tensor.shape)
        count = self.tensor.count // length
        if count < _FEWEST_ROWS or length > CHUNK:
            return 0.0, np.ones(1)
        chosen = drawn(4 * _FEWEST_ROWS, count)
        rows = np.stack([self.tensor.values(n * length, (n + 1) * length) for n in chosen.tolist()])
        return float(np.quantile(typical_sizes(rows), 0.9)), column_factors(rows)

    @cached_property
    def drawn(self) -> TensorSample:
        """A fair sample, or all if they are few."""
        count = self.order.count
        starts = drawn(_RUNS, -(-count // _RUN_LENGTH)) * _RUN_LENGTH
        return self.at(distinct((starts[:, None] + np.arange(_RUN_LENGTH)).clip(max=count - 1)))

    def noise_of(self, result: Tensor) -> ShownNoise:
        values = result.take(self.drawn.positions).astype(np.float64)
        return ShownNoise.of(values, self.drawn.exact, self.drawn.sizes, self.fmt, self.most_share)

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

    def baseline_record(self, rel_l2: float) -> Baseline | None:
        return None

    def findings(self, mismatches: int) -> list[Finding]:
        # An output that mostly equals a narrow reference is a widened copy, as a decoder's is.
        is_copy = 2 * mismatches < self.order.count
        return [] if is_copy else _narrow_reference(self.tensor, self.fmt)
