"""`compare`: the standard is a reference tensor, and the allowance comes from its sizes."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from bf16cli.analysis.judging.findings import narrow_reference
from bf16cli.analysis.judging.standard import Excerpt, Grade, References, Standard
from bf16cli.engine.executor import tasks_of
from bf16cli.errors import InputError
from bf16cli.formats.arrays import Array, round_array, spacing
from bf16cli.formats.elements import Format
from bf16cli.formats.encoding import steps_between
from bf16cli.formats.rounding import Rounding
from bf16cli.measures.positions import drawn
from bf16cli.measures.scale import column_factors, neighbourhoods, row_length, typical_sizes
from bf16cli.ops import bounds
from bf16cli.ops.op import Compute
from bf16cli.records.common import Finding, Subject
from bf16cli.tensors.order import Order
from bf16cli.tensors.pairing import describe, fits
from bf16cli.tensors.tensor import CHUNK, LONG_CHUNK, Span, Tensor, spans
from bf16cli.tensors.views import broadcast

# An f32 sum of 65,536 terms errs by about 2^-24 times the root of their count, times their norm.
_F32_NOISE = 2.0**-16
# Flash attention and the norms' gradients round a few intermediate results as large as the row's.
_ROUNDED_EPSILONS = 3
# In f32, a gradient or an interpolation errs up to this share. Inputs cut to tf32 err 8 times more.
_F32_STEPS = 2.0**-13
# A row that is small because it cancels errs as the others do. Garbage errs by its whole size.
_MOST_OF_A_SMALL_ROW = 1 / 2
# What an f64 reference leaves of a sum that is 0.
_F64_NOISE = 2.0**-40
# Fewer rows tell little of a column.
_FEWEST_ROWS = 8


class TensorExcerpt(Excerpt):
    def __init__(self, standard: "TensorStandard", positions: Array) -> None:
        self.reference, self.positions, self._standard = standard.reference, positions, standard

    @cached_property
    def exact(self) -> Array:
        return self.reference.take(self.positions).astype(np.float64)

    @cached_property
    def _sizes(self) -> Array:
        """A sum that cancels errs as much as its neighbours, which do not."""
        around, which = neighbourhoods(self.positions, self.reference.shape)
        rows = self.reference.take(around.ravel()).reshape(around.shape)
        overall, factors = self._standard.scales
        typical = typical_sizes(rows)
        # A whole row may cancel, as the first query's gradient does in causal attention.
        typical[typical <= _F64_NOISE * overall] = overall
        around = typical[which] * factors[self.positions % factors.size]
        sizes: Array = np.maximum(np.abs(self.exact), around)
        return sizes

    def grades(self, got: Array) -> Array:
        fmt, exact = self._standard.fmt, self.exact
        expected = self.expected(self._standard)
        # On an exact tie, the way that it goes is the cast's doing.
        is_tie = np.abs(exact - expected) == spacing(exact, fmt) / 2
        noise = bounds.widened(bounds.spanning([exact]), 0, _F32_NOISE * self._sizes * ~is_tie)
        is_finite = np.isfinite(got) & np.isfinite(expected)
        share = max(_ROUNDED_EPSILONS * fmt.epsilon, _F32_STEPS)
        cancelled = np.minimum(share * self._standard.scales[0], _MOST_OF_A_SMALL_ROW * self._sizes)
        reasons = {
            Grade.NOISE: bounds.holds(bounds.rounded(noise, fmt, self._standard.rounding), got),
            Grade.STRAY: is_finite & (steps_between(got, expected, fmt) <= 1),
            Grade.ROUNDED_STEPS: is_finite
            & (np.abs(got - exact) <= np.maximum(share * self._sizes, cancelled)),
        }
        return np.select(list(reasons.values()), list(reasons), Grade.OUTSIDE)

    def error_units(self, fmt: Format) -> Array:
        return spacing(self._sizes, fmt)


class TensorStandard(Standard):
    other_mix_up = ", or swap the operands: the output under test comes first"

    def __init__(self, got: Tensor, reference: Tensor, fmt: Format, rounding: Rounding) -> None:
        if reference.count == 1:
            reference = broadcast(replace(reference, shape=()), got.shape)
        if not fits(got, reference.shape, reference.has_shape):
            raise InputError(f"Shapes do not match: {describe(got)}, but {describe(reference)}.")
        shape = got.shape if got.has_shape or not reference.has_shape else reference.shape
        self.reference, self.fmt, self.rounding = replace(reference, shape=shape), fmt, rounding
        self.order, self.tensors = Order.plain(shape), [reference]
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
        length = row_length(self.reference.shape)
        count = self.reference.count // length
        if count < _FEWEST_ROWS or length > CHUNK:
            return 0.0, np.ones(1)
        chosen = drawn(4 * _FEWEST_ROWS, count)
        rows = np.stack(
            [self.reference.values(n * length, (n + 1) * length) for n in chosen.tolist()]
        )
        return float(np.quantile(typical_sizes(rows), 0.9)), column_factors(rows)

    def tasks(self) -> list[Span]:
        return tasks_of(self.reference.count)

    def references(self, span: Span) -> Iterator[References]:
        rounding = self.rounding
        is_nearest = rounding.is_nearest and not (rounding.ftz or rounding.via_f32)
        for start, stop in spans(*span, LONG_CHUNK):
            values = self.reference.values(start, stop)
            expected = None if is_nearest else round_array(values, self.fmt, rounding, start)
            yield References(start, values, expected, {"reference": values})

    def at(self, positions: Array) -> TensorExcerpt:
        return TensorExcerpt(self, positions)

    def findings(self) -> list[Finding]:
        return narrow_reference(self.reference, self.fmt)
