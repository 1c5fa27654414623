"""What a departure from the call does to a verdict.

A kernel departs from the call when it casts an input (input_casts.py) or rounds a constant
(rounded_constants.py). `check` then judges the output against a reference that does the same, which
shows whether the rest of the kernel is right. The departure's own error still counts: if it is
gross, the output fails unless the user allows that cause.

`has_no_fault` and `is_explained` serve every place that chooses between two verdicts on one output.
"""

from dataclasses import replace
from typing import TypeVar

from bf16cli.commands.check import thresholds
from bf16cli.commands.check.record import (
    VERDICTS,
    Cause,
    CheckRecord,
    Judgement,
    PassesWith,
    Reason,
)
from bf16cli.formats.elements import Format
from bf16cli.report.ids import Id
from bf16cli.stats import thresholds as stats_thresholds

AnyJudgement = TypeVar("AnyJudgement", bound=Judgement)


def has_no_fault(record: Judgement) -> bool:
    """Whether the output passes, or fails only because `strict` was asked for."""
    return record.reason in (None, Reason.STRICT)


def is_explained(record: Judgement) -> bool:
    """Whether the output passes, or fails for a cause that is known."""
    return record.verdict != "fail" or bool(record.cause and record.cause.explained)


def is_gross(rel_l2: float, fmt: Format, without_outliers: float = 0) -> bool:
    """Whether a relative L2 error is too large to pass as rounding.

    The error without the outliers counts too, since a few large values can hide that the rest is
    ruined.
    """
    limit = thresholds.GROSS_ERROR_EPSILONS * fmt.epsilon
    return rel_l2 > limit or without_outliers > max(limit, stats_thresholds.DAMAGED_ERROR)


def failed_by(record: CheckRecord, cause_id: Id, headline: str, advice: str) -> CheckRecord:
    """The record as a failure whose cause is a departure."""
    cause = Cause(cause_id, 1.0, advice)
    reason = Reason.KNOWN_MISTAKE if record.reason in (None, Reason.STRICT) else record.reason
    return replace(
        record,
        verdict="fail",
        reason=reason,
        cause=cause,
        headline=headline,
        passes_with=PassesWith(),
    )


def as_usual(record: AnyJudgement, headline: str) -> AnyJudgement:
    """An output that passes only thanks to a departure gets no better verdict than `usual`."""
    if record.verdict == "fail":
        return record
    verdict = max(record.verdict, "usual", key=VERDICTS.index)
    return replace(record, verdict=verdict, headline=headline)
