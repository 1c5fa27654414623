"""The emulation of a matmul or an attention, one band of rows at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from bf16cli.errors import InputError
from bf16cli.formats.arrays import round_array
from bf16cli.formats.elements import F32
from bf16cli.ops.op import Compute
from bf16cli.reference.blocked import Contraction
from bf16cli.reference.emulation import EmulatedBatch, Emulation, SampledAlternatives
from bf16cli.reference.method import Method
from bf16cli.tensors.tensor import Span, spans

# A narrow accumulator is a slow loop, so the alternatives are compared on only this many results.
_COMPARED_RESULTS = 1024
# They come from at least this many rows, since rows differ in their errors.
_COMPARED_ROWS = 128


class ContractionEmulation(Emulation):
    def __init__(self, cast: Contraction[Any], method: Method, has_alternatives: bool) -> None:
        if method.accumulator and method.compute is not Compute.FUSED:
            raise InputError(
                f'`accumulate` goes with `compute="fused"` here, and not with {method.compute}.'
            )
        self._cast, self._given = cast, cast.casting((), method.fmt)
        self._method, self._has_alternatives = method, has_alternatives
        self.subject, self.tensors = cast.subject(method), list(cast.operands.values())
        self.data = [tensor for name, tensor in cast.data.items() if name not in cast.casts]
        self.accumulator = None if method.compute is Compute.IDEAL else method.accumulator or F32

    def tasks(self) -> list[Span]:
        return self._cast.bands()

    def batches(self, task: Span) -> Iterator[EmulatedBatch]:
        cast, method, block = self._cast, self._method, self._cast.block_of(task)
        exact = cast.exact(block).ravel()
        reference = self._given.exact(block).ravel() if cast.casts else exact
        held = exact if method.compute is Compute.IDEAL else cast.computed(block, method).ravel()
        for part in (slice(*span) for span in spans(0, exact.size)):
            start = task[0] * cast.width + part.start
            result = round_array(held[part], method.fmt, method.rounding, start)
            yield EmulatedBatch(start, result, reference[part], exact[part])

    def sampled_alternatives(self) -> SampledAlternatives | None:
        if not self._has_alternatives:
            return None
        fmt, positions = self._method.fmt, self._cast.drawn(_COMPARED_RESULTS, _COMPARED_ROWS)
        held = self._cast.alternatives(positions, fmt)
        values = round_array(np.stack(list(held.values())), fmt, self._method.rounding)
        results = dict(zip(held, values, strict=True))
        return SampledAlternatives(self._given.exact_at(positions), results)
