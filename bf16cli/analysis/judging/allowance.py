"""An op's allowance: the values that its accurate form, and the frameworks' formulas, can reach."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bf16cli.analysis.judging.standard import Grade
from bf16cli.engine.job import Gathered, Plan, Recipe
from bf16cli.engine.problem import Problem
from bf16cli.formats.arrays import Array, spacing
from bf16cli.formats.elements import F32
from bf16cli.ops import bounds
from bf16cli.ops.compiler import Liberty
from bf16cli.ops.expression import apply, name
from bf16cli.ops.op import Compute

# Rounded steps excuse no error above this share of a row's largest result. JAX's worst is 1/50,
# and a variance that cancels can reach anything.
_MOST_OF_A_ROW = 1 / 16
# From this many elements on, bounds are worth looking up in tables.
_TABULATED_FROM = 1 << 22
_LIBERTIES = {
    Grade.F32_FORMULA: Liberty.RANGE,
    Grade.FLUSHED: Liberty.FLUSH,
    Grade.ROUNDED_CONSTANT: Liberty.CONSTANTS,
}
_USUAL_IN = {
    Grade.F32_FORMULA: "PyTorch and oneDNN",
    Grade.FLUSHED: "JAX and oneDNN",
    Grade.ROUNDED_CONSTANT: "JAX",
}


@dataclass(frozen=True)
class _Way:
    grade: Grade
    recipe: Recipe
    system: str | None = None


def reach(recipe: Recipe, liberty: Liberty) -> Recipe:
    return recipe.under(compute=Compute.IDEAL, liberty=liberty)


class Allowance:
    def __init__(self, problem: Problem) -> None:
        self._problem, self._plans = problem, dict[Recipe, Plan]()

    @cached_property
    def _ways(self) -> list[_Way]:
        """In the order of their grades."""
        problem, forms = self._problem, self._problem.call.forms
        accurate = reach(replace(problem.fused, root=problem.call.accurate), Liberty.NOISE)
        conventions = [problem.written_as(form) for form in forms.conventions]
        ways = [_Way(Grade.NOISE, accurate)]
        ways += [_Way(Grade.CONVENTION, reach(recipe, Liberty.NOISE)) for recipe in conventions]
        if any(
            not tensor.narrow_format for tensor in problem.job.tensors.values() if tensor.count > 1
        ):
            ways.append(_Way(Grade.WIDE_INPUTS, replace(accurate, input_rounding=None)))
        in_f32 = [problem.written_as(form) for form in (forms.usual, *forms.in_f32)]
        narrow = forms.narrow_by_system if problem.fmt is not F32 else {}
        everything = in_f32 + conventions + [problem.written_as(form) for form in narrow]
        for grade, liberty in _LIBERTIES.items():
            ways += [_Way(grade, reach(recipe, liberty)) for recipe in dict.fromkeys(everything)]
        for form, system in narrow.items():
            liberty = Liberty.STORES if "store(" in form else Liberty.STEPS
            ways.append(_Way(Grade.ROUNDED_STEPS, reach(problem.written_as(form), liberty), system))
        return ways

    def _run(self, recipe: Recipe, inputs: Gathered) -> Array:
        if recipe not in self._plans:
            job = self._problem.job
            self._plans[recipe] = job.plan([recipe], is_sampled=job.count < _TABULATED_FROM)
        return self._plans[recipe].on(inputs)[0]

    def _is_moderate(self, inputs: Gathered, got: Array) -> Array | bool:
        rows, exact = self._problem.rows, self._problem.exact
        if not rows or rows.gives_one_per_row:
            return True
        peak = replace(exact, root=apply("amax", apply("abs", exact.root)))
        is_gross = np.abs(got - self._run(exact, inputs)) > _MOST_OF_A_ROW * self._run(peak, inputs)
        moderate: Array = ~is_gross & (np.isfinite(got) | ~np.isfinite(self._run(exact, inputs)))
        return moderate

    def _is_free(self, inputs: Gathered) -> Array | bool:
        """The frameworks disagree on a gradient at NaN."""
        call = self._problem.call
        if not call.variant.backward:
            return False
        first = replace(self._problem.exact, root=name(call.inputs[0].name))
        return np.isnan(self._run(first, inputs))

    def grades(self, inputs: Gathered, got: Array) -> Array:
        grades = np.where(self._is_free(inputs), Grade.CONVENTION, np.full(got.size, Grade.OUTSIDE))
        step = spacing(got, self._problem.fmt)
        for way in self._ways:
            open_ = np.flatnonzero(grades >= Grade.STRAY)
            if not open_.size:
                break
            rest, values = self._problem.job.narrowed(inputs, open_), got[open_]
            reached = self._run(way.recipe, rest)
            is_fair = way.grade < Grade.ROUNDED_STEPS or self._is_moderate(rest, values)
            is_near = bounds.holds(bounds.widened(reached, 0, step[open_]), values)
            grades[open_[is_fair & is_near & np.isfinite(values)]] = Grade.STRAY
            grades[open_[is_fair & bounds.holds(reached, values)]] = way.grade
        return grades

    def usual_in(self, grade: Grade, inputs: Gathered, got: Array) -> str | None:
        def reached(way: _Way) -> int:
            return int(bounds.holds(self._run(way.recipe, inputs), got).sum())

        if grade is not Grade.ROUNDED_STEPS:
            return _USUAL_IN.get(grade)
        return max((way for way in self._ways if way.grade is grade), key=reached).system
