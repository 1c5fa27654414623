"""The record of one result. `check`'s judge adds the known mistakes, the place and the figures."""

import numpy as np
import torch
from torch import Tensor

from bf16cli.commands.check.index_patterns import pattern_of
from bf16cli.commands.check.locate import Location
from bf16cli.commands.check.record import CheckRecord, Direction, Reason
from bf16cli.commands.check.run import judge
from bf16cli.commands.check.where import where_of
from bf16cli.commands.match.errors import Errors
from bf16cli.commands.match.groups import Failure
from bf16cli.commands.match.indexes import IndexErrors
from bf16cli.commands.match.pairing import dtype_name
from bf16cli.commands.match.patterns import has_a_rounded_factor
from bf16cli.commands.match.record import OutputRecord
from bf16cli.commands.match.results import Role, name_of
from bf16cli.dispatch.values import NARROW
from bf16cli.formats.elements import F32
from bf16cli.options.settings import Settings
from bf16cli.reference.measured import MeasuredReference
from bf16cli.report.ids import Id
from bf16cli.report.records import Where
from bf16cli.session import Session
from bf16cli.stats.locations import Places
from bf16cli.tensors.adapters import as_tensor

_MESSAGES = {
    Reason.DISTANCE: "{failing} further off than rounding each step explains.",
    Reason.SPREAD: "Each error is small, but together they are too large to be rounding.",
    Reason.BIAS: "The errors go {direction}, by more than rounding or chance explains.",
    Reason.PATTERN: "The errors are small, but follow those of a wrong constant, op or factor.",
    Reason.KNOWN_MISTAKE: "Its errors are exactly those that a known mistake predicts.",
    Reason.STRICT: "{failing} further off than f32 arithmetic explains, which `strict` fails.",
}
_OVERWRITTEN = (
    "The kernel overwrites it, and the reference does not. If that is meant, give the kernel a"
    " clone."
)


def output_record(
    result: Errors, is_rounded: bool, failure: Failure | None, session: Session[Settings]
) -> OutputRecord:
    """`is_rounded` says that its errors are more than those of f32 arithmetic."""
    judgement = _judgement(result, is_rounded, failure, session)
    mismatches = judgement.mismatches if judgement else int(result.errors.count_nonzero())
    reason = _reason(result, is_rounded, failure, judgement)
    where, count, direction = None, 0, None
    if judgement and reason:
        where, count, direction = judgement.where, judgement.failures, judgement.direction_of_bias
    if failure:
        failing = result.beyond_f32() & failure.mask
        count, direction = int(failing.sum()), failure.direction
        where = where or (_where(result, failing) if count else None)
    return OutputRecord(
        name=name_of(result.key),
        verdict="fail" if reason else "usual" if is_rounded else "close" if mismatches else "exact",
        reason=reason,
        where=where,
        message=_message(result, reason, count, direction) if reason else None,
        dtype=dtype_name(result.got),
        shape=tuple(result.got.shape),
        mismatches=mismatches,
        failures=count,
        rel_l2=judgement.rel_error.l2 if judgement else None,
        noise=result.relative(result.sigma) if is_rounded and result.is_float else None,
        worst=judgement.worst if judgement and mismatches else [],
        judgement=judgement,
    )


def _reason(
    result: Errors, is_rounded: bool, failure: Failure | None, judgement: CheckRecord | None
) -> Reason | None:
    """That of our own rule, or of `check`'s judge, which knows mistakes too small for that rule."""
    if not judgement or not judgement.reason or (is_rounded and _is_no_mistake(result, judgement)):
        return failure.reason if failure else None
    if not failure:
        return judgement.reason
    # A known mistake says more than that a kernel is not strict enough.
    says_more = failure.reason is Reason.STRICT and judgement.reason is Reason.KNOWN_MISTAKE
    return judgement.reason if says_more else failure.reason


def _is_no_mistake(result: Errors, judgement: CheckRecord) -> bool:
    """Whether the reference's own roundings explain what `check` takes for one."""
    cause = judgement.cause.id if judgement.cause else None
    if cause == Id.NARROW_OUTPUT:
        theirs = result.expectation.as_written.value_of(result.key)
        return theirs is not None and any(
            theirs.equal(theirs.to(d).to(theirs.dtype)) for d in NARROW
        )
    return cause == Id.SCALE_FACTOR and has_a_rounded_factor(result)


def _message(result: Errors, reason: Reason, count: int, direction: Direction | None) -> str:
    if result.key[0] is Role.IN_PLACE and result.key not in result.expectation.exact:
        return _OVERWRITTEN
    total = result.errors.numel()
    failing = "It is" if total == 1 else f"{count:,} of {total:,} {'is' if count == 1 else 'are'}"
    if isinstance(result, IndexErrors) and reason is Reason.DISTANCE:
        return f"{failing} chosen wrongly or twice. No tie or rounding explains that choice."
    return _MESSAGES[reason].format(failing=failing, direction=direction)


def _judgement(
    result: Errors, is_rounded: bool, failure: Failure | None, session: Session[Settings]
) -> CheckRecord | None:
    """None for integers, and where there is no number to judge."""
    if not result.is_float or result.exact32.isnan().all():
        return None
    # The reference is only f64, so nothing can be judged more finely than in f32.
    values = result.got.float() if result.got.dtype is torch.float64 else result.got
    got = as_tensor(name_of(result.key), values)
    f32_bound = result.f32_bound()
    of_noise = result.usual_bound if is_rounded else f32_bound
    usual_bound = of_noise + result.half_ulp + result.excused
    if failure:
        # Where the errors fail together, rounded steps are no excuse for any of them.
        usual_bound = torch.where(failure.mask, f32_bound, usual_bound)
    exact, fmt = result.exact.double().numpy(), got.narrow_format or F32
    reference = MeasuredReference(exact, f32_bound.numpy(), usual_bound.numpy(), fmt, bool(failure))
    return judge(reference, got, session.report_options(), session.workers)


def _where(result: Errors, failing: Tensor) -> Where:
    flat = np.flatnonzero(failing.numpy())
    places = Places.of(flat, result.got.float().numpy().ravel()[flat], tuple(failing.shape))
    return where_of(Location(places, pattern_of(places)), "reference")
