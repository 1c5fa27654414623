"""How a computation is carried out, as opposed to what it computes."""

from enum import Enum, auto

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.elements import Format
from bf16cli.formats.rounding import Rounding
from bf16cli.ops.op import Compute


class Replay(Enum):
    """How well a kernel's results can be repeated."""

    # Up to the noise of f32 sums.
    EXACT = auto()
    # As EXACT, but that noise may also make one of the kernel's own roundings go the other way.
    NEARLY = auto()
    # Only the size of its errors is known, as when the order of its additions is left to chance.
    NONE = auto()


@fast_dataclass
class Method:
    """The format, roundings and accumulator with which a kernel computes."""

    fmt: Format
    rounding: Rounding
    compute: Compute
    axis: int | None = None
    # The format of a narrow accumulator. None stands for f32.
    accumulator: Format | None = None
    # A cumsum in that accumulator adds each block of this length as a tree. With None, it adds from
    # left to right.
    scan_block: int | None = None
    # The inputs that are used as they are stored, and not cast to `fmt` first.
    uncast: tuple[str, ...] = ()
    # Whether a correct kernel must keep its constants in f32.
    wide_constants: bool = False
    # Whether it may use a GPU's approximate functions.
    approximates: bool = False
    # A format in which it may keep its sums, in an order that is not known.
    tree_accumulator: Format | None = None
