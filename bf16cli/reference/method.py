"""How a computation is carried out, as opposed to what it computes."""

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.elements import Format
from bf16cli.formats.rounding import Rounding
from bf16cli.ops.op import Compute


@fast_dataclass
class Method:
    fmt: Format
    rounding: Rounding
    compute: Compute
    axis: int | None = None
    # The format of a narrow accumulator. None stands for f32.
    accumulator: Format | None = None
    # The inputs that are used as they are stored, and not cast to `fmt` first.
    uncast: tuple[str, ...] = ()
    # Whether a correct kernel must keep its constants in f32.
    wide_constants: bool = False
