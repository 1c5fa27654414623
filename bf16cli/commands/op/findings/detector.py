"""The base class of the detectors, and the data that they are given."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import field
from typing import ClassVar

import numpy as np

from bf16cli.commands.op.record import Alternative, Budget, Reduced
from bf16cli.fast_dataclass import fast_dataclass, mutable_dataclass
from bf16cli.formats.arrays import Array
from bf16cli.formats.printing import brief
from bf16cli.ops.accumulators import Stall
from bf16cli.reference.formula.bound_call import BoundCall
from bf16cli.report.ids import Id
from bf16cli.report.records import Errors, Finding
from bf16cli.stats.mergeable import Stats, first, merged_by
from bf16cli.stats.sums import how_many, ratio
from bf16cli.text import counted


@fast_dataclass
class Elements:
    """Some results, and what they came from. An input may be one value for all."""

    result: Array
    reference: Array
    # The right answer for the inputs as cast.
    exact: Array
    # The gradient as taken from the stored forward result, or else the result again.
    from_output: Array
    # The absolute error.
    absolute: Array
    # The inputs as given, and as cast.
    inputs: Sequence[Array]
    rounded: Sequence[Array]
    # `at` drops the last two fields. The size of the sums in each element's row, by their labels.
    sums: Mapping[str, Array] = field(default_factory=dict)
    # Which elements have a finite input that the cast makes infinite or NaN. None if none has.
    has_overflowed_input: Array | None = None

    def _columns(self) -> list[Array]:
        own = self.result, self.reference, self.exact, self.from_output, self.absolute
        return [*own, *self.inputs, *self.rounded]

    def _with_columns(self, columns: Iterable[Array]) -> "Elements":
        result, reference, exact, from_output, absolute, *rest = columns
        inputs, rounded = rest[: len(self.inputs)], rest[len(self.inputs) :]
        return Elements(result, reference, exact, from_output, absolute, inputs, rounded)

    def at(self, positions: Array) -> "Elements":
        return self._with_columns(values.take(positions, mode="clip") for values in self._columns())

    def followed_by(self, others: Sequence["Elements"]) -> "Elements":
        parts = (part._columns() for part in (self, *others))
        return self._with_columns(map(np.concatenate, zip(*parts, strict=True)))


@fast_dataclass(kw_only=True)
class Outcome:
    """The totals of a run, once all its batches are measured."""

    errors: Errors
    budget: Budget
    reduced: Reduced | None
    result_total: float
    reference_total: float
    alternatives: Mapping[str, Alternative]
    stall: Stall | None
    stalled_rows: int

    @property
    def reduced_error(self) -> float:
        """How far a reduced result is off, as a share of its reference."""
        total = self.reduced
        return ratio(abs(total.result - total.reference), abs(total.reference)) if total else 0


@fast_dataclass
class Instance:
    """One element that a message gives as its example."""

    inputs: tuple[float, ...]
    result: float
    reference: float


@mutable_dataclass
class Detector(Stats):
    """Looks for one finding.

    Most detectors define `matches`, by which the workers count elements, and `message`, which words
    the finding once from the total. One that needs only the totals defines `findings` alone.
    """

    id: ClassVar[Id]
    # Whether it is shown only the results that have lost most of their digits, which is quicker.
    sees_only_damaged: ClassVar[bool] = True
    # Whether every op has it. If not, an op asks for it in its `findings`.
    is_general: ClassVar[bool] = False
    # The ids of later findings that would only repeat it, or mislead.
    explains: ClassVar[tuple[Id, ...]] = ()

    count: int = 0
    instance: Instance | None = merged_by(first, None)

    def matches(self, elements: Elements, bound_call: BoundCall) -> Array | None:
        """A mask of the elements to count. None counts none."""
        return None

    def add(self, elements: Elements, bound_call: BoundCall) -> None:
        found = self.matches(elements, bound_call)
        if found is not None and (count := how_many(found)):
            self.count += count
            one = elements.at(np.argmax(found, keepdims=True))
            inputs = tuple(values.item() for values in one.inputs)
            self.instance = self.instance or Instance(
                inputs, one.result.item(), one.reference.item()
            )

    def min_share(self, bound_call: BoundCall) -> float:
        """The share of the results that must match before the finding is reported."""
        return 0

    def message(self, outcome: Outcome, bound_call: BoundCall) -> str:
        raise NotImplementedError

    def findings(
        self, outcome: Outcome, bound_call: BoundCall, earlier: list[Finding]
    ) -> Iterator[Finding]:
        """`earlier` holds the findings of the detectors that come before this one."""
        if self.count >= max(1, self.min_share(bound_call) * bound_call.loop.result_count):
            yield Finding(self.id, self.count, self.message(outcome, bound_call))

    def explained(self, findings: list[Finding]) -> tuple[Id, ...]:
        return self.explains if findings else ()

    def results(self, verb: str, noun: str = "result") -> str:
        """As in '1 result overflows' and '2 results overflow'."""
        return counted(self.count, f"{noun} {verb}s", f"{noun}s {verb}")

    def example(self, bound_call: BoundCall) -> str:
        assert self.instance
        named = zip(bound_call.loop.tensors, self.instance.inputs[:3], strict=False)
        inputs = ", ".join(f"{name} = {brief(value)}" for name, value in named)
        result, reference = brief(self.instance.result), brief(self.instance.reference)
        instead = f", not {reference}" if reference != result else ""
        return f"{inputs and f'at {inputs} '}it is {result}{instead}"
