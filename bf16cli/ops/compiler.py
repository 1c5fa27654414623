"""Turns a formula into a graph of array steps, with the roundings that a policy asks for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import partial
from typing import Any

import numpy as np

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array, round_array
from bf16cli.formats.elements import INTEGER_FORMATS, Format, find_format
from bf16cli.formats.rounding import NEAREST, Rounding
from bf16cli.ops import catalogue
from bf16cli.ops.expression import Node, apply
from bf16cli.ops.op import Compute
from bf16cli.ops.parser import CASTS, LOSS_TOTALS, ROW_FUNCTIONS, parse
from bf16cli.ops.primitives import PRIMITIVES, through_f64

# The run-time values that hold each element's position and each row's, for stochastic rounding.
POSITION, ROW = "@position", "@row"


class RoundingModel(IntEnum):
    """The roundings that a formula's bounds allow for. Each model includes those before it."""

    # A plain value is wanted, and no bounds.
    NONE = 0
    # Each step errs as in f32.
    NOISE = 1
    # It also has f32's range.
    RANGE = 2
    # Subnormals may be flushed to zero.
    FLUSH = 3
    # Constants may be rounded to the format.
    CONSTANTS = 4
    # So may the value of each store(...).
    STORES = 5
    # So may every step.
    STEPS = 6


@fast_dataclass
class Policy:
    """Where a compiled formula rounds, and how."""

    fmt: Format
    compute: Compute
    rounding: Rounding = NEAREST
    # PyTorch keeps a scalar factor or divisor in f32, where MindSpore rounds it.
    wide_factors: bool = False
    wide_literals: bool = False
    rounding_model: RoundingModel = RoundingModel.NONE
    # Replaces `rounding` for the result alone.
    last_rounding: Rounding | None = None
    # The format of a narrow accumulator. None is the policy's own type.
    accumulator: Format | None = None
    # A running sum in that accumulator is a tree on each block of this length. None is a loop.
    scan_block: int | None = None
    # These two widen the bounds: for a GPU's tanh and log, and for sums in a tree in this format.
    approximates: bool = False
    tree_accumulator: Format | None = None

    @property
    def dtype(self) -> type[np.floating]:
        return np.float64 if self.compute is Compute.IDEAL else np.float32


@fast_dataclass
class Total:
    """One of ROW_FUNCTIONS or LOSS_TOTALS, under a policy."""

    function: str
    policy: Policy
    # Its place among the formula's sums, so that each takes stochastic draws of its own.
    number: int


@fast_dataclass(eq=False)
class Step:
    """An array that is computed from `args`, or else given by `name`, or else `constant`.

    The inner steps of a `BoundsCompiler` give `Bounds` in place of an array.
    """

    run: Callable[..., Any] | None = None
    args: tuple["Step", ...] = ()
    name: str | None = None
    constant: Any = None
    # Every value is one of the format's.
    narrow: bool = False
    # The given arrays that it depends on, and the rough time to compute it from them.
    needs: frozenset[str] = frozenset()
    cost: int = 0
    # `run` returns a new array, never one of its operands.
    is_fresh: bool = False
    # It stands in for `run` where a step needs whole rows.
    total: Total | None = None
    per_row: bool = False


def given(name: str, narrow: bool) -> Step:
    return Step(name=name, narrow=narrow, needs=frozenset([name]), per_row=name == ROW)


def computed(
    run: Callable[..., Any],
    *args: Step,
    narrow: bool = False,
    cost: int = 1,
    is_fresh: bool = False,
) -> Step:
    needs = frozenset[str]().union(*(arg.needs for arg in args))
    if not needs:
        return Step(constant=run(*(arg.constant for arg in args)), narrow=narrow)
    cost = min(1000, cost + sum(arg.cost for arg in args))
    is_fresh = is_fresh or isinstance(run, np.ufunc)
    per_row = all(arg.per_row or not arg.needs for arg in args)
    return Step(run, args, None, None, narrow, needs, cost, is_fresh, per_row=per_row)


def total_step(function: str, terms: Step, policy: Policy, number: int = 0) -> Step:
    return Step(
        args=(terms,),
        narrow=terms.narrow and function == "amax",
        needs=terms.needs | {ROW},
        total=Total(function, policy, number),
        per_row=function != "cumsum",
    )


