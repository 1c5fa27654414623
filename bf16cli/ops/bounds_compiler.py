"""Compiles a formula to an interval that holds every value that a correct kernel can give."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from bf16cli.formats.arrays import Array, spacing
from bf16cli.formats.elements import find_format
from bf16cli.ops import bounds, catalogue, thresholds
from bf16cli.ops.bounds import UNIT, Bounds
from bf16cli.ops.chains import has_rows
from bf16cli.ops.compiler import (
    Compiler,
    Policy,
    RoundingModel,
    Step,
    computed,
    operands_of,
    total_step,
)
from bf16cli.ops.expression import Node
from bf16cli.ops.parser import CASTS, LOSS_TOTALS, ROW_FUNCTIONS, parse
from bf16cli.ops.primitives import PRIMITIVES

_CORRECTLY_ROUNDED = ("add", "sub", "mul", "sqrt")
# A sum that overflows where the result would fit is a fault, whoever does it.
_SUMS = ("sum", "block_sum", *LOSS_TOTALS)
_EXACT = ("round", "floor", "ceil", "finite")
_SMALLEST_F32 = 2.0**-149
# To add the smallest f32 value to a larger number than this changes nothing, even in f64.
_FAR_FROM_SUBNORMAL = _SMALLEST_F32 * 2.0**54


def _input_bounds(values: Array, uncertainty: float, policy: Policy) -> Bounds:
    """An input that was read from text is an interval where it has fewer digits than the format."""
    point = bounds.spanning([values])
    if uncertainty:
        point = bounds.widened(
            point, 2 * uncertainty * (spacing(values, policy.fmt) < 2 * uncertainty)
        )
    return (
        bounds.within_f32(point, flushes=True)
        if policy.rounding_model >= RoundingModel.FLUSH
        else point
    )


def _approximation_error(function: str, result: Bounds) -> Array | float:
    """What a GPU's special-function unit errs beyond any f32 function.

    Its ex2 and rcp are within what is allowed to every exp and every division.
    """
    if function == "log":
        return thresholds.APPROXIMATE_LOG_ERROR
    if function != "tanh":
        return 0.0
    least, most = (pick(np.abs(result.low), np.abs(result.high)) for pick in (np.fmin, np.fmax))
    near_one = thresholds.APPROXIMATE_TANH_TAIL * np.sqrt(1 - least**2)
    error: Array = thresholds.APPROXIMATE_TANH_ERROR * np.fmin(most, near_one)
    return error


def _inexactly(function: str, policy: Policy, *operands: Bounds) -> Bounds:
    """The bounds of one operation in f32, with its own error."""
    rounding_model = policy.rounding_model
    has_f32_range = rounding_model >= RoundingModel.RANGE
    if function == "exp":
        operands = (
            bounds.with_relative_error(operands[0], thresholds.EXP_ARGUMENT_ROUNDINGS * UNIT),
        )
    result = bounds.applied(function, *operands)
    if function in _CORRECTLY_ROUNDED:
        result = bounds.with_f32_rounding(result)
    elif function == "div":
        result = bounds.with_relative_error(result, thresholds.DIVISION_ROUNDINGS * UNIT)
    else:
        relative = thresholds.FUNCTION_ROUNDINGS * UNIT
        absolute: Array | float = 0.0
        if function == "erf" and has_f32_range:
            # PyTorch and oneDNN take erf as 1 minus a product, so its error does not shrink near 0.
            absolute = relative
        elif function == "exp" and has_f32_range and not result.least > _FAR_FROM_SUBNORMAL:
            # A subnormal result may be one ULP off, which a later factor can magnify.
            absolute = _SMALLEST_F32 * (result.low > _SMALLEST_F32)
        elif policy.approximates and has_f32_range:
            absolute = _approximation_error(function, result)
        result = bounds.with_relative_error(result, relative)
        result = bounds.widened(result, absolute) if np.any(absolute) else result
    flushes = rounding_model >= RoundingModel.FLUSH
    return bounds.within_f32(result, flushes) if has_f32_range else result


def _summed(count: Array, low: Array, high: Array, squares: Array) -> Bounds:
    """Each of n additions errs by a rounding of a partial sum, and those errors add at random.

    In any ordinary order a partial sum is within the total plus a few times the terms' norm.
    """
    total = bounds.spanning([low, high], np.isnan(squares))
    noise, norm = UNIT * np.sqrt(count), np.sqrt(np.nan_to_num(squares))
    relative = UNIT + noise * thresholds.PARTIAL_SUM_OF_TOTAL
    return bounds.widened(total, thresholds.PARTIAL_SUM_NORMS * noise * norm, relative)


def _in_blocks(epsilon: float, total: Bounds, squares: Array) -> Bounds:
    """The bounds of a sum that is added up in a tree in a narrow format, from the f32 sum's."""
    norm = np.sqrt(np.nan_to_num(squares))
    relative = thresholds.BLOCK_SUM_EPSILONS_OF_TOTAL * epsilon
    return bounds.widened(total, thresholds.BLOCK_SUM_EPSILONS_OF_NORM * epsilon * norm, relative)


