"""Number formats as records of independent facts. Everything else is derived."""

import math
from dataclasses import dataclass
from functools import cached_property

from bf16cli.errors import InputError
from bf16cli.text import quoted


@dataclass(frozen=True)
class Format:
    name: str
    exponent_bits: int
    fraction_bits: int
    bias: int
    has_infinity: bool = True
    integer_range: tuple[int, int] | None = None
    aliases: tuple[str, ...] = ()

    @cached_property
    def width(self) -> int:
        return self.fraction_bits if self.integer_range else 1 + self.magnitude_bits

    @cached_property
    def magnitude_bits(self) -> int:
        return self.exponent_bits + self.fraction_bits

    @cached_property
    def sign_mask(self) -> int:
        return 1 << self.magnitude_bits

    @cached_property
    def exponent_mask(self) -> int:
        return self.sign_mask - (1 << self.fraction_bits)

    @cached_property
    def min_exponent(self) -> int:
        """The power of two of the smallest normal value."""
        return 1 - self.bias

    @cached_property
    def nan_bits(self) -> int:
        if self.has_infinity:
            return self.exponent_mask | 1 << (self.fraction_bits - 1)
        return self.sign_mask - 1

    @cached_property
    def overflow_bits(self) -> int:
        """The pattern that follows the largest finite value: infinity, or else NaN."""
        return self.exponent_mask if self.has_infinity else self.nan_bits

    @cached_property
    def overflow_name(self) -> str:
        return "inf" if self.has_infinity else "NaN"

    @cached_property
    def max_bits(self) -> int:
        return self.overflow_bits - 1

    @cached_property
    def max_value(self) -> float:
        return self.integer_range[1] if self.integer_range else self.value(self.max_bits)

    @cached_property
    def min_normal(self) -> float:
        return math.ldexp(1, self.min_exponent)

    @cached_property
    def epsilon(self) -> float:
        return math.ldexp(1, -self.fraction_bits)

    @cached_property
    def min_subnormal(self) -> float:
        return self.min_normal * self.epsilon

    def __reduce__(self) -> tuple[object, ...]:
        """A format that a worker process sends back is the same record again."""
        return find_format, (self.name,)

    def fields(self, bits: int) -> tuple[int, int, int]:
        """The sign, the biased exponent and the fraction."""
        exponent, fraction = divmod(bits & (self.sign_mask - 1), 1 << self.fraction_bits)
        return bits >> self.magnitude_bits, exponent, fraction

    def value(self, bits: int) -> float:
        """The number that a pattern stands for. A double holds each one exactly."""
        sign, exponent, fraction = self.fields(bits)
        magnitude = bits & (self.sign_mask - 1)
        if magnitude > self.max_bits:
            if not self.has_infinity or fraction:
                return math.nan
            size = math.inf
        else:
            significand = fraction + (bool(exponent) << self.fraction_bits)
            size = math.ldexp(significand, max(exponent, 1) - self.bias - self.fraction_bits)
        return -size if sign else size

    def classify(self, bits: int) -> str:
        _, exponent, fraction = self.fields(bits)
        value = self.value(bits)
        if math.isnan(value):
            return "quiet-nan" if fraction >> (self.fraction_bits - 1) else "signaling-nan"
        if math.isinf(value):
            return "infinity"
        return "normal" if exponent else "subnormal" if fraction else "zero"

    def spacing(self, value: float) -> float:
        """The gap from the values of this binade to the next one out."""
        exponent = math.frexp(max(abs(value), self.min_normal))[1] - 1
        return math.ldexp(self.epsilon, exponent)

    def hex(self, bits: int) -> str:
        return f"0x{bits:0{self.width // 4}X}"


BF16 = Format("bf16", 8, 7, 127, aliases=("bfloat16",))
F16 = Format("f16", 5, 10, 15, aliases=("float16", "fp16", "half"))
E4M3 = Format(
    "e4m3",
    4,
    3,
    7,
    has_infinity=False,
    aliases=("float8_e4m3fn", "f8_e4m3fn", "f8_e4m3", "fp8_e4m3", "e4m3fn"),
)
E5M2 = Format("e5m2", 5, 2, 15, aliases=("float8_e5m2", "f8_e5m2", "fp8_e5m2"))
F32 = Format("f32", 8, 23, 127, aliases=("float32", "fp32", "float", "single"))
# With this bias every integer is "subnormal", so the derived spacing is 1.
U8 = Format("u8", 0, 8, -7, has_infinity=False, integer_range=(0, 255), aliases=("uint8",))
S8 = Format("s8", 0, 8, -7, has_infinity=False, integer_range=(-128, 127), aliases=("int8", "i8"))

NARROW_FORMATS = (BF16, F16, E4M3, E5M2)
FLOAT_FORMATS = (*NARROW_FORMATS, F32)
OP_FORMATS = (*NARROW_FORMATS, U8, S8)

_BY_NAME = {name: fmt for fmt in (*OP_FORMATS, F32) for name in (fmt.name, *fmt.aliases)}


def find_format(name: str) -> Format | None:
    return _BY_NAME.get(name.strip().lower().removeprefix("torch."))


def choose_format(name: str, allowed: tuple[Format, ...]) -> Format:
    fmt = find_format(name)
    if fmt is None or fmt not in allowed:
        names = ", ".join(choice.name for choice in allowed)
        raise InputError(f"This command has no format {quoted(name)}. Choose from {names}.")
    return fmt
