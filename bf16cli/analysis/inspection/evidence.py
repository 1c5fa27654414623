"""What the findings of an op look at, and what they report."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from bf16cli.analysis.jobs.job import Batch
from bf16cli.analysis.jobs.problem import Problem
from bf16cli.analysis.measures.deviation import Deviation
from bf16cli.analysis.measures.statistics import Sums
from bf16cli.analysis.measures.sums import how_many
from bf16cli.formats.arrays import Array
from bf16cli.formats.printing import brief


@dataclass
class Sighting:
    count: int
    # Words the finding from the sums over all batches. Workers send it, so it is no closure.
    message: Callable[[Sums], str]
    sums: dict[str, float] = field(default_factory=dict)
    min_share: float = 0.0


def _fill(template: str, sums: Sums) -> str:
    count = sums["count"]
    return template.format(n=f"{count:,}", s="s" * (count != 1), verb_s="s" * (count == 1))


def sighted(found: Array, template: str, min_share: float = 0.0) -> Sighting | None:
    """In the template, {n} is the count; {s} and {verb_s} end a noun and a verb that agree."""
    count = how_many(found)
    return Sighting(count, partial(_fill, template), min_share=min_share) if count else None


@dataclass
class Evidence:
    """One whole batch."""

    problem: Problem
    batch: Batch
    deviation: Deviation
    # The accurate form on the cast inputs.
    exact: Array
    # The gradient as taken from the stored forward result, where the op has such a one.
    from_output: Array | None
    # Which elements have an input that is not finite once it is cast, if any has.
    nonfinite_cast: Array | None

    def damaged_columns(self) -> list[Array]:
        d, batch = self.deviation, self.batch
        columns = (d.given_result, d.given_reference, self.exact, d.absolute)
        return [
            values[d.damaged] if values.size > 1 else values.repeat(d.damaged.size)
            for values in (*columns, *batch.inputs.values(), *batch.rounded.values())
        ]


@dataclass
class Damage:
    """The damaged elements of several batches."""

    problem: Problem
    result: Array
    reference: Array
    exact: Array
    absolute: Array
    inputs: Mapping[str, Array]
    rounded: Mapping[str, Array]

    @classmethod
    def of(cls, problem: Problem, batches: Sequence[list[Array]]) -> "Damage":
        result, reference, exact, absolute, *rest = map(np.concatenate, zip(*batches, strict=True))
        # A reduction to one number for each row has no inputs beside its results.
        inputs, rounded = (
            dict(zip(problem.job.tensors, half, strict=False))
            for half in (rest[: len(rest) // 2], rest[len(rest) // 2 :])
        )
        return cls(problem, result, reference, exact, absolute, inputs, rounded)

    def sighting(self, found: Array, what: str, remedy: str) -> Sighting | None:
        """`what` continues 'N results ...', and the first that was found serves as an example."""
        at = int(np.argmax(found))
        inputs = [f"{name} = {brief(values[at])}" for name, values in self.inputs.items()]
        where = f"at {', '.join(inputs[:3])} " if inputs else ""
        example = f"{where}it is {brief(self.result[at])}, not {brief(self.reference[at])}"
        return sighted(found, f"{{n}} result{{s}} {what}: {example}. {remedy}")