def _as_noise(low: Array, high: Array, unrounded: Bounds, squared_widths: Array) -> Bounds:
    """The bounds of a sum whose terms are each rounded on their own, given its worst case.

    A term's bounds span its exact and its rounded value, so twice the shift of their middle is what
    the roundings add up to. Other roundings of that size add as a random walk around that.
    """
    shift = low + high - unrounded.low - unrounded.high
    walk = thresholds.ROUNDED_TERM_NORMS * np.sqrt(squared_widths)
    least = np.fmax(low, unrounded.low + np.minimum(shift, 0) - walk)
    most = np.fmin(high, unrounded.high + np.maximum(shift, 0) + walk)
    is_finite = np.isfinite(shift)
    return bounds.spanning([np.where(is_finite, least, low), np.where(is_finite, most, high)])


def _squares(terms: Bounds) -> Array:
    """The terms' squares, with NaN where a term may be that."""
    squares: Array = np.square(terms.high)
    return squares if terms.nan is None else np.where(terms.nan, np.nan, squares)


def _or_cascaded(wide: Bounds, low: Array, high: Array) -> Bounds:
    """Rounded addition is monotonic, so the cascades of the ends bound every cascade."""
    either = bounds.union(wide, bounds.spanning([low, high]))
    return bounds.where(np.isfinite(low - high), either, wide)


