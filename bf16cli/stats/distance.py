"""How far one tensor lies from another, measured without a verdict."""

from dataclasses import dataclass

from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import Format
from bf16cli.stats.deviation import Deviation
from bf16cli.stats.error_stats import ErrorStats
from bf16cli.stats.mergeable import Stats
from bf16cli.stats.profile import ProfileStats
from bf16cli.stats.tolerance import GateStats


@dataclass
class Distance(Stats):
    errors: ErrorStats
    gate: GateStats | None
    profile: ProfileStats | None

    def add(self, got: Array, reference: Array, start: int, fmt: Format) -> None:
        """`start` is the position of the first element, and `fmt` says what a ULP is."""
        deviation = Deviation(got, reference, reference, fmt)
        self.errors.add(deviation, start, {})
        if self.gate:
            self.gate.add(deviation)
        if self.profile:
            self.profile.add(deviation, reference)
