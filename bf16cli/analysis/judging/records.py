"""What `check` and `compare` return. Field names are the JSON keys."""

from dataclasses import dataclass

from bf16cli.analysis.records import (
    ElementError,
    Errors,
    GateResult,
    Inline,
    Omissible,
    Subject,
    Trace,
)


@dataclass(frozen=True)
class Example:
    input: float
    reference: float
    result: float


@dataclass(frozen=True)
class Region:
    low: float
    high: float
    count: int
    max_abs_error: float
    example: Example


@dataclass(frozen=True)
class Cause:
    id: str
    explained: float
    message: str
    usual_in: str | None = None


@dataclass(frozen=True)
class Tolerance:
    rtol: float
    atol: float


@dataclass(frozen=True)
class PassesWith:
    """Each passes by itself. All are null when a NaN or an infinity is on one side only."""

    max_ulp: float | None
    atol: float | None
    mixed: Tolerance | None


@dataclass(frozen=True)
class Judgement:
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
    errors: Inline[Errors]
    # Elements with an input that is not finite, where the output is not the expected one.
    apart: list[ElementError]
    gate: Omissible[GateResult] = None


@dataclass(frozen=True)
class CheckReport:
    subject: Inline[Subject]
    judgement: Inline[Judgement]
    trace: Inline[Trace | None] = None


@dataclass(frozen=True)
class TensorVerdict:
    name: str
    dtype: str
    shape: tuple[int, ...]
    count: int
    verdict: str
    mismatches: int
    max_steps: int | None = None
    rel_l2: float | None = None
    bias: float | None = None
    cause: Cause | None = None


@dataclass(frozen=True)
class ShapeMismatch:
    name: str
    got: tuple[int, ...]
    reference: tuple[int, ...]


@dataclass(frozen=True)
class CheckpointReport:
    dtype: str
    count: int
    # Over all tensors of that format; the elements that it lists are the worst tensor's.
    total: Inline[Judgement]
    tensors: list[TensorVerdict]
    only_in_got: list[str]
    only_in_reference: list[str]
    shape_mismatches: list[ShapeMismatch]