@dataclass
class Compiler:
    policy: Policy
    # What each name stands for, and what it stands for as `f32(name)` if that differs.
    scope: Mapping[str, Step]
    unrounded: Mapping[str, Step] = field(default_factory=dict)
    # What `n` stands for, unless the scope says otherwise.
    count: int = 1
    # Each rounding takes a stream of draws of its own, from this one up.
    stream: int = 1
    steps: dict[tuple[Node, bool], Step] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.scope = {name: self._widened(step) for name, step in self.scope.items()}
        self.unrounded = {name: self._widened(step) for name, step in self.unrounded.items()}

    def _widened(self, step: Step) -> Step:
        dtype = self.policy.dtype
        return computed(lambda v: v.astype(dtype, copy=False), step, narrow=step.narrow, cost=0)

    def value(self, node: Node) -> Step:
        """The node's value, before any rounding that only a stored result gets."""
        return self._step(node, self.policy.compute is Compute.STEPWISE)

    def result(self, node: Node) -> Step:
        step = self.value(node)
        fmt, rounding = self.policy.fmt, self.policy.rounding
        if last := self.policy.last_rounding:
            # In a stepwise formula, the last step is a rounding already.
            is_rounded = isinstance(step.run, partial) and step.run.func is round_array
            unrounded = step.args[0] if is_rounded else step
            return computed(partial(round_array, fmt=fmt, rounding=last), unrounded)
        if step.narrow and not rounding.ftz and self.policy.dtype is np.float32:
            return step
        return self._rounded(step, fmt, stream=0)

    def _rounded(self, step: Step, fmt: Format, stream: int | None = None) -> Step:
        rounding, narrow = self.policy.rounding, fmt is self.policy.fmt
        if not rounding.is_random:
            return computed(
                partial(round_array, fmt=fmt, rounding=rounding),
                step,
                narrow=narrow,
                cost=3,
                is_fresh=True,
            )
        self.stream += 1
        chosen = self.stream if stream is None else stream

        def run(values: Array, position: Array) -> Array:
            expanded = np.broadcast_to(values, position.shape)
            return round_array(expanded, fmt, rounding, int(position.flat[0]), chosen)

        return computed(run, step, given(ROW if step.per_row else POSITION, False), narrow=narrow)

    def _step(self, node: Node, rounds: bool) -> Step:
        if (node, rounds) not in self.steps:
            self.steps[node, rounds] = self._build(node, rounds)
        return self.steps[node, rounds]

    def _build(self, node: Node, rounds: bool) -> Step:
        function, args = node.function, node.args
        if function == "name":
            return self.scope.get(node.text) or self._literal(self.count, rounds=False)
        if function == "literal":
            return self._literal(float(node.text), rounds and not self.policy.wide_literals)
        if function in ("f32", "exact"):
            is_kept = args[0].function == "name" and args[0].text in self.unrounded
            return self.unrounded[args[0].text] if is_kept else self._step(args[0], False)
        if function == "unrounded":
            # Its operands are rounded as usual, but its own result is not.
            return self._applied(args[0], rounds, in_parts=False)
        if function in CASTS:
            inner = self._step(args[0], rounds)
            is_reference = self.policy.compute is Compute.IDEAL
            target = find_format(function) or self.policy.fmt
            return inner if is_reference else self._rounded(inner, target)
        step = self._applied(node, rounds, in_parts=rounds)
        return self._rounded(step, self.policy.fmt) if rounds and not step.narrow else step

    def _applied(self, node: Node, rounds: bool, in_parts: bool) -> Step:
        function, args = node.function, node.args
        if function == "where" and (test := self._step(args[0], rounds).constant) is not None:
            return self._step(args[1] if test.item() else args[2], rounds)
        if function in LOSS_TOTALS:
            # The accumulator of a reduced loss is that of its total.
            rows = replace(self, policy=replace(self.policy, accumulator=None), steps={})
            terms, self.stream = rows._step(args[0], rounds), rows.stream
            return total_step(function, terms, self.policy)
        if function in ROW_FUNCTIONS:
            terms = self._step(args[0], rounds)
            sums = [s for s in self.steps.values() if s.total and s.total.function != "amax"]
            return total_step(function, terms, self.policy, len(sums))
        if function in PRIMITIVES and (function != "pow" or len(args) == 2):
            return self._primitive(node, rounds)
        return self._call(node, rounds, in_parts)

    def _literal(self, value: float, rounds: bool) -> Step:
        values = np.array([value], np.float64)
        if rounds:
            values = round_array(values, self.policy.fmt, self.policy.rounding.for_inputs())
        return Step(constant=values.astype(self.policy.dtype), narrow=rounds)

    def _primitive(self, node: Node, rounds: bool) -> Step:
        primitive = PRIMITIVES[node.function]
        is_product = self.policy.wide_factors and node.function in ("mul", "div")
        args = [
            self._step(arg, rounds and not (is_product and arg.function == "literal"))
            for arg in node.args
        ]
        # Negation leaves an integer format's range, so there nothing is exact.
        narrow = primitive.is_exact and all(arg.narrow for arg in args)
        narrow = narrow and self.policy.fmt not in INTEGER_FORMATS
        run = primitive.run
        if primitive.needs_f64 and self.policy.dtype is np.float32:
            run = primitive.in_f32 or through_f64(run)
        return computed(run, *args, narrow=narrow, cost=primitive.cost, is_fresh=True)

    def _call(self, node: Node, rounds: bool, in_parts: bool) -> Step:
        """Another op counts as one step. Its formula is not rounded, except where PyTorch's is."""
        op = catalogue.lookup(node.function, len(node.args))
        names = [*(i.name for i in op.inputs), *op.parameters]
        operands = (self._step(operand, rounds) for operand in operands_of(node))
        callee = Compiler(self.policy, dict(zip(names, operands, strict=True)), count=self.count)
        form = op.forward.accurate if self.policy.compute is Compute.IDEAL else None
        form = op.forward.partly_rounded if in_parts else form
        callee.stream = self.stream
        step = callee._step(parse(form or op.forward.usual).root, rounds=False)
        self.stream = callee.stream
        return step


def operands_of(node: Node) -> tuple[Node, ...]:
    """A call's arguments, with f32(...) around an op's parameters and its uncast inputs."""
    op = catalogue.find(node.function, len(node.args))
    is_cast = [i.is_cast for i in op.inputs] + [False] * len(op.parameters) if op else None
    return tuple(
        arg if not is_cast or is_cast[n] else apply("f32", arg) for n, arg in enumerate(node.args)
    )
