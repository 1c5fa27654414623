"""What `check` and `compare` return."""

from dataclasses import field
from enum import StrEnum
from typing import TYPE_CHECKING

from bf16cli.frozen import frozen
from bf16cli.records.common import (
    ElementError,
    ErrorProfile,
    Errors,
    Finding,
    GateResult,
    Steps,
    Subject,
)
from bf16cli.records.fields import Omissible, Unlisted

if TYPE_CHECKING:
    from bf16cli.formats.arrays import Array

# From the best to the worst.
VERDICTS = ("exact", "close", "usual", "fail")


class Reason(StrEnum):
    """Why an output fails."""

    # Some elements are outside the allowance, or the tolerance.
    DISTANCE = "distance"
    BIAS = "bias"
    SPREAD = "spread"
    KNOWN_MISTAKE = "known-mistake"
    STRICT = "strict"
    MAX_ERROR = "max-error"
    # Of checkpoints: in their names, their shapes, or what must be equal.
    UNEQUAL = "unequal"


@frozen
class RegionExample:
    input: float
    reference: float
    result: float


@frozen
class Region:
    low: float
    high: float
    count: int
    max_abs_error: float
    example: RegionExample


@frozen
class Cause:
    id: str
    explained: float
    message: str
    usual_in: str | None = None


@frozen
class MixedTolerance:
    rtol: float
    atol: float


@frozen
class PassesWith:
    """Each passes by itself. None is offered for a faulty output, or a NaN or inf on one side."""

    max_ulp: float | None = None
    atol: float | None = None
    mixed: MixedTolerance | None = None


@frozen
class EffectiveBits:
    """The width of the left-to-right accumulator that would be as wrong."""

    value: float
    # The output's own rounding hides a smaller error, or the sums are as good as f32's.
    is_lower_bound: bool


@frozen
class FailureMap:
    """Failures on a coarse grid, whose columns are the last axis and whose rows are the others."""

    counts: "Array"
    shape: tuple[int, ...]


@frozen
class Where:
    # The first and the last failing index on each axis.
    box: list[tuple[int, int]]
    message: str
    map: Unlisted[FailureMap | None] = None


@frozen
class Baseline:
    rel_l2: float
    # The output's relative L2 error over that.
    ratio: float | None


@frozen
class Divergence:
    mean: float
    max: float


@frozen
class Range:
    min: float
    max: float


@frozen
class Logits:
    rows: int
    kl: Divergence
    top1_flips: int
    flips_at_ties: int
    ties: int
    # Of the probabilities of the reference's top token.
    ratio: Range


@frozen(kw_only=True)
class Figures(Errors):
    mismatches: int
    toward_zero: int
    away_from_zero: int
    forgiven: int
    max_steps: int
    floor_ratio: float | None
    axis: str
    # Elements with an input that is not finite, where the output is not the expected one.
    apart: list[ElementError]
    # For the screen, those with the largest absolute errors. The `worst` are often just near zero.
    largest: Unlisted[list[ElementError]] = field(default_factory=list)
    gate: Omissible[GateResult] = None
    profile: Unlisted[ErrorProfile | None] = None


@frozen(kw_only=True)
class Judgement(Figures):
    verdict: str
    reason: Reason | None = None
    # The answer in a sentence, where the figures do not give it.
    headline: Unlisted[str | None] = None
    # What the output is stored as, if it is judged in another format that the user did not name.
    stored_as: Unlisted[str | None] = None
    # Whether the reference was computed on inputs that were cast first.
    has_cast_inputs: Unlisted[bool] = False
    # The relative L2 error that `max_error` holds, if it is given.
    limited_l2: Unlisted[float | None] = None
    failures: int = 0
    one_sided: bool = False
    # The way that a bias goes.
    direction_of_bias: Unlisted[str | None] = None
    passes_with: PassesWith
    cause: Cause | None = None
    where: Where | None = None
    regions: list[Region] = field(default_factory=list)
    # Where elements even have the wrong sign.
    wrong_sign: list[Region] = field(default_factory=list)
    findings: list[Finding]
    effective_bits: Omissible[EffectiveBits] = None


@frozen(kw_only=True)
class CheckRecord(Steps, Judgement, Subject):
    """Of `check`, and of `compare` on two tensors."""

    baseline: Omissible[Baseline] = None
    logits: Omissible[Logits] = None