class BoundsCompiler:
    """Like `Compiler`, but each step gives `Bounds`."""

    def __init__(
        self, policy: Policy, scope: Mapping[str, Step], parameters: Mapping[str, float], count: int
    ) -> None:
        """The steps in `scope` must give bounds too."""
        self._policy, self._parameters, self._count = policy, parameters, count
        constants = {name: _constant(value, policy) for name, value in parameters.items()}
        self._scope = {**constants, **scope}
        # The plain values of the inputs whose bounds are points, which are far quicker to add up.
        self._points: dict[Step, Step] = {}
        self._steps: dict[tuple[Node, bool], Step] = {}

    @classmethod
    def of(
        cls,
        policy: Policy,
        inputs: Mapping[str, tuple[Step, float]],
        parameters: Mapping[str, float],
        count: int,
    ) -> "BoundsCompiler":
        """Each input comes with how far its true values may lie from the given ones.

        An input with the name "f32(x)" is x before its cast.
        """
        scope = {
            name: computed(
                partial(_input_bounds, uncertainty=uncertainty, policy=policy), step, cost=3
            )
            for name, (step, uncertainty) in inputs.items()
        }
        compiler = cls(policy, scope, parameters, count)
        for name, (step, uncertainty) in inputs.items():
            if not uncertainty and policy.rounding_model < RoundingModel.FLUSH:
                compiler._points[scope[name]] = computed(lambda v: v.astype(np.float64), step)
        return compiler

    def result(self, node: Node) -> Step:
        """The bounds of the stored result, packed into one array."""
        policy = self._policy
        value = self._step(node, policy.rounding_model >= RoundingModel.STEPS)
        return computed(lambda b: bounds.rounded(b, policy.fmt, policy.rounding).packed(), value)

    def _step(self, node: Node, rounds: bool) -> Step:
        if (node, rounds) not in self._steps:
            self._steps[node, rounds] = self._build(node, rounds)
        return self._steps[node, rounds]

    def _build(self, node: Node, rounds: bool) -> Step:
        function, policy = node.function, self._policy
        if function == "name":
            count = bounds.spanning([np.array([float(self._count)])])
            return self._scope.get(node.text) or Step(constant=count)
        if function == "literal":
            return _constant(float(node.text), policy)
        if function == "exact":
            return self._exact(node.args[0])
        if function == "f32":
            return self._scope.get(f"f32({node.args[0].text})") or self._step(node.args[0], False)
        if function in CASTS:
            inner, fmt = self._step(node.args[0], rounds), find_format(function) or policy.fmt
            is_taken = policy.rounding_model >= RoundingModel.STORES
            may_overflow = node.args[0].function not in _SUMS
            stored = partial(bounds.perhaps_rounded, fmt=fmt, may_overflow=may_overflow)
            return computed(stored, inner) if is_taken else inner
        if function in (*ROW_FUNCTIONS, *LOSS_TOTALS):
            step = self._total(function, node.args[0], rounds)
        elif function in PRIMITIVES and (function != "pow" or len(node.args) == 2):
            operands = [self._step(arg, rounds) for arg in node.args]
            if PRIMITIVES[function].is_exact or function in _EXACT:
                return computed(partial(bounds.applied, function), *operands, cost=5)
            step = computed(partial(_inexactly, function, policy), *operands, cost=20)
        else:
            step = self._call(node, rounds)
        narrow = partial(bounds.perhaps_rounded, fmt=policy.fmt, may_overflow=function not in _SUMS)
        # A quotient of two numbers, such as a gradient over a count, is a constant too.
        is_constant = (
            function == "div"
            and not step.needs
            and policy.rounding_model >= RoundingModel.CONSTANTS
        )
        return computed(narrow, step, cost=10) if rounds or is_constant else step

    def _exact(self, node: Node) -> Step:
        """A constant that is worked out from the parameters beforehand, such as 1/alpha."""
        scope = {name: Step(constant=np.array([value])) for name, value in self._parameters.items()}
        value = (
            Compiler(replace(self._policy, rounding_model=RoundingModel.NONE), scope)
            .value(node)
            .constant
        )
        assert value is not None
        return _constant(value.item(), self._policy)

    @cached_property
    def _without_roundings(self) -> "BoundsCompiler":
        policy = replace(self._policy, rounding_model=RoundingModel.CONSTANTS)
        return BoundsCompiler(policy, self._scope, self._parameters, self._count)

    def _total(self, function: str, node: Node, rounds: bool) -> Step:
        terms = self._step(node, rounds)

        def total_of(part: Callable[[Bounds], Array]) -> Step:
            return total_step(function, computed(part, terms), self._policy)

        if point := self._points.get(terms):
            low = high = total_step(function, point, self._policy)
            squares = total_step(function, computed(np.square, point), self._policy)
        else:
            low, high = total_of(lambda b: b.low), total_of(lambda b: b.high)
            squares = total_of(_squares)
        if function == "cascade":
            wide = self._total("total", node, rounds)
            is_taken = self._policy.rounding_model >= RoundingModel.STORES
            return computed(_or_cascaded, wide, low, high) if is_taken else wide
        if function == "amax":
            return computed(lambda *ends: bounds.spanning(ends), low, high)
        # Terms that share a value of their row, such as its log-sum-exp, share its error too.
        are_independent = function in ROW_FUNCTIONS and not has_rows(node)
        if self._policy.rounding_model >= RoundingModel.STORES and are_independent and not point:
            widths = total_of(lambda b: np.square(b.high - b.low))
            unrounded = self._without_roundings._total(function, node, rounds=False)
            ends = computed(_as_noise, low, high, unrounded, widths)
            low, high = computed(lambda b: b.low, ends), computed(lambda b: b.high, ends)
        count = Step(constant=np.array(self._count))
        count = total_of(lambda b: np.ones(b.shape)) if function == "total" else count
        total = computed(_summed, count, low, high, squares)
        rounding_model = self._policy.rounding_model
        if function == "block_sum" and rounding_model >= RoundingModel.STEPS:
            total = computed(partial(_in_blocks, self._policy.fmt.epsilon), total, squares)
        elif (narrow := self._policy.tree_accumulator) and rounding_model >= RoundingModel.STORES:
            total = computed(partial(_in_blocks, narrow.epsilon), total, squares)
        in_range = partial(bounds.within_f32, flushes=rounding_model >= RoundingModel.FLUSH)
        return computed(in_range, total) if rounding_model >= RoundingModel.RANGE else total

    def _call(self, node: Node, rounds: bool) -> Step:
        op = catalogue.lookup(node.function, len(node.args))
        names = [*(i.name for i in op.inputs), *op.parameters]
        operands = (self._step(operand, rounds) for operand in operands_of(node))
        callee = BoundsCompiler(
            self._policy, dict(zip(names, operands, strict=True)), {}, self._count
        )
        accurate = (
            op.forward.accurate if self._policy.rounding_model is RoundingModel.NOISE else None
        )
        return callee._step(parse(accurate or op.forward.usual).root, rounds=False)


def _constant(value: float, policy: Policy) -> Step:
    values = np.array([value])
    point = bounds.spanning([values, values.astype(np.float32)])
    is_rounded = policy.rounding_model >= RoundingModel.CONSTANTS and not policy.wide_literals
    return Step(constant=bounds.perhaps_rounded(point, policy.fmt, False) if is_rounded else point)
