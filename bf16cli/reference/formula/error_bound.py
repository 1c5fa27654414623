"""The error bound of a formula: the values that a correct kernel can give for each element.

There are several ways to compute an op: its accurate form, and each framework's formula with more
or fewer roundings. Interval arithmetic gives the range of values that each way can give. A
value has the error class of the first way whose range holds it.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array, spacing
from bf16cli.formats.elements import F16, F32
from bf16cli.ops import bounds
from bf16cli.ops.call import NarrowForm
from bf16cli.ops.compiler import RoundingModel
from bf16cli.ops.expression import Node, apply, name, walk
from bf16cli.ops.op import Compute, Extent, Family
from bf16cli.ops.parser import CASTS
from bf16cli.reference import thresholds
from bf16cli.reference.base import ErrorClass
from bf16cli.reference.formula.bound_call import BoundCall
from bf16cli.reference.formula.loop import Evaluation, Gathered, Plan

# From this many elements on, it is quicker to look ranges up in a table of all inputs.
_TABULATED_FROM = 1 << 22
# How a formula that is computed in f32 can lose accuracy. Each includes those before it.
_F32_MODELS = (
    (ErrorClass.F32_FORMULA, RoundingModel.RANGE),
    (ErrorClass.FLUSHED, RoundingModel.FLUSH),
    (ErrorClass.ROUNDED_CONSTANT, RoundingModel.CONSTANTS),
)
_USUAL_IN = {
    ErrorClass.F32_FORMULA: "PyTorch and oneDNN",
    ErrorClass.FLUSHED: "JAX and oneDNN",
    ErrorClass.ROUNDED_CONSTANT: "JAX",
}


@fast_dataclass
class _Way:
    """One way to compute the op. Its evaluation gives a range for each element."""

    error_class: ErrorClass
    evaluation: Evaluation
    # The framework that computes it so, if the class does not say.
    framework: str | None = None


def bounded(evaluation: Evaluation, rounding_model: RoundingModel) -> Evaluation:
    """The same formula, evaluated to the range of values that the rounding model allows."""
    return evaluation.under(compute=Compute.IDEAL, rounding_model=rounding_model)


def _ways_to_compute(bound_call: BoundCall) -> Iterator[_Way]:
    """In the order of their error classes."""
    call = bound_call.call

    def way(
        error_class: ErrorClass, root: Node, model: RoundingModel, framework: str | None = None
    ) -> _Way:
        return _Way(error_class, bounded(replace(bound_call.fused, root=root), model), framework)

    yield way(ErrorClass.NOISE, call.accurate, RoundingModel.NOISE)
    for root in call.conventions:
        yield way(ErrorClass.CONVENTION, root, RoundingModel.NOISE)

    narrow_forms = call.narrow
    if call.divisor and not math.isfinite(call.divisor.stored):
        # A count that overflows the format is a fault, even in a framework's kernel.
        narrow_forms = [form for form in narrow_forms if name("stored_n") not in walk(form.root)]
    f32_roots, model_count = call.in_f32 + call.conventions, len(_F32_MODELS)
    if bound_call.method.approximates and (on_gpu := call.on_gpu):
        f32_roots.append(on_gpu)
        if call.is_formula:
            narrow_forms = [*narrow_forms, NarrowForm(on_gpu, "PyTorch", rounds_each_step=True)]
    if call.op.reduces is Extent.CLASSES:
        # Each way is a pass over long rows, so only those are tried that can add to the range. The
        # narrow forms of such a loss are its f32 formulas with roundings.
        # So it takes only the first one, three or two of `_F32_MODELS`.
        model_count = 1 if call.ends_reduced else 3 if call.variant.backward else 2
    else:
        f32_roots += [form.root for form in narrow_forms]
    for error_class, model in _F32_MODELS[:model_count]:
        yield from (way(error_class, root, model) for root in dict.fromkeys(f32_roots))

    if bound_call.method.tree_accumulator:
        yield way(ErrorClass.ROUNDED_STEPS, call.formula.root, RoundingModel.STORES)
    has_casts = any(node.function in CASTS for node in walk(call.formula.root))
    if bound_call.fmt is not F32 or has_casts:
        for form in narrow_forms:
            model = RoundingModel.STEPS if form.rounds_each_step else RoundingModel.STORES
            yield way(ErrorClass.ROUNDED_STEPS, form.root, model, form.system)


class ErrorBound:
    """Classifies a kernel's values, by the first way to compute the op that can give each."""

    def __init__(self, bound_call: BoundCall) -> None:
        self._bound_call, self._plans = bound_call, dict[Evaluation, Plan]()

    @cached_property
    def _ways(self) -> list[_Way]:
        return list(_ways_to_compute(self._bound_call))

    def error_classes(self, inputs: Gathered, got: Array) -> Array:
        outside = np.full(got.size, ErrorClass.OUTSIDE)
        error_classes = np.where(self._may_be_anything(inputs), ErrorClass.CONVENTION, outside)
        ulp = spacing(got, self._bound_call.fmt)
        for way in self._ways:
            # Each way is computed only for the elements that no earlier one accounts for.
            left = np.flatnonzero(error_classes >= ErrorClass.ONE_ULP_OUTSIDE)
            if not left.size:
                break
            their_inputs, values = self._bound_call.loop.narrowed(inputs, left), got[left]
            interval = self._run(way.evaluation, their_inputs)
            is_moderate = self._is_moderate(way.error_class, their_inputs, values)
            is_near = bounds.holds(bounds.widened(interval, 0, ulp[left]), values)
            is_near &= np.isfinite(values)
            error_classes[left[is_moderate & is_near]] = ErrorClass.ONE_ULP_OUTSIDE
            error_classes[left[is_moderate & bounds.holds(interval, values)]] = way.error_class
        return error_classes

    def ranges(self, error_class: ErrorClass, inputs: Gathered) -> list[Array]:
        """The ranges of each way that has this error class."""
        return [self._run(way.evaluation, inputs) for way in self._ways_of(error_class)]

    def usual_in(self, error_class: ErrorClass, inputs: Gathered, got: Array) -> str | None:
        def count_inside(way: _Way) -> int:
            return int(bounds.holds(self._run(way.evaluation, inputs), got).sum())

        if error_class is ErrorClass.ROUNDED_STEPS:
            return max(self._ways_of(error_class), key=count_inside).framework
        if error_class is ErrorClass.ROUNDED_CONSTANT and self._bound_call.call.divisor:
            # PyTorch rounds one constant too: the count by which it divides a loss.
            return "PyTorch and JAX"
        return _USUAL_IN.get(error_class)

    def _ways_of(self, error_class: ErrorClass) -> list[_Way]:
        return [way for way in self._ways if way.error_class is error_class]

    def _run(self, evaluation: Evaluation, inputs: Gathered) -> Array:
        if evaluation not in self._plans:
            loop = self._bound_call.loop
            is_sampled = loop.count < _TABULATED_FROM
            self._plans[evaluation] = loop.plan([evaluation], is_sampled=is_sampled)
        return self._plans[evaluation].on(inputs)[0]

    def _is_moderate(self, error_class: ErrorClass, inputs: Gathered, got: Array) -> Array | bool:
        """A mask of the values whose error is small enough for a framework's formula to excuse.

        In a softmax or a norm, the range of such a formula can be so wide that it holds any value.
        """
        rows, exact, call = self._bound_call.rows, self._bound_call.exact, self._bound_call.call
        # In a gradient or a user's formula a whole row may cancel, in the frameworks too.
        may_cancel = call.variant.backward or call.op.family is not Family.REDUCTION
        if error_class < ErrorClass.F32_FORMULA or not rows or rows.gives_one_per_row or may_cancel:
            return True
        row_peak = replace(exact, root=apply("amax", apply("abs", exact.root)))
        # An f32 output is given as much as an f16 one.
        share = thresholds.MAX_ROW_EPSILONS * max(self._bound_call.fmt.epsilon, F16.epsilon)
        wanted = self._run(exact, inputs)
        is_gross = np.abs(got - wanted) > share * self._run(row_peak, inputs)
        if error_class < ErrorClass.ROUNDED_STEPS:
            # What overflows in f32 becomes 0, inf or NaN in the frameworks too.
            return np.where(is_gross, (got == 0) | ~np.isfinite(got), True)
        return np.where(is_gross, False, np.isfinite(got) | ~np.isfinite(wanted))

    def _may_be_anything(self, inputs: Gathered) -> Array | bool:
        """A mask of the gradients at an input of NaN, on which the frameworks disagree."""
        call = self._bound_call.call
        if not call.variant.backward:
            return False
        first = replace(self._bound_call.exact, root=name(call.inputs[0].name))
        return np.isnan(self._run(first, inputs))
