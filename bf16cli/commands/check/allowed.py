"""What `allow` does in both `check` and `compare`: it tries other roundings, and says so."""

from collections.abc import Callable, Set
from dataclasses import replace

from bf16cli.commands.check import thresholds
from bf16cli.commands.check.departures import AnyJudgement, as_usual, has_no_fault, is_explained
from bf16cli.commands.check.record import Cause, Judgement
from bf16cli.formats.rounding import NEAREST, Mode, Rounding
from bf16cli.report.ids import Id
from bf16cli.report.records import Finding

# The ways to store a result that can be allowed.
ROUNDINGS = {
    Id.TRUNCATION: (Rounding(Mode.TRUNCATE), "The results are truncated."),
    Id.TIES_AWAY: (Rounding(Mode.NEAREST_AWAY), "Ties are rounded away from zero."),
    Id.ROUND_DOWN: (Rounding(Mode.DOWN), "The results are rounded down."),
    Id.ROUND_UP: (Rounding(Mode.UP), "The results are rounded up."),
    Id.SATURATION: (Rounding(saturate=True), "The results stop at the largest finite value."),
    Id.FLUSH_TO_ZERO: (Rounding(ftz=True), "Subnormal values become zero."),
}


def with_allowed_rounding(
    judged: Callable[[Rounding], AnyJudgement], asked: Rounding, allowed: Set[str]
) -> AnyJudgement:
    """The verdict for the rounding that was asked, unless that fails and an allowed one is better.

    `judged` gives the verdict on the output for any rounding.
    """
    best = judged(asked)
    for cause in (cause for cause in ROUNDINGS if cause in allowed):
        if best.verdict != "fail":
            break
        wanted, description = ROUNDINGS[cause]
        # Only the fields that make this cause are changed, so the user's other options stay.
        changes = {key: v for key, v in vars(wanted).items() if v != getattr(NEAREST, key)}
        other = judged(rounding := replace(asked, **changes))
        if names(best, {cause}) or is_better(other, best):
            # The next may come on top of this one, as saturation on truncation.
            best, asked = as_meant(other, cause, description, is_allowed=True), rounding
    return best


def names(record: Judgement, causes: Set[str]) -> bool:
    """Whether the record's cause is one of these."""
    return record.cause is not None and record.cause.id in causes


def is_better(other: Judgement, record: Judgement) -> bool:
    """Whether another verdict on a failing output passes it, or says more of its fault."""
    if has_no_fault(other):
        return True
    are_few = 0 < other.failures < thresholds.MAX_SHARE_LEFT * record.failures
    return are_few or (is_explained(other) and not is_explained(record))


def as_meant(record: AnyJudgement, cause: Id, description: str, is_allowed: bool) -> AnyJudgement:
    """Reports a behaviour that is no fault, in a record that was judged against a kernel with it.

    It becomes a finding. If the output has no fault beside it, it becomes the cause too.
    """
    why = "is allowed" if is_allowed else "a GPU cannot avoid"
    finding = Finding(
        cause, record.mismatches, f"{description} The rest is judged apart from that."
    )
    record = replace(record, findings=[finding, *record.findings])
    if not _is_faulty(record):
        record = replace(record, cause=Cause(cause, 1.0, description))
    return as_usual(record, f"Its errors are within those of {cause}, which {why}.")


def with_advice_to_allow(record: AnyJudgement, allowable: Set[str]) -> AnyJudgement:
    """Tells how to accept the cause of a faulty output, if it is one of these."""
    cause = record.cause
    if not cause or cause.id not in allowable or not _is_faulty(record):
        return record
    message = f'{cause.message} If it is meant, add `allow="{cause.id}"`.'
    return replace(record, cause=replace(cause, message=message))


def _is_faulty(record: Judgement) -> bool:
    """Whether it fails for a real fault, and not just by the user's tolerance or by `strict`.

    A correct output is offered a tolerance and a faulty one is not, so `passes_with` tells which.
    """
    return not has_no_fault(record) and record.passes_with.atol is None
