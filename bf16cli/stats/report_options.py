"""What a caller asks for beside the statistics of some results."""

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.elements import Format
from bf16cli.stats.error_stats import ErrorStats, Worst
from bf16cli.stats.profile import ProfileStats
from bf16cli.stats.tolerance import Tolerance, ToleranceStats


@fast_dataclass
class ReportOptions:
    # How many of the worst elements to list.
    top: int = 5
    tolerance: Tolerance | None = None
    is_plotted: bool = False
    # Whether known framework behaviour counts as a fault too.
    is_strict: bool = False
    has_max_error: bool = False
    # The ids of the causes that the user accepts.
    allowed: frozenset[str] = frozenset()
    # Whether an axis of length 1 counts in a shape, as it does in the assertions.
    wants_equal_shapes: bool = False

    def empty_stats(
        self, fmt: Format
    ) -> tuple[ErrorStats, ToleranceStats | None, ProfileStats | None]:
        """The statistics that these options ask for, with nothing counted yet."""
        tolerance = ToleranceStats(self.tolerance) if self.tolerance else None
        return (
            ErrorStats(Worst(self.top)),
            tolerance,
            ProfileStats(fmt) if self.is_plotted else None,
        )
