"""What `scan` returns. Field names are the JSON keys."""

from dataclasses import dataclass

from bf16cli.analysis.records import Finding, Inline, Omissible


@dataclass(frozen=True)
class Effect:
    count: int
    min: float | None = None
    max: float | None = None
    rel_l2: float | None = None
    overflow: int = 0
    underflow: int = 0
    subnormal: int = 0
    nan: int = 0
    inf: int = 0
    exact: bool | None = None
    distinct_after: int | None = None
    # How many values a step of --update cannot change.
    stuck: Omissible[int] = None


@dataclass(frozen=True)
class TensorScan:
    name: str
    dtype: str
    shape: tuple[int, ...]
    effect: Inline[Effect]
    skipped: bool = False


@dataclass(frozen=True)
class Total:
    tensors: int
    effect: Inline[Effect]


@dataclass(frozen=True)
class ExponentCount:
    exponent: int
    count: int


@dataclass(frozen=True)
class ScanReport:
    dtype: str
    rounding: str
    tensors: list[TensorScan]
    total: Total
    findings: list[Finding]
    exponents: list[ExponentCount]
    update: Omissible[float] = None
