"""What a caller asks for beside the statistics of some results."""

from bf16cli.formats.elements import Format
from bf16cli.frozen import frozen
from bf16cli.measures.errors import ErrorTally, Worst
from bf16cli.measures.profile import ProfileTally
from bf16cli.measures.tolerance import GateTally, Tolerance


@frozen
class Detail:
    # How many of the worst elements to list.
    top: int = 5
    tolerance: Tolerance | None = None
    is_plotted: bool = False
    # Whether what the frameworks' own kernels lose is a fault too.
    is_strict: bool = False
    has_max_error: bool = False
    # The causes that the user says are meant.
    allowed: frozenset[str] = frozenset()
    # Whether an axis of length 1 counts in a shape, as it does in the assertions.
    wants_equal_shapes: bool = False

    def tallies(self, fmt: Format) -> tuple[ErrorTally, GateTally | None, ProfileTally | None]:
        gate = GateTally(self.tolerance) if self.tolerance else None
        return ErrorTally(Worst(self.top)), gate, ProfileTally(fmt) if self.is_plotted else None
