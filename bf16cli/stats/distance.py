"""How far one tensor lies from another, measured without a verdict."""

from bf16cli.fast_dataclass import mutable_dataclass
from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import Format
from bf16cli.stats.deviation import Deviation
from bf16cli.stats.error_stats import ErrorStats
from bf16cli.stats.mergeable import Stats
from bf16cli.stats.profile import ProfileStats
from bf16cli.stats.tolerance import ToleranceStats


@mutable_dataclass
class Distance(Stats):
    errors: ErrorStats
    tolerance: ToleranceStats | None
    profile: ProfileStats | None

    def add(self, got: Array, reference: Array, start: int, fmt: Format) -> None:
        """`start` is the position of the first element, and `fmt` says what a ULP is."""
        deviation = Deviation(got, reference, reference, fmt)
        self.errors.add(deviation, start, {})
        if self.tolerance:
            self.tolerance.add(deviation)
        if self.profile:
            self.profile.add(deviation, reference)
