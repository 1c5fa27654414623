"""The error bound of a formula: the values that a correct kernel can give for each element.

There are several ways to compute an op: its accurate form, and each framework's formula with more
or fewer roundings. Interval arithmetic gives the range of values that each way can give. A
value has the error class of the first way whose range holds it.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, cached_property

import numpy as np

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array, spacing
from bf16cli.formats.elements import F16, F32
from bf16cli.ops import bounds
from bf16cli.ops.bounds import Bounds
from bf16cli.ops.call import NarrowForm
from bf16cli.ops.compiler import RoundingModel
from bf16cli.ops.expression import Node, apply, name, rewritten, walk
from bf16cli.ops.op import Compute, Extent, Family
from bf16cli.ops.parser import CASTS
from bf16cli.reference import thresholds
from bf16cli.reference.base import ErrorClass
from bf16cli.reference.formula.bound_call import BoundCall
from bf16cli.reference.formula.loop import Evaluation, Gathered

# Once a way has been computed for this many elements, it is worth a table of all 16-bit inputs.
_TABULATED_FROM = 1 << 18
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


def _as_in_f32(node: Node) -> Node:
    """The node without what only a narrow format notices, so that equal formulas look alike."""
    if node.function == "store" and not node.args[0].is_leaf:
        return node.args[0]
    return apply("sum", *node.args) if node.function == "block_sum" else node


def _ways_to_compute(bound_call: BoundCall) -> Iterator[list[_Way]]:
    """The ways in groups, with the least serious error classes first.

    In a group, each way's range lies inside that of the way before it. So a value that is outside
    one range need not be held to the rest.
    """
    call = bound_call.call

    def way(
        error_class: ErrorClass, root: Node, model: RoundingModel, framework: str | None = None
    ) -> _Way:
        return _Way(error_class, bounded(replace(bound_call.fused, root=root), model), framework)

    yield [way(ErrorClass.NOISE, call.accurate, RoundingModel.NOISE)]
    for root in call.conventions:
        yield [way(ErrorClass.CONVENTION, root, RoundingModel.NOISE)]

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
    widest_first = _F32_MODELS[:model_count][::-1]
    for root in {rewritten(root, _as_in_f32): root for root in f32_roots}.values():
        yield [way(error_class, root, model) for error_class, model in widest_first]

    if bound_call.method.tree_accumulator:
        yield [way(ErrorClass.ROUNDED_STEPS, call.formula.root, RoundingModel.STORES)]
    has_casts = any(node.function in CASTS for node in walk(call.formula.root))
    if bound_call.fmt is not F32 or has_casts:
        for form in narrow_forms:
            model = RoundingModel.STEPS if form.rounds_each_step else RoundingModel.STORES
            yield [way(ErrorClass.ROUNDED_STEPS, form.root, model, form.system)]


class ErrorBound:
    """Classifies a kernel's values, by the first way to compute the op that can give each."""

    def __init__(self, bound_call: BoundCall) -> None:
        self._bound_call, self._plan = bound_call, cache(bound_call.loop.plan)
        self._elements_computed = Counter[tuple[Evaluation, ...]]()

    @cached_property
    def _ways(self) -> list[list[_Way]]:
        return list(_ways_to_compute(self._bound_call))

    def error_classes(self, inputs: Gathered, got: Array) -> Array:
        outside = np.full(got.size, ErrorClass.OUTSIDE)
        error_classes = np.where(self._may_be_anything(inputs), ErrorClass.CONVENTION, outside)
        ulp, loop = spacing(got, self._bound_call.fmt), self._bound_call.loop
        is_gross = cache(lambda: self._is_gross(inputs, got))

        def lower(places: Array, error_class: ErrorClass) -> None:
            error_classes[places] = np.minimum(error_classes[places], error_class)

        for ways in self._ways:
            # Each way is computed only for the elements whose class it may lower.
            left = np.flatnonzero(error_classes > ways[-1].error_class)
            for way in ways:
                if not left.size:
                    break
                values = got[left]
                interval = self._bounds(way, loop.narrowed(inputs, left))
                is_inside = bounds.holds(interval, values)
                is_near = bounds.holds(bounds.widened(interval, ulp[left]), values)
                is_near &= np.isfinite(values)
                is_framework_way = way.error_class >= ErrorClass.F32_FORMULA
                if is_framework_way and (is_inside | is_near).any() and is_gross():
                    is_excusable = ~is_gross()[way.error_class][left]
                    is_inside, is_near = is_inside & is_excusable, is_near & is_excusable
                lower(left[is_near], ErrorClass.ONE_ULP_OUTSIDE)
                left = left[is_inside]
                lower(left, way.error_class)
        return error_classes

    def ranges(self, error_class: ErrorClass, inputs: Gathered) -> list[Bounds]:
        """The ranges of each way that has this error class."""
        return [self._bounds(way, inputs) for way in self._ways_of(error_class)]

    def usual_in(self, error_class: ErrorClass, inputs: Gathered, got: Array) -> str | None:
        def count_inside(way: _Way) -> int:
            return int(bounds.holds(self._bounds(way, inputs), got).sum())

        if error_class is ErrorClass.ROUNDED_STEPS:
            return max(self._ways_of(error_class), key=count_inside).framework
        if error_class is ErrorClass.ROUNDED_CONSTANT and self._bound_call.call.divisor:
            # PyTorch rounds one constant too: the count by which it divides a loss.
            return "PyTorch and JAX"
        return _USUAL_IN.get(error_class)

    def _ways_of(self, error_class: ErrorClass) -> list[_Way]:
        return [way for ways in self._ways for way in ways if way.error_class is error_class]

    def _bounds(self, way: _Way, inputs: Gathered) -> Bounds:
        return bounds.unpacked(*self._run(inputs, way.evaluation))

    def _run(self, inputs: Gathered, *evaluations: Evaluation) -> list[Array]:
        self._elements_computed[evaluations] += inputs.positions.size
        is_sampled = self._elements_computed[evaluations] < _TABULATED_FROM
        return self._plan(evaluations, is_sampled).on(inputs)

    def _is_gross(self, inputs: Gathered, got: Array) -> dict[ErrorClass, Array]:
        """A mask of the errors that are too large for a class to excuse, for each that has some.

        In a softmax or a norm, the range of such a formula can be so wide that it holds any value.
        """
        rows, exact, call = self._bound_call.rows, self._bound_call.exact, self._bound_call.call
        # In a gradient or a user's formula a whole row may cancel, in the frameworks too.
        may_cancel = call.variant.backward or call.op.family is not Family.REDUCTION
        if not rows or rows.gives_one_per_row or may_cancel:
            return {}
        row_peak = replace(exact, root=apply("amax", apply("abs", exact.root)))
        # An f32 output is given as much as an f16 one.
        share = thresholds.MAX_ROW_EPSILONS * max(self._bound_call.fmt.epsilon, F16.epsilon)
        wanted, peaks = self._run(inputs, exact, row_peak)
        is_large, is_finite = np.abs(got - wanted) > share * peaks, np.isfinite(got)
        # What overflows in f32 becomes 0, inf or NaN in the frameworks too.
        in_f32 = dict.fromkeys(dict(_F32_MODELS), is_large & (got != 0) & is_finite)
        return in_f32 | {ErrorClass.ROUNDED_STEPS: is_large | (~is_finite & np.isfinite(wanted))}

    def _may_be_anything(self, inputs: Gathered) -> Array | bool:
        """A mask of the gradients at an input of NaN, on which the frameworks disagree."""
        call = self._bound_call.call
        if not call.variant.backward:
            return False
        first = replace(self._bound_call.exact, root=name(call.inputs[0].name))
        return np.isnan(self._run(inputs, first)[0])
