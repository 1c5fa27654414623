"""What was found in a run beyond its model calls, and how that joins the record of those calls."""

from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum, auto

from bf16cli.commands.trace.record import Culprit, Remedy, RemedyKind, TraceRecord, remedy_of_kind
from bf16cli.commands.trace.sites import Site
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.report.ids import Id
from bf16cli.report.records import Finding

# Causes in a model call that every narrow model has to some degree.
_ORDINARY = (Id.COARSE_ROUNDING, Id.ROUNDED_WEIGHT, Id.AMPLIFIED_ROUNDING, Id.UNEXPLAINED)
_BLOCKING = (Id.NOT_EXAMINED, Id.FAILS_IN_FORMAT)


class Rank(IntEnum):
    """Of several faults, the one that comes first here is the culprit."""

    NOT_FINITE = auto()
    MODEL_CALL = auto()
    GRADIENT = auto()
    LOST_UPDATE = auto()
    GRADIENT_SUM = auto()
    RUNNING_SUM = auto()
    OUTSIDE_CODE = auto()
    ROUNDING_IN_MODEL_CALL = auto()
    LOST_DECAY = auto()
    LOST_EPSILON = auto()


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


def with_faults(record: TraceRecord, faults: Sequence[Fault]) -> TraceRecord:
    """The record with the faults' findings, and with the gravest fault of all as its culprit."""
    if not faults:
        return record
    faults = sorted(faults, key=lambda fault: fault.rank)
    if faults[0].finding.id == Id.EPSILON_UNDERFLOW:
        faults = [
            faults[0],
            *(fault for fault in faults[1:] if fault.rank is not Rank.LOST_EPSILON),
        ]
    found, first, own = [fault.finding for fault in faults], faults[0], _rank_of_call(record)
    if own is not None and own < first.rank:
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
