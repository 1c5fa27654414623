"""Who is to blame for the error at a model's output."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import field
from enum import StrEnum

from bf16cli.commands.trace import thresholds
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.report.fields import Omissible, Unlisted
from bf16cli.report.ids import Id
from bf16cli.report.records import Finding

# The metric of an output of integers, booleans or strings: the fraction of its values that differ.
MISMATCH = "mismatch"


class Phase(StrEnum):
    FORWARD = "forward"
    BACKWARD = "backward"
    UPDATE = "update"


class RemedyKind(StrEnum):
    """What to change, where that is not a set of modules to keep in f32."""

    # Keep the weights, and so their gradients and the optimizer's state, in f32.
    F32_WEIGHTS = "f32-weights"
    # Compute some lines in f32.
    F32_LINES = "f32-lines"
    # Keep a running sum or average in f32.
    F32_TOTAL = "f32-total"
    # Use bf16 in place of f16.
    BF16 = "bf16"
    # Have autocast cast the weights again after each update.
    FRESH_CASTS = "fresh-casts"


@fast_dataclass
class OutputError:
    metric: str
    value: float


@fast_dataclass
class NamedError:
    name: str
    metric: str
    value: float


@fast_dataclass
class ScriptCall:
    number: int
    of: int


@fast_dataclass
class Calls:
    """The model calls that were made, and how many of them were compared with f32."""

    count: int
    examined: int


@fast_dataclass
class Steps:
    """The optimizer's steps, which include those that were skipped for an overflow."""

    count: int = 0
    examined: int = 0
    skipped: int = 0

    @property
    def are_mostly_skipped(self) -> bool:
        return self.skipped > thresholds.MOST_STEPS * self.count


@fast_dataclass
class TopChanges:
    """In how many rows of the output the largest value has another position than in f32."""

    changed: int
    rows: int


@fast_dataclass
class ParameterError:
    name: str
    # The examined step at which its gradient was furthest off, and that relative L2 error.
    step: int | None
    gradient_error: float | None
    # The fraction of its updates that arrived, over the examined steps.
    update_kept: float | None


@fast_dataclass
class StepErrors:
    """What was measured at one examined step. None stands for what was not."""

    step: int
    loss_error: float | None = None
    # Of all the gradients together.
    gradient_error: float | None = None
    update_kept: float | None = None


@fast_dataclass
class Verification:
    """The last step's loss in each run of the script. None where a run failed or was not made."""

    loss: float | None
    loss_f32: float | None
    loss_remedy: float | None
    # Whether the runs began with nearly the same loss, as they do if their seeds are the same.
    start_alike: bool

    @property
    def has_gap(self) -> bool:
        """Whether the script ends with another loss than in f32."""
        if self.loss is None or self.loss_f32 is None:
            return False
        if not math.isfinite(self.loss) or not math.isfinite(self.loss_f32):
            return math.isfinite(self.loss) != math.isfinite(self.loss_f32)
        return not math.isclose(self.loss, self.loss_f32, rel_tol=thresholds.MAX_LAST_LOSS_GAP)


@fast_dataclass
class CallError:
    call: int
    name: str
    metric: str
    value: float

    @property
    def limit_name(self) -> str:
        """The metric whose limit holds it. A mismatch is a fraction, as a relative L2 error is."""
        return "l2" if self.metric == MISMATCH else self.metric


def worst_errors(errors: Iterable[CallError]) -> list[CallError]:
    """The largest error in each metric. Of equal ones, the first."""
    worst: dict[str, CallError] = {}
    for error in errors:
        if error.metric not in worst or error.value > worst[error.metric].value:
            worst[error.metric] = error
    return list(worst.values())


@fast_dataclass
class NotFinite:
    """Where the first NaN or inf arose."""

    # None if the script does not train.
    step: int | None
    # The last model call that had begun by then.
    call: int
    # None where it is not known whether a run in f32 would have it.
    in_f32_too: bool | None

    @property
    def is_fault(self) -> bool:
        return not self.in_f32_too


@fast_dataclass
class ModuleShare:
    name: str
    share: float


@fast_dataclass
class LineShare:
    file: str | None
    line: int | None
    # The op on this line that has the largest share.
    op: str
    share: float
    text: str


@fast_dataclass
class CastShare:
    name: str
    kind: str
    share: float


@fast_dataclass
class Culprit:
    # None for code outside every model.
    module: str | None
    op: str
    file: str | None
    line: int | None
    message: str
    text: str
    # The id of the finding whose message this is.
    cause: Unlisted[str]
    phase: Phase = Phase.FORWARD
    # The step of training at which it was seen.
    step: Omissible[int] = None


@fast_dataclass
class Remedy:
    keep_f32: list[str]
    # Of the model's output. None for a remedy that has a `kind`.
    error_after: float | None
    # The kept modules whose results are not cast back.
    f32_results: list[str]
    # The kept weights that need a copy of their own, since a narrow module shares them.
    untie: list[str]
    # The model's inputs that must not be cast.
    f32_inputs: list[str]
    kind: Omissible[RemedyKind] = None
    # For `f32-lines`, each as its file and its number.
    lines: Omissible[list[tuple[str, int]]] = None
    # Only with `verify`.
    loss_before: Omissible[float] = None
    loss_after: Omissible[float] = None
    loss_f32: Omissible[float] = None

    @property
    def error_left(self) -> float:
        """A remedy that was not run is not known to help."""
        return math.inf if self.error_after is None else self.error_after


