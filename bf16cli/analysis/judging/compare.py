"""`compare`: the standard is a reference tensor, rounded to the format."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bf16cli.analysis.judging.scene import Scene
from bf16cli.analysis.judging.standard import References, Standard
from bf16cli.engine.executor import TASK
from bf16cli.errors import InputError
from bf16cli.formats.arrays import Array, round_array
from bf16cli.formats.elements import Format
from bf16cli.formats.rounding import Rounding
from bf16cli.measures.scale import neighbourhoods, typical_sizes
from bf16cli.ops.op import Compute
from bf16cli.records.common import Subject
from bf16cli.tensors.order import Order
from bf16cli.tensors.pairing import describe, fits
from bf16cli.tensors.tensor import Span, Tensor, spans
from bf16cli.tensors.views import broadcast

# An f32 sum of 65,536 terms errs by about 2^-24 times the root of their count, times their norm.
_F32_NOISE = 2.0**-16


class TensorStandard(Standard):
    other_mix_up = ", or swap the operands: the output under test comes first"

    def __init__(self, got: Tensor, reference: Tensor, fmt: Format, rounding: Rounding) -> None:
        if reference.count == 1:
            reference = broadcast(replace(reference, shape=()), got.shape)
        if not fits(got, reference.shape, reference.has_shape):
            raise InputError(f"Shapes do not match: {describe(got)}, but {describe(reference)}.")
        shape = got.shape if got.has_shape or not reference.has_shape else reference.shape
        self._reference = replace(reference, shape=shape)
        self.fmt, self.rounding = fmt, rounding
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

    def tasks(self) -> list[Span]:
        return spans(0, self._reference.count, TASK)

    def references(self, span: Span) -> Iterator[References]:
        for start, stop in spans(*span):
            values = self._reference.values(start, stop)
            yield References(start, values, round_array(values, self.fmt, self.rounding, start))

    def allows(self, positions: Array, got: Array) -> Array:
        reference = self._reference.take(positions).astype(np.float64)
        around, which = neighbourhoods(positions, self.order.shape)
        rows = self._reference.take(around.ravel()).reshape(around.shape)
        noise = _F32_NOISE * typical_sizes(rows)[which]
        low, high = (round_array(reference + side * noise, self.fmt) for side in (-1, 1))
        allowed: Array = (low <= got) & (got <= high)
        return allowed

    def scene(self, positions: Array, got: Array, expected: Array, failing: Array) -> Scene:
        exact = self._reference.take(positions).astype(np.float64)
        return Scene(self.fmt, self.rounding, got, expected, exact, failing)
