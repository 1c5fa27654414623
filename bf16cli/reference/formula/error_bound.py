"""An op's allowance: the values that its accurate form, and the frameworks' formulas, can reach."""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array, spacing
from bf16cli.formats.elements import F16, F32
from bf16cli.ops import bounds
from bf16cli.ops.compiler import RoundingModel
from bf16cli.ops.expression import Node, apply, name, walk
from bf16cli.ops.op import Compute, Extent, Family
from bf16cli.ops.parser import CASTS
from bf16cli.reference.base import ErrorClass
from bf16cli.reference.formula.bound_call import BoundCall
from bf16cli.reference.formula.loop import Evaluation, Gathered, Plan

# A variance that cancels can reach anything, so no habit excuses an error above this many epsilons
# of a row's largest result, or of f16's. JAX's worst is 2.6.
_EPSILONS_OF_A_ROW = 6
# From this many elements on, bounds are worth looking up in tables.
_TABULATED_FROM = 1 << 22
_LIBERTIES = {
    ErrorClass.F32_FORMULA: RoundingModel.RANGE,
    ErrorClass.FLUSHED: RoundingModel.FLUSH,
    ErrorClass.ROUNDED_CONSTANT: RoundingModel.CONSTANTS,
}
_USUAL_IN = {
    ErrorClass.F32_FORMULA: "PyTorch and oneDNN",
    ErrorClass.FLUSHED: "JAX and oneDNN",
    ErrorClass.ROUNDED_CONSTANT: "JAX",
}


@fast_dataclass
class _Way:
    error_class: ErrorClass
    evaluation: Evaluation
    system: str | None = None


def bounded(evaluation: Evaluation, rounding_model: RoundingModel) -> Evaluation:
    return evaluation.under(compute=Compute.IDEAL, rounding_model=rounding_model)


class ErrorBound:
    def __init__(self, bound_call: BoundCall) -> None:
        self._bound_call, self._plans = bound_call, dict[Evaluation, Plan]()

    @cached_property
    def _ways(self) -> list[_Way]:
        """In the order of their grades."""
        bound_call, call = self._bound_call, self._bound_call.call

        def way(
            error_class: ErrorClass,
            root: Node,
            rounding_model: RoundingModel,
            system: str | None = None,
        ) -> _Way:
            return _Way(
                error_class, bounded(replace(bound_call.fused, root=root), rounding_model), system
            )

        ways = [way(ErrorClass.NOISE, call.accurate, RoundingModel.NOISE)]
        ways += [way(ErrorClass.CONVENTION, root, RoundingModel.NOISE) for root in call.conventions]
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
        for error_class, rounding_model in liberties:
            ways += [way(error_class, root, rounding_model) for root in dict.fromkeys(in_f32)]
        for form in narrow if bound_call.fmt is not F32 or has_casts else ():
            rounding_model = RoundingModel.STEPS if form.rounds_each_step else RoundingModel.STORES
            ways.append(way(ErrorClass.ROUNDED_STEPS, form.root, rounding_model, form.system))
        return ways

    def _run(self, evaluation: Evaluation, inputs: Gathered) -> Array:
        if evaluation not in self._plans:
            loop = self._bound_call.loop
            self._plans[evaluation] = loop.plan(
                [evaluation], is_sampled=loop.count < _TABULATED_FROM
            )
        return self._plans[evaluation].on(inputs)[0]

    def _is_moderate(self, error_class: ErrorClass, inputs: Gathered, got: Array) -> Array | bool:
        rows, exact, call = self._bound_call.rows, self._bound_call.exact, self._bound_call.call
        # In a gradient or a formula a whole row may cancel, in the frameworks too.
        may_cancel = call.variant.backward or call.op.family is not Family.REDUCTION
        if not rows or rows.gives_one_per_row or may_cancel:
            return True
        peak = replace(exact, root=apply("amax", apply("abs", exact.root)))
        most = _EPSILONS_OF_A_ROW * max(self._bound_call.fmt.epsilon, F16.epsilon)
        wanted = self._run(exact, inputs)
        is_gross = np.abs(got - wanted) > most * self._run(peak, inputs)
        if error_class < ErrorClass.ROUNDED_STEPS:
            # What overflows in f32 becomes 0, inf or NaN in the frameworks too.
            return np.where(is_gross, (got == 0) | ~np.isfinite(got), True)
        return np.where(is_gross, False, np.isfinite(got) | ~np.isfinite(wanted))

    def _is_free(self, inputs: Gathered) -> Array | bool:
        """The frameworks disagree on a gradient at NaN."""
        call = self._bound_call.call
        if not call.variant.backward:
            return False
        first = replace(self._bound_call.exact, root=name(call.inputs[0].name))
        return np.isnan(self._run(first, inputs))

    def error_classes(self, inputs: Gathered, got: Array) -> Array:
        error_classes = np.where(
            self._is_free(inputs), ErrorClass.CONVENTION, np.full(got.size, ErrorClass.OUTSIDE)
        )
        step = spacing(got, self._bound_call.fmt)
        for way in self._ways:
            open_ = np.flatnonzero(error_classes >= ErrorClass.ONE_STEP_OUTSIDE)
            if not open_.size:
                break
            rest, values = self._bound_call.loop.narrowed(inputs, open_), got[open_]
            reached = self._run(way.evaluation, rest)
            is_moderate = way.error_class < ErrorClass.F32_FORMULA or self._is_moderate(
                way.error_class, rest, values
            )
            is_near = bounds.holds(bounds.widened(reached, 0, step[open_]), values)
            error_classes[open_[is_moderate & is_near & np.isfinite(values)]] = (
                ErrorClass.ONE_STEP_OUTSIDE
            )
            error_classes[open_[is_moderate & bounds.holds(reached, values)]] = way.error_class
        return error_classes

    def reached(self, error_class: ErrorClass, inputs: Gathered) -> list[Array]:
        """The bounds of each way to earn this grade."""
        return [
            self._run(way.evaluation, inputs)
            for way in self._ways
            if way.error_class is error_class
        ]

    def usual_in(self, error_class: ErrorClass, inputs: Gathered, got: Array) -> str | None:
        def reached(way: _Way) -> int:
            return int(bounds.holds(self._run(way.evaluation, inputs), got).sum())

        if error_class is ErrorClass.ROUNDED_CONSTANT and self._bound_call.call.divisor:
            return "PyTorch and JAX"
        if error_class is not ErrorClass.ROUNDED_STEPS:
            return _USUAL_IN.get(error_class)
        return max(
            (way for way in self._ways if way.error_class is error_class), key=reached
        ).system
