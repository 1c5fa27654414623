"""One number or one bit pattern, explained."""

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.report.fields import Omissible, Unlisted


@fast_dataclass
class Decoded:
    input: str
    bits: str
    value: float
    sign: int
    exponent: int
    fraction: int
    class_: str
    previous: float | None
    next: float | None
    spacing: float | None


@fast_dataclass
class Encoded(Decoded):
    abs_error: float | None
    rel_error: float | None
    ulp_error: float | None
    direction: str
    # The bits if the number goes through f32 first, and if it is rounded once. One is `bits`.
    via_f32_bits: str
    once_bits: str
    truncated: float
    below: float | None
    above: float | None


@fast_dataclass
class Pattern:
    bits: str
    value: float


Limit = Pattern | float | int | bool | str | None


@fast_dataclass
class Rounded:
    input: str
    f32_bits: str
    lsb: int | None
    bias: str | None
    sum: str | None
    bits: str
    via_f32_bits: str
    direction: str
    value: float
    once_bits: str
    # exact, below-half, above-half, tie, overflow, below-range, flushed, infinity or nan.
    reason: str
    # The part that rounding drops, as a share of one ULP.
    dropped: float | None
    # The input less its f32 value.
    f32_loss: float | None
    modes: dict[str, Pattern]
    below: Pattern | None
    above: Pattern | None
    mode: Unlisted[str]
    # The chance of each neighbour under stochastic rounding.
    probabilities: Omissible[dict[str, float]] = None
