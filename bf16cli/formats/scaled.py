"""The formats in which a block of elements shares a scale."""

from enum import StrEnum

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.elements import (
    E2M1,
    E2M3,
    E3M2,
    E4M3,
    E5M2,
    E8M0,
    F32,
    FloatFormat,
    Format,
    find_format,
)

# The rows and the columns of a block, over a tensor's last two axes. WHOLE stands for an axis of
# any length, and PER_TENSOR spans the leading axes too.
Block = tuple[int, int]
WHOLE = 1 << 63
PER_ROW, PER_TENSOR = (1, WHOLE), (WHOLE, WHOLE)
# `encode` explains each value, and must hold them all to find their scales.
MAX_SCALED_VALUES = 100_000


class Rule(StrEnum):
    """How a block's scale follows from its largest magnitude."""

    # The four ways to choose a power of two, for the MX formats.
    FLOOR = "floor"
    CEIL = "ceil"
    RCEIL = "rceil"
    EVEN = "even"
    # That magnitude over the element's largest value.
    RATIO = "ratio"
    # The same, stored as a multiple of one f32 scale for the tensor.
    TWO_LEVEL = "two-level"


@fast_dataclass
class ScaledFormat:
    name: str
    element: FloatFormat
    scale: FloatFormat
    block: Block
    rule: Rule

    @property
    def is_mx(self) -> bool:
        return self.scale is E8M0

    @property
    def has_tensor_scale(self) -> bool:
        return self.rule is Rule.TWO_LEVEL

    @property
    def clipping_point(self) -> float:
        """A value counts as clipped if it is over this many times its scale."""
        # A scale that is no power of two is rounded in f32, which can leave the block's largest
        # value a hair past the largest element.
        margin = 0 if self.is_mx else 4 * F32.epsilon
        return self.element.max_value * (1 + margin)

    def bits(self, count: int, blocks: int) -> int:
        """What a tensor of so many elements and blocks takes to store."""
        tensor_scale = F32.width if self.has_tensor_scale and count else 0
        return count * self.element.width + blocks * self.scale.width + tensor_scale


def _mx(name: str, element: FloatFormat) -> ScaledFormat:
    return ScaledFormat(name, element, E8M0, (1, 32), Rule.FLOOR)


# Only the formats that other code refers to have a constant.
MXFP4 = _mx("mxfp4", E2M1)
NVFP4 = ScaledFormat("nvfp4", E2M1, E4M3, (1, 16), Rule.TWO_LEVEL)
FP8_BLOCK = ScaledFormat("fp8_block", E4M3, F32, (128, 128), Rule.RATIO)
SCALED_FORMATS = (
    ScaledFormat("fp8_tensor", E4M3, F32, PER_TENSOR, Rule.RATIO),
    ScaledFormat("fp8_row", E4M3, F32, PER_ROW, Rule.RATIO),
    FP8_BLOCK,
    _mx("mxfp8", E4M3),
    _mx("mxfp8_e5m2", E5M2),
    _mx("mxfp6", E2M3),
    _mx("mxfp6_e3m2", E3M2),
    MXFP4,
    NVFP4,
)

AnyFormat = Format | ScaledFormat

_BY_NAME = {
    # A format may also be named with its element, as in mxfp4_e2m1.
    **{f"{fmt.name}_{fmt.element.name}": fmt for fmt in SCALED_FORMATS if "_" not in fmt.name},
    **{fmt.name: fmt for fmt in SCALED_FORMATS},
}


def value_format(fmt: AnyFormat) -> Format:
    """The format that holds the values of a cast."""
    return F32 if isinstance(fmt, ScaledFormat) else fmt


def find_any_format(name: str) -> AnyFormat | None:
    return _BY_NAME.get(name.strip().lower()) or find_format(name)
