"""How far one tensor lies from another, measured without a verdict."""

from dataclasses import dataclass

from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import Format
from bf16cli.measures.deviation import Deviation
from bf16cli.measures.errors import ErrorTally
from bf16cli.measures.profile import ProfileTally
from bf16cli.measures.tally import Tally
from bf16cli.measures.tolerance import GateTally


@dataclass
class Distance(Tally):
    errors: ErrorTally
    gate: GateTally | None
    profile: ProfileTally | None

    def add(self, got: Array, reference: Array, start: int, fmt: Format) -> None:
        """`start` is the position of the first element, and `fmt` says what a ULP is."""
        deviation = Deviation(got, reference, reference, fmt)
        self.errors.add(deviation, start, {})
        if self.gate:
            self.gate.add(deviation)
        if self.profile:
            self.profile.add(deviation, reference)
