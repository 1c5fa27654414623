"""An op's allowance: the values that its accurate form, and the frameworks' formulas, can reach."""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from bf16cli.analysis.judging.standard import Grade
from bf16cli.engine.job import Gathered, Plan, Recipe
from bf16cli.engine.problem import Problem
from bf16cli.formats.arrays import Array, spacing
from bf16cli.formats.elements import F16, F32
from bf16cli.frozen import frozen
from bf16cli.ops import bounds
from bf16cli.ops.compiler import Liberty
from bf16cli.ops.expression import Node, apply, name, walk
from bf16cli.ops.op import Compute, Extent, Family
from bf16cli.ops.parser import CASTS

# A variance that cancels can reach anything, so no habit excuses an error above this many epsilons
# of a row's largest result, or of f16's. JAX's worst is 2.6.
_EPSILONS_OF_A_ROW = 6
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


@frozen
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
        problem, call = self._problem, self._problem.call

        def way(grade: Grade, root: Node, liberty: Liberty, system: str | None = None) -> _Way:
            return _Way(grade, reach(replace(problem.fused, root=root), liberty), system)

        ways = [way(Grade.NOISE, call.accurate, Liberty.NOISE)]
        ways += [way(Grade.CONVENTION, root, Liberty.NOISE) for root in call.conventions]
        has_casts = any(node.function in CASTS for node in walk(call.formula.root))
        narrow = call.narrow
        if call.divisor and not math.isfinite(call.divisor.stored):
            # A count that overflows is a fault, whoever does it.
            narrow = [form for form in narrow if name("stored_n") not in walk(form.root)]
        in_f32, liberties = call.in_f32 + call.conventions, list(_LIBERTIES.items())
        if call.op.reduces is Extent.CLASSES:
            # Its narrow forms are these with roundings, and each way is a pass over long rows.
            liberties = liberties[: 1 if call.ends_reduced else 3 if call.variant.backward else 2]
        else:
            in_f32 += [form.root for form in narrow]
        for grade, liberty in liberties:
            ways += [way(grade, root, liberty) for root in dict.fromkeys(in_f32)]
        for form in narrow if problem.fmt is not F32 or has_casts else ():
            liberty = Liberty.STEPS if form.rounds_each_step else Liberty.STORES
            ways.append(way(Grade.ROUNDED_STEPS, form.root, liberty, form.system))
        return ways

    def _run(self, recipe: Recipe, inputs: Gathered) -> Array:
        if recipe not in self._plans:
            job = self._problem.job
            self._plans[recipe] = job.plan([recipe], is_sampled=job.count < _TABULATED_FROM)
        return self._plans[recipe].on(inputs)[0]

    def _is_moderate(self, grade: Grade, inputs: Gathered, got: Array) -> Array | bool:
        rows, exact, call = self._problem.rows, self._problem.exact, self._problem.call
        # In a gradient or a formula a whole row may cancel, in the frameworks too.
        may_cancel = call.variant.backward or call.op.family is not Family.REDUCTION
        if not rows or rows.gives_one_per_row or may_cancel:
            return True
        peak = replace(exact, root=apply("amax", apply("abs", exact.root)))
        most = _EPSILONS_OF_A_ROW * max(self._problem.fmt.epsilon, F16.epsilon)
        wanted = self._run(exact, inputs)
        is_gross = np.abs(got - wanted) > most * self._run(peak, inputs)
        if grade < Grade.ROUNDED_STEPS:
            # What overflows in f32 becomes 0, inf or NaN in the frameworks too.
            return np.where(is_gross, (got == 0) | ~np.isfinite(got), True)
        return np.where(is_gross, False, np.isfinite(got) | ~np.isfinite(wanted))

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
            is_fair = way.grade < Grade.F32_FORMULA or self._is_moderate(way.grade, rest, values)
            is_near = bounds.holds(bounds.widened(reached, 0, step[open_]), values)
            grades[open_[is_fair & is_near & np.isfinite(values)]] = Grade.STRAY
            grades[open_[is_fair & bounds.holds(reached, values)]] = way.grade
        return grades

    def reached(self, grade: Grade, inputs: Gathered) -> list[Array]:
        """The bounds of each way to earn this grade."""
        return [self._run(way.recipe, inputs) for way in self._ways if way.grade is grade]

    def usual_in(self, grade: Grade, inputs: Gathered, got: Array) -> str | None:
        def reached(way: _Way) -> int:
            return int(bounds.holds(self._run(way.recipe, inputs), got).sum())

        if grade is Grade.ROUNDED_CONSTANT and self._problem.call.divisor:
            return "PyTorch and JAX"
        if grade is not Grade.ROUNDED_STEPS:
            return _USUAL_IN.get(grade)
        return max((way for way in self._ways if way.grade is grade), key=reached).system
