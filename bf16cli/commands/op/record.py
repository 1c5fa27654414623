"""What `op` and `eval` return."""

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.report.fields import Omissible, Unlisted
from bf16cli.report.records import (
    ElementError,
    ErrorProfile,
    Errors,
    ErrorSize,
    Finding,
    GateResult,
    RelativeError,
    Steps,
    Subject,
    UlpError,
)


@fast_dataclass
class Reduced:
    reference: float
    result: float


@fast_dataclass
class ScalarResults:
    reference: float
    stepwise: float
    fused: float


@fast_dataclass
class Budget:
    inputs: float
    arithmetic: float
    output: float


@fast_dataclass
class Alternative:
    """The same results, computed another way."""

    abs_error: ErrorSize
    rel_error: RelativeError
    ulp_error: UlpError
    nonfinite_mismatches: int
    results: Omissible[list[float]] = None


@fast_dataclass(kw_only=True)
class OpRecord(Steps, Errors, Subject):
    budget: Budget
    findings: list[Finding]
    reduced: Omissible[Reduced] = None
    gate: Omissible[GateResult] = None
    elements: Omissible[list[ElementError]] = None
    accumulator: Omissible[str] = None
    alternatives: Omissible[dict[str, Alternative]] = None
    # How many results the alternatives were measured on, if not on all.
    compared: Omissible[int] = None
    results: Omissible[ScalarResults] = None
    profile: Unlisted[ErrorProfile | None] = None
