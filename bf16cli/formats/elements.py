"""The formats of single numbers, as records of independent facts. Everything else is derived."""

import math
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cache, cached_property

from bf16cli.errors import InputError


@dataclass(frozen=True)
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
        """Whether a NaN can be cast to it. A table of a function over all values may hold one."""
        return True

    @property
    def hex_digits(self) -> int:
        return -(-self.width // 4)

    def __reduce__(self) -> tuple[object, ...]:
        """A format that a worker process sends back is the same record again."""
        return find_format, (self.name,)

    def hex(self, bits: int) -> str:
        return f"0x{bits:0{self.hex_digits}X}"


@dataclass(frozen=True)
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


@dataclass(frozen=True)
class FloatFormat(Format):
    """A sign, if the width leaves a bit for one, then the exponent, then the fraction."""

    exponent_bits: int
    fraction_bits: int
    bias: int
    # How many of the highest magnitudes are NaN. An infinity lies just under them.
    high_nans: int = 0
    has_infinity: bool = False
    # Without one, the pattern of -0 is NaN.
    has_negative_zero: bool = True
    # Without them, the lowest exponent is like any other, and there is no zero.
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
        return self.has_subnormals - self.bias

    @cached_property
    def max_bits(self) -> int:
        return self.sign_mask - 1 - self.high_nans - self.has_infinity

    @cached_property
    def nan_bits(self) -> int | None:
        if self.high_nans:
            return self.sign_mask - (self.high_nans + 1) // 2
        return None if self.has_negative_zero else self.sign_mask

    @property
    def takes_nan(self) -> bool:
        return self.nan_bits is not None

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
        sign, exponent, fraction = self.fields(bits)
        beyond = (bits & (self.sign_mask - 1)) - self.max_bits
        if beyond > self.has_infinity or bits == self.nan_bits:
            return math.nan
        is_normal = bool(exponent) or not self.has_subnormals
        power = max(exponent - self.bias, self.min_exponent) - self.fraction_bits
        significand = fraction + (is_normal << self.fraction_bits)
        size = math.inf if beyond > 0 else math.ldexp(significand, power)
        return -size if sign else size

    def classify(self, bits: int) -> str:
        size = abs(self.value(bits))
        if math.isnan(size):
            is_signaling = 0 < bits & (self.sign_mask - 1) < (self.nan_bits or 0)
            return "signaling-nan" if is_signaling else "quiet-nan"
        if math.isinf(size):
            return "infinity"
        return "normal" if size >= self.min_normal else "subnormal" if size else "zero"

    def spacing(self, value: float) -> float:
        exponent = math.frexp(max(abs(value), self.min_normal))[1] - 1
        return math.ldexp(1, exponent - self.fraction_bits)


def ieee_like(name: str, exponent_bits: int, fraction_bits: int, *aliases: str) -> FloatFormat:
    width, bias = 1 + exponent_bits + fraction_bits, (1 << exponent_bits - 1) - 1
    nans = (1 << fraction_bits) - 1
    return FloatFormat(name, aliases, width, exponent_bits, fraction_bits, bias, nans, True)


BF16 = ieee_like("bf16", 8, 7, "bfloat16")
F16 = ieee_like("f16", 5, 10, "float16", "fp16", "half")
F32 = ieee_like("f32", 8, 23, "float32", "fp32", "float", "single")
E5M2 = ieee_like("e5m2", 5, 2, "float8_e5m2", "f8_e5m2", "fp8_e5m2")
E4M3 = FloatFormat(
    "e4m3", ("float8_e4m3fn", "f8_e4m3fn", "f8_e4m3", "fp8_e4m3", "e4m3fn"), 8, 4, 3, 7, high_nans=1
)
E4M3FNUZ = FloatFormat(
    "e4m3fnuz", ("float8_e4m3fnuz", "f8_e4m3fnuz"), 8, 4, 3, 8, has_negative_zero=False
)
E5M2FNUZ = FloatFormat(
    "e5m2fnuz", ("float8_e5m2fnuz", "f8_e5m2fnuz"), 8, 5, 2, 16, has_negative_zero=False
)
E3M2 = FloatFormat("e3m2", ("float6_e3m2fn", "f6_e3m2", "fp6_e3m2"), 6, 3, 2, 3)
E2M3 = FloatFormat("e2m3", ("float6_e2m3fn", "f6_e2m3", "fp6_e2m3"), 6, 2, 3, 1)
E2M1 = FloatFormat("e2m1", ("float4_e2m1fn", "f4_e2m1", "fp4_e2m1", "fp4"), 4, 2, 1, 1)
E8M0 = FloatFormat(
    "e8m0", ("float8_e8m0fnu", "f8_e8m0", "ue8m0"), 8, 8, 0, 127, high_nans=1, has_subnormals=False
)
TF32 = ieee_like("tf32", 8, 10, "tensorfloat32")
U8 = IntegerFormat("u8", ("uint8",), 8, lowest=0)
S8 = IntegerFormat("s8", ("int8", "i8"), 8, lowest=-128)

_COMMON = (BF16, F16, E4M3, E5M2)
_RARER = (TF32, E4M3FNUZ, E5M2FNUZ, E3M2, E2M3, E2M1, E8M0)
NARROW_FORMATS = (*_COMMON, *_RARER)
FLOAT_FORMATS = (*_COMMON, F32, *_RARER)
INTEGER_FORMATS = (U8, S8)
OP_FORMATS: tuple[Format, ...] = (*NARROW_FORMATS, *INTEGER_FORMATS)

_BY_NAME: dict[str, Format] = {
    **{f"e{fmt.exponent_bits}m{fmt.fraction_bits}": fmt for fmt in (BF16, F16, F32, TF32)},
    **{name: fmt for fmt in (*OP_FORMATS, F32) for name in (fmt.name, *fmt.aliases)},
}


@cache
def _spelled_out(name: str) -> FloatFormat | None:
    """An eXmY whose values f32 holds. One exponent bit would leave no normal value."""
    found = re.fullmatch(r"e([2-8])m(1?[0-9]|2[0-3])", name)
    return ieee_like(name, int(found[1]), int(found[2])) if found else None


def find_format(name: str) -> Format | None:
    name = name.strip().lower().removeprefix("torch.").replace("float8_e3m4", "e3m4")
    return _BY_NAME.get(name) or _spelled_out(name)


def no_nan(fmt: Format) -> InputError:
    return InputError(f"{fmt.name} has no NaN, so a NaN cannot be cast to it.")
