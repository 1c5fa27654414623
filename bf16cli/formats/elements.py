"""The formats of single numbers. Each states its layout, and its limits follow from that."""

import math
import re
from abc import ABC, abstractmethod
from dataclasses import astuple, replace
from functools import cache, cached_property
from typing import Any

from bf16cli.errors import InputError
from bf16cli.fast_dataclass import fast_dataclass


@fast_dataclass
class Format(ABC):
    name: str
    # The first is the name that NumPy, ml_dtypes and PyTorch use, if they have the format.
    aliases: tuple[str, ...]
    width: int

    @abstractmethod
    def value(self, bits: int) -> float:
        """The number that a pattern stands for. A double holds each one exactly."""

    @abstractmethod
    def spacing(self, value: float) -> float:
        """The gap from the values of this size to the next one out."""

    @property
    @abstractmethod
    def max_value(self) -> float: ...

    @property
    @abstractmethod
    def overflow_value(self) -> float:
        """What a magnitude past the largest becomes: infinity, NaN, or else the largest."""

    @property
    @abstractmethod
    def min_normal(self) -> float: ...

    @cached_property
    def min_positive(self) -> float:
        return self.spacing(0)

    @cached_property
    def epsilon(self) -> float:
        return self.spacing(1)

    @cached_property
    def overflow_name(self) -> str:
        return f"{self.overflow_value:g}".replace("nan", "NaN")

    @property
    def has_table(self) -> bool:
        """Whether its values are few enough to list, and so to count or to look up."""
        return self.width <= 16

    @property
    def takes_nan(self) -> bool:
        """Whether a NaN can be cast to it. An integer format makes it 0."""
        return True

    @property
    def has_zero(self) -> bool:
        return True

    @cached_property
    def hex_digits(self) -> int:
        return -(-self.width // 4)

    def __reduce__(self) -> tuple[object, ...]:
        """Pickles by name, so that `fmt is BF16` holds for what a worker process sends back."""
        if find_format(self.name) is self:
            return find_format, (self.name,)
        return type(self), astuple(self)

    def hex(self, bits: int) -> str:
        return "0x" + f"{bits:X}".zfill(self.hex_digits)


@fast_dataclass
class IntegerFormat(Format):
    """It rounds half to even, and saturates."""

    lowest: int

    def value(self, bits: int) -> float:
        return (bits - self.lowest) % (1 << self.width) + self.lowest

    def spacing(self, value: float) -> float:
        return 1

    @property
    def max_value(self) -> float:
        return self.lowest + (1 << self.width) - 1

    @property
    def overflow_value(self) -> float:
        return self.max_value

    @property
    def min_normal(self) -> float:
        return 1


@cache
def integers(width: int, is_signed: bool) -> IntegerFormat:
    """The elements of a scaled format. They are no format by themselves."""
    name = f"{'' if is_signed else 'u'}int{width}"
    return IntegerFormat(name, (), width, lowest=-(1 << (width - 1)) * is_signed)


@fast_dataclass
class Codebook(Format):
    """Each pattern stands for an entry of a table. It rounds to the nearest, and a tie down."""

    levels: tuple[float, ...]

    def value(self, bits: int) -> float:
        return self.levels[bits]

    def spacing(self, value: float) -> float:
        """The mean gap, as the gaps follow no rule."""
        return (self.max_value - min(self.levels)) / (len(self.levels) - 1)

    @property
    def max_value(self) -> float:
        return max(self.levels)

    @property
    def overflow_value(self) -> float:
        return self.max_value

    @property
    def min_normal(self) -> float:
        return min(abs(level) for level in self.levels if level)


@fast_dataclass
class FloatFormat(Format):
    """A sign, if the width leaves a bit for one, then the exponent, then the fraction."""

    exponent_bits: int
    fraction_bits: int
    bias: int
    # How many of the highest patterns of each sign are NaN. An infinity lies just under them.
    high_nans: int = 0
    has_infinity: bool = False
    # If False, the pattern that would be -0 is NaN.
    has_negative_zero: bool = True
    # If False, the lowest exponent is like any other, and there is no zero.
    has_subnormals: bool = True

    @cached_property
    def magnitude_bits(self) -> int:
        return self.exponent_bits + self.fraction_bits

    @cached_property
    def is_signed(self) -> bool:
        return self.width > self.magnitude_bits

    @cached_property
    def sign_mask(self) -> int:
        return 1 << self.magnitude_bits

    @cached_property
    def exponent_mask(self) -> int:
        return self.sign_mask - (1 << self.fraction_bits)

    @cached_property
    def min_exponent(self) -> int:
        """The power of two of the smallest normal value."""
        return 1 - self.bias if self.has_subnormals else -self.bias

    @cached_property
    def max_bits(self) -> int:
        return self.sign_mask - 1 - self.high_nans - self.has_infinity

    @cached_property
    def nan_bits(self) -> int | None:
        """The NaN that a cast gives: the first quiet one, which is halfway up the NaNs."""
        if self.high_nans:
            return self.sign_mask - (self.high_nans + 1) // 2
        return None if self.has_negative_zero else self.sign_mask

    @property
    def takes_nan(self) -> bool:
        return self.nan_bits is not None

    @property
    def has_zero(self) -> bool:
        return self.has_subnormals

    @cached_property
    def max_value(self) -> float:
        return self.value(self.max_bits)

    @cached_property
    def overflow_value(self) -> float:
        if self.has_infinity:
            return math.inf
        return self.max_value if self.nan_bits is None else math.nan

    @cached_property
    def min_normal(self) -> float:
        return math.ldexp(1, self.min_exponent)

    def fields(self, bits: int) -> tuple[int, int, int]:
        """The sign, the biased exponent and the fraction."""
        exponent, fraction = divmod(bits & (self.sign_mask - 1), 1 << self.fraction_bits)
        return bits >> self.magnitude_bits, exponent, fraction

    def value(self, bits: int) -> float:
        magnitude = bits & (self.sign_mask - 1)
        if magnitude > self.max_bits + self.has_infinity or bits == self.nan_bits:
            return math.nan
        # Each binade above the lowest normal one doubles the step. A subnormal has that one's step.
        above = (magnitude >> self.fraction_bits) - self.has_subnormals
        if magnitude > self.max_bits:
            size = math.inf
        elif above < 0:
            size = math.ldexp(magnitude, self.min_exponent - self.fraction_bits)
        else:
            leading = 1 << self.fraction_bits
            power = self.min_exponent + above - self.fraction_bits
            size = math.ldexp(leading + magnitude % leading, power)
        return -size if bits > magnitude else size

    def classify(self, bits: int) -> str:
        size = abs(self.value(bits))
        if math.isnan(size):
            is_signaling = 0 < bits & (self.sign_mask - 1) < (self.nan_bits or 0)
            return "signaling-nan" if is_signaling else "quiet-nan"
        if math.isinf(size):
            return "infinity"
        return "normal" if size >= self.min_normal else "subnormal" if size else "zero"

    def spacing(self, value: float) -> float:
        is_small = abs(value) < self.min_normal
        exponent = self.min_exponent if is_small else math.frexp(value)[1] - 1
        return math.ldexp(1, exponent - self.fraction_bits)


def ieee_like(name: str, exponent_bits: int, fraction_bits: int, *aliases: str) -> FloatFormat:
    return FloatFormat(
        name,
        aliases,
        width=1 + exponent_bits + fraction_bits,
        exponent_bits=exponent_bits,
        fraction_bits=fraction_bits,
        bias=2 ** (exponent_bits - 1) - 1,
        high_nans=2**fraction_bits - 1,
        has_infinity=True,
    )


def _finite(
    name: str, exponent_bits: int, fraction_bits: int, *aliases: str, **differences: Any
) -> FloatFormat:
    """It has IEEE's bias, no infinity and no NaN, unless `differences` set those fields."""
    layout = ieee_like(name, exponent_bits, fraction_bits, *aliases)
    return replace(layout, **{"has_infinity": False, "high_nans": 0, **differences})


# Only the formats that other code refers to have a constant.
BF16 = ieee_like("bf16", 8, 7, "bfloat16")
F16 = ieee_like("f16", 5, 10, "float16", "fp16", "half")
F32 = ieee_like("f32", 8, 23, "float32", "fp32", "float", "single")
TF32 = ieee_like("tf32", 8, 10, "tensorfloat32")
E5M2 = ieee_like("e5m2", 5, 2, "float8_e5m2", "f8_e5m2", "fp8_e5m2")
E4M3 = _finite(
    "e4m3", 4, 3, "float8_e4m3fn", "f8_e4m3fn", "f8_e4m3", "fp8_e4m3", "e4m3fn", high_nans=1
)
E3M2 = _finite("e3m2", 3, 2, "float6_e3m2fn", "f6_e3m2", "fp6_e3m2")
E2M3 = _finite("e2m3", 2, 3, "float6_e2m3fn", "f6_e2m3", "fp6_e2m3")
E2M1 = _finite("e2m1", 2, 1, "float4_e2m1fn", "f4_e2m1", "fp4_e2m1", "fp4")
E8M0 = _finite(
    "e8m0", 8, 0, "float8_e8m0fnu", "f8_e8m0", "ue8m0", width=8, high_nans=1, has_subnormals=False
)
# The quantiles of a normal distribution that QLoRA defines (Dettmers et al., 2023), in f32.
NF4_LEVELS = Codebook(
    "nf4",
    (),
    4,
    (
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ),
)

FLOAT_FORMATS = (
    BF16,
    F16,
    E4M3,
    E5M2,
    F32,
    TF32,
    _finite("e4m3fnuz", 4, 3, "float8_e4m3fnuz", "f8_e4m3fnuz", bias=8, has_negative_zero=False),
    _finite("e5m2fnuz", 5, 2, "float8_e5m2fnuz", "f8_e5m2fnuz", bias=16, has_negative_zero=False),
    E3M2,
    E2M3,
    E2M1,
    E8M0,
)
NARROW_FORMATS = tuple(fmt for fmt in FLOAT_FORMATS if fmt is not F32)
INTEGER_FORMATS = (
    IntegerFormat("u8", ("uint8",), 8, lowest=0),
    IntegerFormat("s8", ("int8", "i8"), 8, lowest=-128),
)
OP_FORMATS: tuple[Format, ...] = (*NARROW_FORMATS, *INTEGER_FORMATS)

_BY_NAME: dict[str, Format] = {
    **{f"e{fmt.exponent_bits}m{fmt.fraction_bits}": fmt for fmt in (BF16, F16, F32, TF32)},
    **{name: fmt for fmt in (*OP_FORMATS, F32) for name in (fmt.name, *fmt.aliases)},
}


@cache
def _spelled_out(name: str) -> FloatFormat | None:
    """The format of a name such as e6m9, if f32 holds it. e1mY would have no normal value."""
    found = re.fullmatch(r"e([2-8])m(1?[0-9]|2[0-3])", name)
    return ieee_like(name, int(found[1]), int(found[2])) if found else None


def find_format(name: str) -> Format | None:
    # ml_dtypes' float8_e3m4 is laid out as in IEEE 754, so it needs no entry of its own.
    name = name.strip().lower().removeprefix("torch.").replace("float8_e3m4", "e3m4")
    return _BY_NAME.get(name) or _spelled_out(name)


def no_nan(fmt: Format) -> InputError:
    return InputError(f"{fmt.name} has no NaN, so a NaN cannot be cast to it.")
