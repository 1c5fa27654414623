"""The parts of the formula engine.

A `Loop` holds paired inputs and cuts them into batches. An `Evaluation` is one way to compute a
formula on them. A `Plan` is some evaluations, compiled for a loop.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import field, replace
from enum import Enum, auto
from typing import Any

import numpy as np

from bf16cli.errors import InputError
from bf16cli.fast_dataclass import fast_dataclass, mutable_dataclass
from bf16cli.formats.arrays import Array, round_array
from bf16cli.formats.elements import F32, Format
from bf16cli.formats.printing import brief
from bf16cli.formats.rounding import Rounding
from bf16cli.ops.accumulators import Stall
from bf16cli.ops.bounds_compiler import BoundsCompiler
from bf16cli.ops.compiler import Compiler, Policy, Step, computed, given
from bf16cli.ops.expression import Node
from bf16cli.ops.op import Input
from bf16cli.ops.program import TableKey, narrow_key
from bf16cli.stats.sums import largest
from bf16cli.tensors.order import Order
from bf16cli.tensors.tensor import CHUNK, Span, Tensor
from bf16cli.text import index_text

# Under this many elements, building a table costs more than it saves.
TABLE_THRESHOLD = 2 * CHUNK


class Ending(Enum):
    """What becomes of a formula's value."""

    # Rounded to the output's format.
    STORED = auto()
    # Left in the policy's own type.
    RAW = auto()
    # f32 is all that error measures need, and is twice as quick.
    F32 = auto()
    # The same, except where f32 would turn a result of finite inputs into zero or infinity.
    F32_IF_HELD = auto()


def _f32_if_held(values: Array, *inputs: Array) -> Array:
    try:
        with np.errstate(over="raise", under="raise"):
            return values.astype(np.float32)
    except FloatingPointError:
        narrow, size = values.astype(np.float32), np.abs(values)
        is_held = (size >= F32.min_normal) & (size <= F32.max_value)
        for operand in inputs:
            is_held = is_held | ~np.isfinite(operand)
        return np.where(is_held, narrow, values)


@fast_dataclass
class Evaluation:
    root: Node
    policy: Policy
    # How the inputs are cast to the format. None leaves them as given.
    input_rounding: Rounding | None
    parameters: tuple[tuple[str, float], ...] = ()
    ending: Ending = Ending.STORED

    def under(self, **policy: Any) -> "Evaluation":
        """The same with those fields of its policy changed."""
        return replace(self, policy=replace(self.policy, **policy))


@mutable_dataclass
class Batch:
    """Consecutive results. An input is an array of their length, or of one value."""

    start: int
    inputs: Mapping[str, Array]
    # The inputs as cast for the first evaluation that casts them.
    rounded: Mapping[str, Array]
    outputs: list[Array]
    stalls: list[Stall] = field(default_factory=list)


@fast_dataclass
class Gathered:
    """Some results' positions, with the inputs that they need if those are few enough to hold."""

    positions: Array
    inputs: dict[str, Array] | None


@fast_dataclass
class Loop(ABC):
    fmt: Format
    signature: tuple[Input, ...]
    # In batch order, each a scalar or of the common shape.
    tensors: Mapping[str, Tensor]
    shape: tuple[int, ...]
    has_shape: bool
    result_shape: tuple[int, ...]
    # What `n` stands for in a formula.
    length: int

    @abstractmethod
    def tasks(self) -> list[Span]:
        """The spans into which the work is cut."""

    @abstractmethod
    def plan(self, evaluations: Sequence[Evaluation], is_sampled: bool = False) -> "Plan":
        """`is_sampled` says that it will run on few of the elements."""

    @abstractmethod
    def gather(self, positions: Array) -> Gathered: ...

    @abstractmethod
    def narrowed(self, gathered: Gathered, chosen: Array) -> Gathered:
        """Some of the gathered results, by their places among its positions."""

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def result_count(self) -> int:
        return math.prod(self.result_shape)

    @property
    def input_order(self) -> Order:
        return Order.plain(self.shape)

    @property
    def order(self) -> Order:
        """How batches run through the results."""
        return Order.plain(self.result_shape)

    @property
    def axis_name(self) -> str:
        """The x axis of a plot: the first input that has a value for each result."""
        names = (name for name, t in self.tensors.items() if t.count == self.result_count)
        return next(names, "reference")


