"""The formats in which a block of elements shares a scale."""

import re
from enum import StrEnum

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.elements import (
    E2M1,
    E2M3,
    E3M2,
    E4M3,
    E5M2,
    E8M0,
    F16,
    F32,
    NF4_LEVELS,
    FloatFormat,
    Format,
    IntegerFormat,
    find_format,
    integers,
)

# The rows and the columns of a block, over a tensor's last two axes. WHOLE stands for an axis of
# any length, and PER_TENSOR spans the leading axes too.
Block = tuple[int, int]
WHOLE = 1 << 63
PER_ROW, PER_TENSOR = (1, WHOLE), (WHOLE, WHOLE)
# `encode` explains each value, and must hold them all to find their scales.
MAX_SCALED_VALUES = 100_000
# With wider integers, a quotient in f32 has too few bits left to be rounded. A group must fit in
# one chunk of a tensor.
INTEGER_WIDTHS, GROUP_SIZES = range(2, 17), range(2, 65537)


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
    # For integers: that magnitude over half of their span, or the block's span over theirs.
    SYMMETRIC = "symmetric"
    ASYMMETRIC = "asymmetric"
    # That magnitude itself.
    NF4 = "nf4"
    # That magnitude over 127, or the value that has it over -8.
    Q8_0 = "q8_0"
    Q4_0 = "q4_0"


@fast_dataclass
class ScaledFormat:
    name: str
    element: Format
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
    def has_zero_point(self) -> bool:
        return self.rule is Rule.ASYMMETRIC

    @property
    def clipping_point(self) -> float:
        """A value counts as clipped if it is over this many times its scale."""
        # A scale that is no power of two is rounded in f32, which can leave the block's largest
        # value a hair past the largest element.
        margin = 0 if self.is_mx else 4 * F32.epsilon
        # Up to a half past the largest integer, a value is only rounded.
        end = self.element.max_value + 0.5 * isinstance(self.element, IntegerFormat)
        return end * (1 + margin)

    @property
    def bits_per_block(self) -> int:
        return self.scale.width + self.element.width * self.has_zero_point

    def bits(self, count: int, blocks: int) -> int:
        """What a tensor of so many elements and blocks takes to store."""
        tensor_scale = F32.width if self.has_tensor_scale and count else 0
        return count * self.element.width + blocks * self.bits_per_block + tensor_scale


def _mx(name: str, element: FloatFormat) -> ScaledFormat:
    return ScaledFormat(name, element, E8M0, (1, 32), Rule.FLOOR)


def integer_format(width: int, block: Block, has_zero_point: bool) -> ScaledFormat:
    element = integers(width, is_signed=not has_zero_point)
    extent = {PER_ROW: "row", PER_TENSOR: "tensor"}.get(block)
    extent = extent or (f"g{block[1]}" if block[0] == 1 else "block")
    rule = Rule.ASYMMETRIC if has_zero_point else Rule.SYMMETRIC
    return ScaledFormat(f"{element.name}_{extent}", element, F32, block, rule)


# Only the formats that other code refers to have a constant.
MXFP4 = _mx("mxfp4", E2M1)
NVFP4 = ScaledFormat("nvfp4", E2M1, E4M3, (1, 16), Rule.TWO_LEVEL)
FP8_BLOCK = ScaledFormat("fp8_block", E4M3, F32, (128, 128), Rule.RATIO)
NF4 = ScaledFormat("nf4", NF4_LEVELS, F32, (1, 64), Rule.NF4)
Q8_0 = ScaledFormat("q8_0", integers(8, is_signed=True), F16, (1, 32), Rule.Q8_0)
SCALED_FLOAT_FORMATS = (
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
# The first three stand for all that `find_any_format` spells out.
SCALED_INTEGER_FORMATS = (
    integer_format(8, PER_ROW, has_zero_point=False),
    integer_format(4, (1, 32), has_zero_point=False),
    integer_format(4, (1, 128), has_zero_point=True),
    NF4,
    Q8_0,
    ScaledFormat("q4_0", integers(4, is_signed=True), F16, (1, 32), Rule.Q4_0),
)
SCALED_FORMATS = (*SCALED_FLOAT_FORMATS, *SCALED_INTEGER_FORMATS)

AnyFormat = Format | ScaledFormat

_BY_NAME = {
    # A format may also be named with its element, as in mxfp4_e2m1.
    **{f"{f.name}_{f.element.name}": f for f in SCALED_FLOAT_FORMATS if "_" not in f.name},
    **{fmt.name: fmt for fmt in SCALED_FORMATS},
}


def value_format(fmt: AnyFormat) -> Format:
    """The format that holds the values of a cast."""
    return F32 if isinstance(fmt, ScaledFormat) else fmt


def _spelled_out(name: str) -> ScaledFormat | None:
    """The format of a name such as int6_g64, uint8_row or int8_tensor."""
    found = re.fullmatch(r"(u?)int([1-9][0-9]?)_(row|tensor|g([1-9][0-9]{0,5}))", name)
    if not found or int(found[2]) not in INTEGER_WIDTHS:
        return None
    if found[4] and int(found[4]) not in GROUP_SIZES:
        return None
    block = {"row": PER_ROW, "tensor": PER_TENSOR}.get(found[3]) or (1, int(found[4]))
    return integer_format(int(found[2]), block, has_zero_point=bool(found[1]))


def find_any_format(name: str) -> AnyFormat | None:
    name = name.strip().lower()
    return _BY_NAME.get(name) or _spelled_out(name) or find_format(name)
