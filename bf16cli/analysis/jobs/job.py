"""A job is inputs that can be cut into batches; a recipe is one way to compute on them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from bf16cli.formats.arrays import Array, round_array
from bf16cli.formats.elements import Format
from bf16cli.formats.rounding import Rounding
from bf16cli.ops.accumulators import Stall
from bf16cli.ops.compiler import Compiler, Policy, Step, computed
from bf16cli.ops.expression import Node
from bf16cli.ops.parser import parse
from bf16cli.ops.records import Compute, Form, Total
from bf16cli.tensors.tensor import Span, Tensor


@dataclass(frozen=True)
class Recipe:
    root: Node
    policy: Policy
    # How the inputs are cast to the format. None leaves them as given.
    input_rounding: Rounding | None
    totals: tuple[Total, ...] = ()
    parameters: tuple[tuple[str, float], ...] = ()
    # Whether the result is rounded to the format, or left in the policy's own type.
    stored: bool = True
    # An unstored result ends as f32, which is all that error measures need.
    as_f32: bool = False
    # The format of a narrow accumulator. None is the policy's own type.
    accumulator: Format | None = None

    def compile(self, compiler: Compiler) -> Step:
        if self.stored:
            return compiler.result(self.root)
        value = compiler.value(self.root)
        return computed(lambda v: v.astype(np.float32), value) if self.as_f32 else value

    def written_as(self, form: Form) -> "Recipe":
        return replace(self, root=parse(form.formula).root, totals=form.totals)

    def computed(self, compute: Compute, **changes: bool | int | Rounding) -> "Recipe":
        return replace(self, policy=replace(self.policy, compute=compute, **changes))  # type: ignore[arg-type]


@dataclass
class Batch:
    """Consecutive results. An input is an array of their length, or of one value."""

    start: int
    # The span that, streamed again, yields this batch.
    span: Span
    inputs: Mapping[str, Array]
    # The inputs as cast for the first recipe that casts them.
    rounded: Mapping[str, Array]
    outputs: list[Array]
    stalls: list[tuple[int, Stall]] = field(default_factory=list)


Stream = Callable[[Span], Iterator[Batch]]


class Job(ABC):
    fmt: Format
    tensors: Mapping[str, Tensor]
    # Of the first input.
    shape: tuple[int, ...]
    has_shape: bool
    result_shape: tuple[int, ...]

    @abstractmethod
    def tasks(self) -> list[Span]:
        """The spans into which the work is cut."""

    @abstractmethod
    def stream(self, recipes: Sequence[Recipe]) -> Stream:
        """Compiles the recipes. Each batch then has one output for each."""

    @property
    def result_count(self) -> int:
        return math.prod(self.result_shape)

    @property
    def rows(self) -> int:
        """How many totals of each kind it takes."""
        return 1

    def index(self, position: int) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(position, self.result_shape)))

    def in_batch_order(self, results: Tensor) -> Tensor:
        return results

    def in_result_order(self, batches: Tensor) -> Tensor:
        return replace(batches, shape=self.result_shape)

    def cast(self, name: str, values: Array, rounding: Rounding | None) -> Array:
        if rounding is None or (self.tensors[name].element.fmt is self.fmt and not rounding.ftz):
            return values
        return round_array(values, self.fmt, rounding)


def constants(recipe: Recipe, count: int) -> dict[str, Step]:
    """The op's parameters, which stay f32, and the count `n`."""
    with np.errstate(over="ignore"):
        steps = {name: Step(constant=np.array([v], np.float32)) for name, v in recipe.parameters}
    return {"n": Step(constant=np.array([count], np.float64)), **steps}
