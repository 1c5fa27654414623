"""What `op` and `eval` return. Field names are the JSON keys."""

from dataclasses import dataclass

from bf16cli.analysis.records import (
    AbsoluteError,
    ElementError,
    Errors,
    Finding,
    GateResult,
    Inline,
    Omissible,
    RelativeError,
    Subject,
    Trace,
    UlpError,
)


@dataclass(frozen=True)
class Reduced:
    reference: float
    result: float


@dataclass(frozen=True)
class Results:
    reference: float
    stepwise: float
    fused: float


@dataclass(frozen=True)
class Budget:
    inputs: float
    arithmetic: float
    output: float


@dataclass(frozen=True)
class Alternative:
    """The same results, computed another way."""

    abs_error: AbsoluteError
    rel_error: RelativeError
    ulp_error: UlpError
    nonfinite_mismatches: int
    results: Omissible[list[float]] = None


@dataclass(frozen=True)
class OpReport:
    subject: Inline[Subject]
    errors: Inline[Errors]
    budget: Budget
    findings: list[Finding]
    reduced: Omissible[Reduced] = None
    gate: Omissible[GateResult] = None
    elements: Omissible[list[ElementError]] = None
    accumulator: Omissible[str] = None
    alternatives: Omissible[dict[str, Alternative]] = None
    trace: Inline[Trace | None] = None
    results: Omissible[Results] = None
