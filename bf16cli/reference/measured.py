"""The reference of `match`: exact values, with error bounds that were measured in noisy runs."""

from collections.abc import Iterator
from functools import cached_property
from math import inf

import numpy as np

from bf16cli.formats.arrays import Array, spacing
from bf16cli.formats.elements import Format
from bf16cli.formats.rounding import NEAREST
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
from bf16cli.report.records import Subject
from bf16cli.stats.workers import tasks_of
from bf16cli.tensors.order import Order
from bf16cli.tensors.tensor import LONG_CHUNK, Span, spans


class MeasuredSample(ReferenceSample):
    def __init__(self, reference: "MeasuredReference", positions: Array) -> None:
        self._reference, self.positions = reference, positions

    @cached_property
    def exact(self) -> Array:
        return self._reference.exact[self.positions]

    @property
    def rows(self) -> Array:
        return self.positions // (self._reference.order.shape or (1,))[-1]

    @property
    def replay_noise(self) -> Array:
        noise: Array = self._reference.usual_bound[self.positions] + self.error_units(
            self._reference.fmt
        )
        return noise

    def error_units(self, fmt: Format) -> Array:
        return np.fmax(spacing(self.exact, fmt), self._reference.f32_bound[self.positions])

    def error_classes(self, got: Array) -> Array:
        reference, classes = self._reference, np.full(got.shape, ErrorClass.NOISE.value)
        # Most values are within the f32 bound even before that is rounded to the format.
        with np.errstate(invalid="ignore"):
            rest = np.flatnonzero(~(np.abs(got - self.exact) < reference.f32_bound[self.positions]))
        if rest.size:
            got, exact, positions = got[rest], self.exact[rest], self.positions[rest]
            is_within = [
                bounds.rounds_to(got, exact, bound[positions], reference.fmt)
                for bound in (reference.f32_bound, reference.usual_bound)
            ]
            named = [ErrorClass.NOISE, ErrorClass.ROUNDED_STEPS]
            classes[rest] = np.select(is_within, named, ErrorClass.OUTSIDE)
        return classes


class MeasuredReference(Reference):
    """Each bound is how far a kernel's value may be from the exact one, before it is stored.

    `f32_bound` is for a kernel that computes in f32, and `usual_bound` for one that rounds steps.
    `is_exceeded` says that some element is known to lie outside both, if only by one ULP.
    """

    def __init__(
        self, exact: Array, f32_bound: Array, usual_bound: Array, fmt: Format, is_exceeded: bool
    ) -> None:
        self.exact, self.f32_bound, self.usual_bound = (
            values.reshape(-1) for values in (exact, f32_bound, usual_bound)
        )
        self.fmt, self.rounding, self.tensors = fmt, NEAREST, []
        self.order, self.sampling = Order.plain(exact.shape), Sampling()
        # The noisy runs have calibrated a test of bias already, on the whole output.
        self.bound = BoundTraits(
            max_bias=inf,
            is_certain=is_exceeded,
            needs_visible_rounding=False,
            min_region_error=thresholds.MIN_REGION_ERROR,
        )
        self.subject = Subject(
            op="match",
            dtype=fmt.name,
            compute=Compute.IDEAL.value,
            rounding=NEAREST.mode.value,
            ftz=False,
            count=exact.size,
            shape=exact.shape,
            result_shape=exact.shape,
        )

    def tasks(self) -> list[Span]:
        return tasks_of(self.exact.size)

    def batches(self, span: Span) -> Iterator[ReferenceBatch]:
        for start, stop in spans(*span, LONG_CHUNK):
            values = self.exact[start:stop]
            yield ReferenceBatch(start, values, None, {"reference": values})

    def at(self, positions: Array) -> MeasuredSample:
        return MeasuredSample(self, positions)
