"""What `op` and `eval` return."""

from bf16cli.frozen import frozen
from bf16cli.records.common import (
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
from bf16cli.records.fields import Omissible, Unlisted


@frozen
class Reduced:
    reference: float
    result: float


@frozen
class ScalarResults:
    reference: float
    stepwise: float
    fused: float


@frozen
class Budget:
    inputs: float
    arithmetic: float
    output: float


@frozen
class Alternative:
    """The same results, computed another way."""

    abs_error: ErrorSize
    rel_error: RelativeError
    ulp_error: UlpError
    nonfinite_mismatches: int
    results: Omissible[list[float]] = None


@frozen(kw_only=True)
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