def remedy_of_kind(kind: RemedyKind, lines: list[tuple[str, int]] | None = None) -> Remedy:
    return Remedy([], None, [], [], [], kind, lines)


@fast_dataclass
class MaxErrorResult:
    # One limit for every metric, or one for each that is named.
    max_error: float | dict[str, float]
    passed: bool


@fast_dataclass(kw_only=True)
class TraceRecord:
    model: str
    dtype: str
    # How the model came to be narrow: cast, stored or autocast.
    mode: str
    output: str
    ops: int
    error: OutputError
    outputs: list[NamedError]
    # The outputs that are caches for a later call, which are only checked for NaN and inf.
    caches: list[str] = field(default_factory=list)
    explained: float = 0.0
    culprit: Culprit | None = None
    remedy: Remedy | None = None
    findings: list[Finding]
    modules: list[ModuleShare] = field(default_factory=list)
    lines: list[LineShare] = field(default_factory=list)
    casts: list[CastShare] = field(default_factory=list)
    # The fields above describe one call, and `call` says which of a script's that is.
    call: Omissible[ScriptCall] = None
    calls: Calls = field(default_factory=lambda: Calls(count=1, examined=1))
    # The largest error in each metric, over all the calls that were examined. A mismatch is
    # pooled over them, and its `call` is the one in which the largest fraction differs.
    worst: list[CallError]
    not_finite: NotFinite | None
    # Over all the calls that were examined. None if the output has no rows.
    top1: TopChanges | None = None
    # The next three are only for a whole script.
    steps: Omissible[Steps] = None
    parameters: Omissible[list[ParameterError]] = None
    history: Omissible[list[StepErrors]] = None
    # Only with `verify`.
    verification: Omissible[Verification] = None
    # Only with `max_error`.
    gate: Omissible[MaxErrorResult] = None
    # The name of each module's class, under the module's name.
    classes: Unlisted[Mapping[str, str]] = field(default_factory=dict)
    # The modules' names in the order of their first op.
    order: Unlisted[tuple[str, ...]] = ()
    # How many values each output of integers, booleans or strings has.
    discrete_sizes: Unlisted[Mapping[str, int]] = field(default_factory=dict)
    # Whether the user picked this one of a script's calls.
    is_picked: Unlisted[bool] = False
    # Whether the culprit was found in the rest of the run, and not in the call that is described.
    is_culprit_of_run: Unlisted[bool] = False
    # Whether that culprit is where the NaN or inf of `not_finite` begins.
    is_culprit_not_finite: Unlisted[bool] = False
    # Whether the script's code outside its model calls was followed.
    is_whole_run: Unlisted[bool] = False
    # How many narrow weights have updates that could not be measured.
    unmeasured_updates: Unlisted[int] = 0
    # Whether a weight or a moment got a NaN or inf, after which nothing was examined.
    is_spoiled: Unlisted[bool] = False
    # The error of each examined call, in the metric of its own explained output.
    call_errors: Unlisted[tuple[CallError, ...]] = ()

    @property
    def is_training(self) -> bool:
        return bool(self.history or (self.steps and self.steps.count))

    @property
    def far_gradient_error(self) -> float | None:
        """The largest error of a step's gradients, if that is more than ordinary."""
        largest = max((each.gradient_error or 0.0 for each in self.history or ()), default=0.0)
        return largest if largest >= thresholds.MIN_GRADIENT_ERROR else None

    @property
    def is_about_run(self) -> bool:
        """Whether the answer is about a whole run, so that one call's shares are beside it."""
        is_clean_training = self.is_training and self.is_whole_run and not self.culprit
        return self.is_culprit_of_run or is_clean_training

    @property
    def is_complete(self) -> bool:
        """Whether all that was asked about was examined."""
        return all(finding.id != Id.NOT_EXAMINED for finding in self.findings)

    @property
    def fails_in_format(self) -> bool:
        """Whether a call raises an error in the narrow format, and none in f32."""
        return any(finding.id == Id.FAILS_IN_FORMAT for finding in self.findings)

    @property
    def has_stale_casts(self) -> bool:
        """Whether the script's calls used other weights than those that were examined."""
        return any(finding.id == Id.STALE_CAST for finding in self.findings)

    @property
    def has_fault(self) -> bool:
        """Whether the trace fails, whatever `max_error` is."""
        return self.has_not_finite_fault or self.fails_in_format

    @property
    def has_not_finite_fault(self) -> bool:
        return self.not_finite is not None and self.not_finite.is_fault

    @property
    def is_explained(self) -> bool:
        if math.isinf(self.error.value) and not self.culprit:
            return False
        return all(finding.id != Id.UNEXPLAINED for finding in self.findings)


def without_a_call(dtype: str, calls: int) -> TraceRecord:
    """For a run in which something was found, though no model call could be measured."""
    return TraceRecord(
        model="",
        dtype=dtype,
        mode="stored",
        output="",
        ops=0,
        error=OutputError("l2", math.nan),
        outputs=[],
        findings=[],
        calls=Calls(calls, 0),
        worst=[],
        not_finite=None,
    )
