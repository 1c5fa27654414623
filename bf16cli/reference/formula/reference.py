"""The reference of an op or a formula: what it gives in f64 on the kernel's inputs."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from bf16cli.formats.arrays import Array, round_array
from bf16cli.formats.elements import F32, IntegerFormat
from bf16cli.ops.bounds import Bounds, unpacked
from bf16cli.ops.compiler import RoundingModel
from bf16cli.ops.expression import name, walk
from bf16cli.ops.op import Compute
from bf16cli.reference.base import (
    BoundTraits,
    ErrorClass,
    Reference,
    ReferenceBatch,
    ReferenceSample,
    Sampling,
)
from bf16cli.reference.formula.bound_call import BoundCall
from bf16cli.reference.formula.error_bound import ErrorBound, bounded
from bf16cli.reference.formula.loop import Ending, Evaluation
from bf16cli.tensors.tensor import CHUNK, Span

# A sample of a reduction holds whole rows, of about this many inputs in all.
_SAMPLED_INPUTS = 4 * CHUNK
# Each third of a sample gets two rows at least, however long they are.
_MIN_SAMPLED_ROWS, _MAX_SAMPLED_ROWS = 6, _SAMPLED_INPUTS // 64
# It spreads an input's few bits over a whole word.
_ODD_FACTOR = np.uint64(0x9E3779B97F4A7C15)


class FormulaSample(ReferenceSample):
    def __init__(self, bound_call: BoundCall, error_bound: ErrorBound, positions: Array) -> None:
        self.bound_call, self.positions, self._error_bound = bound_call, positions, error_bound
        self._inputs = bound_call.loop.gather(positions)

    def run(self, evaluation: Evaluation) -> Array:
        """The sampled results of another formula or method, on the same inputs."""
        if evaluation.policy.rounding.is_random:
            evaluation = evaluation.under(rounding=evaluation.policy.rounding.for_inputs())
        return self.bound_call.loop.plan([evaluation], is_sampled=True).on(self._inputs)[0]

    def bounds_of(self, evaluation: Evaluation, rounding_model: RoundingModel) -> Bounds:
        """The range of values that another formula can give, under that rounding model."""
        return unpacked(self.run(bounded(evaluation, rounding_model)))

    @cached_property
    def exact(self) -> Array:
        return self.run(self.bound_call.exact)

    @cached_property
    def first_input(self) -> Array:
        axis = self.bound_call.loop.axis_name
        is_input = axis != "reference"
        return self.run(replace(self.bound_call.exact, root=name(axis))) if is_input else self.exact

    @property
    def identities(self) -> Array:
        # Where an op saturates, many inputs share one reference. So both are hashed into one key.
        exact, first = ((v + 0.0).astype(np.float64) for v in (self.exact, self.first_input))
        keys: Array = exact.view(np.uint64) + first.view(np.uint64).byteswap() * _ODD_FACTOR
        # A NaN equals nothing, so each gets a key of its own.
        nans = np.flatnonzero(np.isnan(exact) | np.isnan(first))
        keys[nans] = nans + 1
        return keys

    @property
    def rows(self) -> Array:
        loop = self.bound_call.rows
        return self.positions // (loop.length if loop and not loop.gives_one_per_row else 1)

    def expected(self, reference: Reference) -> Array:
        is_ideal = self.bound_call.method.compute is Compute.IDEAL
        return super().expected(reference) if is_ideal else self.run(self.bound_call.result)

    def error_classes(self, got: Array) -> Array:
        return self._error_bound.error_classes(self._inputs, got)

    def framework_results(self) -> Iterator[Array]:
        for evaluation in self.bound_call.framework_evaluations():
            yield self.run(evaluation)
            # JAX also rounds the parameters to the format.
            if given := self.bound_call.call.parameters:
                cast = round_array(np.array([*given.values()], float), self.bound_call.fmt).tolist()
                parameters = dict(evaluation.parameters) | dict(zip(given, cast, strict=True))
                yield self.run(replace(evaluation, parameters=tuple(parameters.items())))

    def biased_framework_results(self) -> Iterator[Array]:
        yield from self.framework_results()
        yield from self.with_rounded_constants()
        # JAX keeps a sum in the format, and so loses the small terms if they all have one sign.
        for evaluation in self.bound_call.framework_evaluations():
            if any(node.function == "block_sum" for node in walk(evaluation.root)):
                yield self.run(evaluation.under(accumulator=self.bound_call.fmt))

    def with_rounded_constants(self) -> Iterator[Array]:
        """The smallest and the largest magnitudes that rounded constants can give."""
        for ends in self._error_bound.ranges(ErrorClass.ROUNDED_CONSTANT, self._inputs):
            yield np.where(self.exact > 0, ends.low, ends.high)
            yield np.where(self.exact > 0, ends.high, ends.low)

    def usual_in(self, error_class: ErrorClass, got: Array) -> str | None:
        return self._error_bound.usual_in(error_class, self._inputs, got)


class FormulaReference(Reference):
    def __init__(self, bound_call: BoundCall) -> None:
        loop = bound_call.loop
        self.bound_call, self._error_bound = bound_call, ErrorBound(bound_call)
        self.subject, self.axis_name = bound_call.subject(), loop.axis_name
        self.fmt, self.rounding = loop.fmt, bound_call.method.rounding
        self.order, self.tensors = loop.order, list(loop.tensors.values())
        self.sampling = _sampling(bound_call)
        # In f32 the bound is that of the functions' own errors, which may all go one way.
        self.bound = BoundTraits(max_bias=math.inf) if self.fmt is F32 else BoundTraits()
        # If the user names a method, its result is both the expected value and the reference.
        evaluations = [bound_call.result]
        if bound_call.method.compute is Compute.IDEAL:
            evaluations.append(
                replace(bound_call.exact, ending=Ending.RAW if loop.fmt is F32 else Ending.F32)
            )
        self._plan = loop.plan(evaluations)

    def tasks(self) -> list[Span]:
        return self.bound_call.loop.tasks()

    def batches(self, span: Span) -> Iterator[ReferenceBatch]:
        for batch in self._plan.batches(span):
            expected, reference = batch.outputs[0], batch.outputs[-1]
            if isinstance(self.fmt, IntegerFormat):
                reference = reference.clip(self.fmt.lowest, self.fmt.max_value)
            yield ReferenceBatch(batch.start, reference, expected, batch.inputs, batch.rounded)

    def at(self, positions: Array) -> FormulaSample:
        return FormulaSample(self.bound_call, self._error_bound, positions)


def _sampling(bound_call: BoundCall) -> Sampling:
    """A result of a reduction needs its whole row of inputs, so its runs are rows, and few."""
    rows = bound_call.rows
    if not rows:
        return Sampling(max_classified_runs=bound_call.loop.count)
    max_runs = max(_MIN_SAMPLED_ROWS, min(_MAX_SAMPLED_ROWS, _SAMPLED_INPUTS // rows.length))
    run_length = 1 if rows.gives_one_per_row else min(rows.length, CHUNK)
    return Sampling(run_length=run_length, max_runs=max_runs, max_classified_runs=max_runs // 4)
