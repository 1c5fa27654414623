"""Who is to blame for the error at a model's output."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import field

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.report.fields import Omissible, Unlisted
from bf16cli.report.ids import Id
from bf16cli.report.records import Finding

# The metric of an output of integers, booleans or strings: the fraction of its values that differ.
MISMATCH = "mismatch"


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
    """Where a NaN or inf first came out of a model."""

    # The optimizer's step. Only forward calls are examined, so it is always None.
    step: int | None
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
    module: str
    op: str
    file: str | None
    line: int | None
    message: str
    text: str
    # The id of the finding whose message this is.
    cause: Unlisted[str]


@fast_dataclass
class Remedy:
    keep_f32: list[str]
    error_after: float
    # The kept modules whose results are not cast back.
    f32_results: list[str]
    # The kept weights that need a copy of their own, since a narrow module shares them.
    untie: list[str]
    # The model's inputs that must not be cast.
    f32_inputs: list[str]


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

    @property
    def is_complete(self) -> bool:
        """Whether all that was asked about was examined."""
        return all(finding.id != Id.NOT_EXAMINED for finding in self.findings)

    @property
    def fails_in_format(self) -> bool:
        """Whether a call raises an error in the narrow format, and none in f32."""
        return any(finding.id == Id.FAILS_IN_FORMAT for finding in self.findings)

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
