"""`check`: the standard is what an op gives on the kernel's inputs."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from bf16cli.formats.arrays import Array, round_array
from bf16cli.formats.elements import F32, IntegerFormat
from bf16cli.ops.expression import name, walk
from bf16cli.ops.op import Compute
from bf16cli.reference.base import ErrorClass, Reference, ReferenceBatch, ReferenceSample
from bf16cli.reference.formula.error_bound import ErrorBound
from bf16cli.reference.formula.job import Ending, Recipe
from bf16cli.reference.formula.problem import Problem
from bf16cli.tensors.tensor import CHUNK, Span

# A sample of a reduction holds whole rows, of about this many inputs in all.
_SAMPLED_INPUTS = 4 * CHUNK


class FormulaSample(ReferenceSample):
    def __init__(self, problem: Problem, error_bound: ErrorBound, positions: Array) -> None:
        self.problem, self.positions, self._error_bound = problem, positions, error_bound
        self._inputs = problem.job.gather(positions)

    def run(self, recipe: Recipe) -> Array:
        if recipe.policy.rounding.is_random:
            recipe = recipe.under(rounding=recipe.policy.rounding.for_inputs())
        return self.problem.job.plan([recipe], is_sampled=True).on(self._inputs)[0]

    @cached_property
    def exact(self) -> Array:
        return self.run(self.problem.exact)

    @cached_property
    def first_input(self) -> Array:
        axis = self.problem.job.axis_name
        is_input = axis != "reference"
        return self.run(replace(self.problem.exact, root=name(axis))) if is_input else self.exact

    @property
    def identities(self) -> Array:
        # Where an op saturates, many inputs share one reference.
        return self.exact + 1j * self.first_input

    @property
    def rows(self) -> Array:
        job = self.problem.rows
        return self.positions // (job.length if job and not job.gives_one_per_row else 1)

    def expected(self, reference: Reference) -> Array:
        is_ideal = self.problem.method.compute is Compute.IDEAL
        return super().expected(reference) if is_ideal else self.run(self.problem.result)

    def error_classes(self, got: Array) -> Array:
        return self._error_bound.error_classes(self._inputs, got)

    def framework_results(self) -> Iterator[Array]:
        for recipe in self.problem.framework_recipes():
            yield self.run(recipe)
            # JAX rounds a parameter too.
            if given := self.problem.call.parameters:
                cast = round_array(np.array([*given.values()], float), self.problem.fmt).tolist()
                parameters = dict(recipe.parameters) | dict(zip(given, cast, strict=True))
                yield self.run(replace(recipe, parameters=tuple(parameters.items())))

    def biased_framework_results(self) -> Iterator[Array]:
        yield from self.framework_results()
        yield from self.with_rounded_constants()
        # JAX adds in the format, and so loses the small terms of a sum that has one sign.
        for recipe in self.problem.framework_recipes():
            if any(node.function == "block_sum" for node in walk(recipe.root)):
                yield self.run(recipe.under(accumulator=self.problem.fmt))

    def with_rounded_constants(self) -> Iterator[Array]:
        """The smallest and the largest magnitudes that rounded constants can give."""
        for ends in self._error_bound.reached(ErrorClass.ROUNDED_CONSTANT, self._inputs):
            yield np.where(self.exact > 0, ends["low"], ends["high"])
            yield np.where(self.exact > 0, ends["high"], ends["low"])

    def usual_in(self, error_class: ErrorClass, got: Array) -> str | None:
        return self._error_bound.usual_in(error_class, self._inputs, got)


class FormulaReference(Reference):
    def __init__(self, problem: Problem) -> None:
        job, self.problem, self._error_bound = problem.job, problem, ErrorBound(problem)
        self.subject, self.fmt, self.rounding = problem.subject(), job.fmt, problem.method.rounding
        self.order, self.tensors = job.order, list(job.tensors.values())
        self.axis_name = job.axis_name
        # In f32 the allowance is that of the functions' own errors, which may all go one way.
        self.most_bias = math.inf if self.fmt is F32 else self.most_bias
        if rows := problem.rows:
            self.run_length = 1 if rows.gives_one_per_row else min(rows.length, CHUNK)
            self.most_sampled_runs = max(6, _SAMPLED_INPUTS // max(rows.length, 64))
            self.most_classified_runs = self.most_sampled_runs // 4
        else:
            self.most_classified_runs = job.count
        recipes = [problem.result]
        if problem.method.compute is Compute.IDEAL:
            recipes.append(
                replace(problem.exact, ending=Ending.RAW if job.fmt is F32 else Ending.F32)
            )
        self._plan = job.plan(recipes)

    def tasks(self) -> list[Span]:
        return self.problem.job.tasks()

    def batches(self, span: Span) -> Iterator[ReferenceBatch]:
        for batch in self._plan.batches(span):
            expected, reference = batch.outputs[0], batch.outputs[-1]
            if isinstance(self.fmt, IntegerFormat):
                reference = reference.clip(self.fmt.lowest, self.fmt.max_value)
            yield ReferenceBatch(batch.start, reference, expected, batch.inputs, batch.rounded)

    def at(self, positions: Array) -> FormulaSample:
        return FormulaSample(self.problem, self._error_bound, positions)
