"""Elements that are taken out of their batches, to be looked at together."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bf16cli.analysis.judging.standard import References
from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import Format
from bf16cli.measures.deviation import Deviation
from bf16cli.measures.profile import axis_values


@dataclass(frozen=True)
class Picked:
    fmt: Format
    positions: Array
    # The output, the reference, the expected value, what places the element, and each input.
    columns: list[Array]

    @classmethod
    def of(cls, batch: References, d: Deviation, at: Array) -> "Picked":
        axis = axis_values(batch.rounded, d.reference)
        columns = (d.got, d.reference, d.expected, axis, *batch.inputs.values())
        return cls(d.fmt, batch.start + at, [values.take(at, mode="clip") for values in columns])

    @classmethod
    def joined(cls, parts: Sequence["Picked"]) -> "Picked":
        columns = [*map(np.concatenate, zip(*(part.columns for part in parts), strict=True))]
        return cls(parts[0].fmt, np.concatenate([part.positions for part in parts]), columns)

    @cached_property
    def deviation(self) -> Deviation:
        got, reference, expected = self.columns[:3]
        return Deviation(got, reference, expected, self.fmt, may_overflow=True)

    @property
    def axis(self) -> Array:
        return self.columns[3]

    @property
    def inputs(self) -> dict[str, Array]:
        return {str(number): values for number, values in enumerate(self.columns[4:])}
