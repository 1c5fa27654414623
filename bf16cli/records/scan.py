"""What `scan` returns."""

from dataclasses import dataclass

from bf16cli.records.common import Finding, Omissible


@dataclass(frozen=True, kw_only=True)
class Effect:
    count: int
    min: float | None = None
    max: float | None = None
    # Infinite if a value overflows; the second is of the values that stay finite.
    rel_l2: float | None = None
    rel_l2_finite: float | None = None
    overflow: int = 0
    inf_to_nan: int = 0
    clipped: int = 0
    underflow: int = 0
    subnormal: int = 0
    nan: int = 0
    inf: int = 0
    exact: bool | None = None
    distinct_after: int | None = None
    # How many values a step of --update cannot change.
    stuck: Omissible[int] = None


@dataclass(frozen=True, kw_only=True)
class TensorScan(Effect):
    name: str
    dtype: str
    shape: tuple[int, ...]
    skipped: bool = False


@dataclass(frozen=True, kw_only=True)
class ScanTotal(Effect):
    tensors: int


@dataclass(frozen=True)
class ExponentCount:
    exponent: int
    count: int


@dataclass(frozen=True, kw_only=True)
class ScanRecord:
    dtype: str
    rounding: str
    tensors: list[TensorScan]
    total: ScanTotal
    findings: list[Finding]
    exponents: list[ExponentCount]
    update: Omissible[float] = None


@dataclass(frozen=True, kw_only=True)
class ConversionRecord(ScanRecord):
    output: str
    # The names of what is no tensor, such as an epoch: in the output's metadata, or left out.
    metadata: list[str]
    left_out: list[str]
