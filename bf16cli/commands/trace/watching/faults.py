"""What was found in a run beyond its model calls, and how that joins the record of those calls."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from enum import IntEnum, auto

from bf16cli.commands.trace import thresholds
from bf16cli.commands.trace.record import Culprit, Remedy, RemedyKind, TraceRecord, remedy_of_kind
from bf16cli.commands.trace.sites import Site
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.report.ids import Id
from bf16cli.report.records import Finding

# Causes in a model call that every narrow model has to some degree.
_ORDINARY = (
    Id.COARSE_ROUNDING,
    Id.ROUNDED_WEIGHT,
    Id.AMPLIFIED_ROUNDING,
    Id.FLIPPED_DECISION,
    Id.UNEXPLAINED,
)
_BLOCKING = (Id.NOT_EXAMINED, Id.FAILS_IN_FORMAT)


class Rank(IntEnum):
    """Of several faults, the one that comes first here is the culprit."""

    NOT_FINITE = auto()
    NO_PROGRESS = auto()
    MODEL_CALL = auto()
    GRADIENT = auto()
    LOST_UPDATE = auto()
    GRADIENT_SUM = auto()
    RUNNING_SUM = auto()
    LOST_MERGE = auto()
    OUTSIDE_CODE = auto()
    ROUNDING_IN_MODEL_CALL = auto()
    LOST_DECAY = auto()
    LOST_EPSILON = auto()
    # A finding that would be a fault only in a longer run. It is never the culprit.
    HARMLESS = auto()


# These may only repeat the cause of another fault, such as a NaN.
_ECHOES = (Rank.GRADIENT, Rank.OUTSIDE_CODE, Rank.LOST_EPSILON)


@fast_dataclass
class Fault:
    rank: Rank
    finding: Finding
    culprit: Culprit
    remedy: Remedy | None

    @classmethod
    def at(
        cls, site: Site, rank: Rank, finding: Finding, remedy: Remedy | RemedyKind | None
    ) -> "Fault":
        if isinstance(remedy, RemedyKind):
            remedy = remedy_of_kind(remedy)
        return cls(rank, finding, site.as_culprit(finding), remedy)

    def seen_at(self, step: int | None) -> "Fault":
        return replace(self, culprit=replace(self.culprit, step=step))


def _rank_of_call(record: TraceRecord) -> Rank | None:
    if record.culprit is None:
        return None
    if record.error.value == float("inf"):
        return Rank.NOT_FINITE
    return Rank.ROUNDING_IN_MODEL_CALL if record.culprit.cause in _ORDINARY else Rank.MODEL_CALL


def without_ordinary_culprit(record: TraceRecord) -> TraceRecord:
    """A call's plain rounding is no fault of a run of training, unless its gradients stay far off.

    The worst of many calls is often sensitive to one rounding by chance. Its finding remains.
    """
    errors = [each.gradient_error for each in record.history or () if each.gradient_error]
    if not errors or _rank_of_call(record) is not Rank.ROUNDING_IN_MODEL_CALL:
        return record
    if min(errors[-2:]) >= thresholds.MIN_GRADIENT_ERROR:
        return record
    assert record.culprit is not None
    findings = [
        replace(each, message=f"In the worst call: {each.message}")
        if each.id == record.culprit.cause
        else each
        for each in record.findings
        if each.id != Id.UNEXPLAINED
    ]
    return replace(record, culprit=None, remedy=None, findings=findings)


def _place_and_cause(culprit: Culprit | None) -> Hashable:
    return culprit and (culprit.file, culprit.line, culprit.cause)


def with_faults(record: TraceRecord, faults: Sequence[Fault]) -> TraceRecord:
    """The record with the faults' findings, and with the gravest fault of all as its culprit."""
    faults = sorted(faults, key=lambda fault: fault.rank)
    graver = [record.culprit, *(fault.culprit for fault in faults if fault.rank not in _ECHOES)]
    known = set(map(_place_and_cause, graver))
    faults = [
        f for f in faults if f.rank not in _ECHOES or _place_and_cause(f.culprit) not in known
    ]
    if not faults:
        return record
    first, own = faults[0], _rank_of_call(record)
    has_nan = Rank.NOT_FINITE in (first.rank, own)
    found = [fault.finding for fault in faults if not (has_nan and fault.rank is Rank.HARMLESS)]
    if first.rank is Rank.HARMLESS or (own is not None and own < first.rank):
        return replace(record, findings=[*record.findings, *found])
    is_not_finite = first.rank is Rank.NOT_FINITE
    # Beside a NaN, what was found in some other call would only distract.
    others = [each for each in record.findings if each.id in _BLOCKING or not is_not_finite]
    return replace(
        record,
        culprit=first.culprit,
        remedy=first.remedy,
        findings=[*found, *others],
        is_culprit_of_run=True,
        is_culprit_not_finite=is_not_finite,
    )
