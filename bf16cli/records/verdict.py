"""What `check` and `compare` return."""

from dataclasses import dataclass

from bf16cli.records.common import (
    ElementError,
    ErrorProfile,
    Errors,
    Finding,
    GateResult,
    Omissible,
    Steps,
    Subject,
    Unlisted,
)

# From the best to the worst.
VERDICTS = ("exact", "close", "fail")


@dataclass(frozen=True)
class RegionExample:
    input: float
    reference: float
    result: float


@dataclass(frozen=True)
class Region:
    low: float
    high: float
    count: int
    max_abs_error: float
    example: RegionExample


@dataclass(frozen=True)
class Cause:
    id: str
    explained: float
    message: str
    usual_in: str | None = None


@dataclass(frozen=True)
class MixedTolerance:
    rtol: float
    atol: float


@dataclass(frozen=True)
class PassesWith:
    """Each passes by itself. All are null when a NaN or an infinity is on one side only."""

    max_ulp: float | None
    atol: float | None
    mixed: MixedTolerance | None


@dataclass(frozen=True, kw_only=True)
class Judgement(Errors):
    verdict: str
    mismatches: int
    toward_zero: int
    away_from_zero: int
    one_sided: bool
    failures: int
    forgiven: int
    max_steps: int
    floor_ratio: float | None
    passes_with: PassesWith
    cause: Cause | None
    axis: str
    regions: list[Region]
    # Where failing elements even have the wrong sign.
    wrong_sign: list[Region]
    # Elements with an input that is not finite, where the output is not the expected one.
    apart: list[ElementError]
    findings: list[Finding]
    gate: Omissible[GateResult] = None
    profile: Unlisted[ErrorProfile | None] = None


@dataclass(frozen=True, kw_only=True)
class CheckRecord(Steps, Judgement, Subject):
    """Of `check`, and of `compare` on two tensors."""