class Plan(ABC):
    """Evaluations, compiled for a loop. Each gives one output."""

    def __init__(self, loop: Loop, evaluations: Sequence[Evaluation], is_sampled: bool) -> None:
        self.loop, self._is_sampled = loop, is_sampled
        self._casts = list(dict.fromkeys(r.input_rounding for r in evaluations if r.input_rounding))
        self.varying = [i for i in loop.signature if loop.tensors[i.name].count > 1]
        self._scalars: dict[str, Array] = {}
        for scalar in (i for i in loop.signature if i not in self.varying):
            self._scalars |= self.prepared(scalar, loop.tensors[scalar.name].values(0, 1), 0)
        self.outputs = self.compiled(evaluations)

    def compiled(self, evaluations: Sequence[Evaluation]) -> list[Step]:
        compilers: dict[Evaluation, Compiler] = {}
        outputs = []
        for evaluation in evaluations:
            if evaluation.policy.rounding_model:
                outputs.append(self._bounds(evaluation))
                continue
            # Evaluations that differ only in their root share their steps.
            key = replace(evaluation, root=evaluations[0].root, ending=Ending.STORED)
            compilers[key] = compilers.get(key) or self._compiler(evaluation)
            outputs.append(self._ended(evaluation, compilers[key]))
        return outputs

    @abstractmethod
    def batches(self, span: Span) -> Iterator[Batch]: ...

    @abstractmethod
    def on(self, gathered: Gathered) -> list[Array]:
        """The outputs at the gathered positions. No evaluation may round stochastically."""

    def _key(self, operand: Input, rounding: Rounding | None) -> str:
        """What the steps call an input that is cast so."""
        if rounding is None or not operand.is_cast:
            return operand.name
        return f"{operand.name}@{self._casts.index(rounding)}"

    def _inputs(self, rounding: Rounding | None) -> dict[str, Step]:
        steps = {}
        for operand in self.loop.signature:
            key = self._key(operand, rounding)
            narrow, scalar = key != operand.name, self._scalars.get(key)
            steps[operand.name] = (
                given(key, narrow) if scalar is None else Step(constant=scalar, narrow=narrow)
            )
        return steps

    def _compiler(self, evaluation: Evaluation) -> Compiler:
        scope = {
            name: Step(constant=np.array([v], np.float64)) for name, v in evaluation.parameters
        }
        scope |= self._inputs(evaluation.input_rounding)
        return Compiler(evaluation.policy, scope, self._inputs(None), self.loop.length)

    def _bounds(self, evaluation: Evaluation) -> Step:
        steps, loop = self._inputs(evaluation.input_rounding), self.loop
        whole = {f"f32({name})": (step, 0.0) for name, step in self._inputs(None).items()}
        inputs = whole | {
            name: (step, loop.tensors[name].uncertainty) for name, step in steps.items()
        }
        compiler = BoundsCompiler.of(
            evaluation.policy, inputs, dict(evaluation.parameters), loop.length
        )
        return compiler.result(evaluation.root)

    def _ended(self, evaluation: Evaluation, compiler: Compiler) -> Step:
        if evaluation.ending is Ending.STORED:
            return compiler.result(evaluation.root)
        value = compiler.value(evaluation.root)
        if evaluation.ending is Ending.F32:
            return computed(lambda values: values.astype(np.float32), value)
        if evaluation.ending is Ending.F32_IF_HELD:
            inputs = () if value.per_row else compiler.scope.values()
            return computed(_f32_if_held, value, *inputs)
        return value

    def table_keys(self) -> list[TableKey]:
        """The narrow inputs by which costly steps are worth looking up."""
        fmt = self.loop.fmt
        can_tabulate = fmt.has_table and fmt.takes_nan
        if self._is_sampled or self.loop.count <= TABLE_THRESHOLD or not can_tabulate:
            return []
        casts = [(i, rounding) for i in self.varying if i.is_cast for rounding in self._casts]
        return [narrow_key(self._key(*cast), fmt) for cast in casts]

    def prepared(self, operand: Input, values: Array, start: int) -> dict[str, Array]:
        """Checks an input's values, and returns them as given and as cast, by the steps' names."""
        self._check_domain(operand, values, start)
        fmt, arrays = self.loop.fmt, {operand.name: values}
        is_narrow = self.loop.tensors[operand.name].element.fmt is fmt
        for rounding in self._casts if operand.is_cast else ():
            is_kept = is_narrow and not rounding.ftz and not rounding.saturate
            cast = values if is_kept else round_array(values, fmt, rounding)
            arrays[self._key(operand, rounding)] = cast
        return arrays

    def batch(self, start: int, arrays: Mapping[str, Array], outputs: list[Array]) -> Batch:
        known = {**self._scalars, **arrays}
        inputs, rounded = (
            {i.name: known[self._key(i, rounding)].ravel() for i in self.loop.signature}
            for rounding in (None, next(iter(self._casts), None))
        )
        return Batch(start, inputs, rounded, outputs)

    def _check_domain(self, operand: Input, values: Array, start: int) -> None:
        domain, values = operand.domain, values.ravel()
        if not domain or (largest(values) <= domain.high and values.min() >= domain.low):
            return
        at = int(np.argmin((values >= domain.low) & (values <= domain.high)))
        value, tensor = float(values[at]), self.loop.tensors[operand.name]
        index = index_text(self.loop.input_order.index(start + at))
        earlier = "The NaN arose earlier; look at the step that made it."
        raise InputError(
            f"{'The input' if tensor.is_literal else tensor.label} holds {brief(value)}"
            f"{f' at index {index}' * (tensor.count > 1)}, but {domain.noun} must be in"
            f" [{domain.low:g}, {domain.high:g}]."
            f" {earlier if math.isnan(value) else domain.advice(value)}"
        )
