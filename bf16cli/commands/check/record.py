"""What `check` and `compare` return."""

from dataclasses import field
from enum import StrEnum

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.report.fields import Omissible, Unlisted
from bf16cli.report.ids import Id
from bf16cli.report.records import (
    Baseline,
    ElementError,
    ErrorProfile,
    Errors,
    Finding,
    GateResult,
    Region,
    Steps,
    Subject,
    Where,
)

# From the best to the worst.
VERDICTS = ("exact", "close", "usual", "fail")


class Reason(StrEnum):
    """Why an output fails."""

    # Some elements are outside the error bound, or the tolerance.
    DISTANCE = "distance"
    # The errors go one way.
    BIAS = "bias"
    # The rms error is too large.
    SPREAD = "spread"
    # A fault model predicts the output bit for bit.
    KNOWN_MISTAKE = "known-mistake"
    # In `match`: the errors are small, but follow the effect of a wrong constant or factor.
    PATTERN = "pattern"
    # It would be `usual`, and the user does not accept that.
    STRICT = "strict"
    # In `compare`: the relative L2 error is over the user's `max_error`.
    MAX_ERROR = "max-error"
    # The two sides differ in their tensors' names or shapes, or in values that must be equal.
    UNEQUAL = "unequal"


class Direction(StrEnum):
    """The way that a bias goes."""

    TOWARD_ZERO = "toward zero"
    AWAY_FROM_ZERO = "away from zero"
    DOWN = "down"
    UP = "up"

    @property
    def is_by_a_factor(self) -> bool:
        """Whether a wrong factor moves values this way. A wrong offset moves them down or up."""
        return self in (Direction.TOWARD_ZERO, Direction.AWAY_FROM_ZERO)


@fast_dataclass
class Cause:
    id: Id
    # The share of the mismatches that it accounts for.
    explained: float
    message: str
    # The frameworks whose own kernels do this.
    usual_in: str | None = None


@fast_dataclass
class MixedTolerance:
    rtol: float
    atol: float


@fast_dataclass
class PassesWith:
    """Tolerances that the output meets, each by itself.

    None is offered for a faulty output, or for one with a NaN or inf on one side only.
    """

    max_ulp: float | None = None
    atol: float | None = None
    mixed: MixedTolerance | None = None


@fast_dataclass
class EffectiveBits:
    """The width of the left-to-right accumulator that would be as wrong."""

    value: float
    # Whether it may be wider: the output's rounding hides a smaller error, or it equals f32.
    is_lower_bound: bool


@fast_dataclass
class Divergence:
    """The KL divergence over the rows of logits, in nats."""

    mean: float
    max: float


@fast_dataclass
class Range:
    min: float
    max: float


@fast_dataclass
class Logits:
    rows: int
    kl: Divergence
    # The rows whose top token differs from the reference's, and those of them that are at a tie.
    top1_flips: int
    flips_at_ties: int
    ties: int
    # The probability of the reference's top token in the output, over that in the reference.
    ratio: Range


@fast_dataclass(kw_only=True)
class Figures(Errors):
    """What is measured of an output, whatever its verdict."""

    mismatches: int
    toward_zero: int
    away_from_zero: int
    # Elements that are more than one ULP off, but within the noise of f32 arithmetic.
    forgiven: int
    # The most ULP between an element and its expected value.
    max_steps: int
    # The L2 error over that of correct rounding, which is the least possible.
    floor_ratio: float | None
    # The name of the input by whose values `regions` places the failures.
    axis: str
    # Elements with an input that is not finite, where the output is not the expected one.
    apart: list[ElementError]
    # For the screen, those with the largest absolute errors. The `worst` are often just near zero.
    largest: Unlisted[list[ElementError]] = field(default_factory=list)
    # How the output fares against the user's tolerance.
    gate: Omissible[GateResult] = None
    profile: Unlisted[ErrorProfile | None] = None


@fast_dataclass(kw_only=True)
class Judgement(Figures):
    """The verdict on an output, with its reason, its place and its cause."""

    verdict: str
    reason: Reason | None = None
    # The answer in a sentence, where the figures do not give it.
    headline: Unlisted[str | None] = None
    # What the output is stored as, if it is judged in another format that the user did not name.
    stored_as: Unlisted[str | None] = None
    # Whether the reference was computed on inputs that were cast first.
    has_cast_inputs: Unlisted[bool] = False
    # The relative L2 error that is compared with `max_error`, if that is given.
    limited_l2: Unlisted[float | None] = None
    # How many elements fail one by one. It is 0 where they fail only together, as by a bias.
    failures: int = 0
    # Whether the errors have a bias.
    one_sided: bool = False
    direction_of_bias: Unlisted[Direction | None] = None
    passes_with: PassesWith
    cause: Cause | None = None
    where: Where | None = None
    # The ranges of input values in which the failures lie. The cause `region` is about indexes.
    regions: list[Region] = field(default_factory=list)
    # Where elements even have the wrong sign.
    wrong_sign: list[Region] = field(default_factory=list)
    findings: list[Finding]
    effective_bits: Omissible[EffectiveBits] = None

    @property
    def is_comparison(self) -> bool:
        """Whether the reference is a given tensor, so that the computation is not known."""
        return True

    @property
    def has_baseline(self) -> bool:
        return False

    @property
    def failing_tensor(self) -> str | None:
        """Of several tensors, the one that `where` and `cause` speak of."""
        return None

    @property
    def format_of_figures(self) -> str | None:
        """Of tensors in several formats, the one that the error figures cover."""
        return None


@fast_dataclass(kw_only=True)
class CheckRecord(Steps, Judgement, Subject):
    """Of `check`, and of `compare` on two tensors."""

    baseline: Omissible[Baseline] = None
    logits: Omissible[Logits] = None

    @property
    def is_comparison(self) -> bool:
        return self.op == "compare"

    @property
    def has_baseline(self) -> bool:
        return self.baseline is not None
