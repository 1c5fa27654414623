"""`compare` with `max_error`: a limit on the error as a whole takes the place of the verdict."""

import math
from dataclasses import replace
from typing import TypeVar

from bf16cli.commands.check.record import CheckRecord, Judgement, Reason
from bf16cli.commands.compare.checkpoints import worst_first, worst_verdict
from bf16cli.commands.compare.record import CheckpointRecord, TensorVerdict
from bf16cli.formats.printing import rough
from bf16cli.options.parse import ErrorLimits
from bf16cli.report.records import GateResult

_Judgement = TypeVar("_Judgement", bound=Judgement)
_NAMES = {"l2": "relative L2 error", "kl": "mean KL"}


def with_error_limits(
    record: CheckRecord | CheckpointRecord, limits: ErrorLimits
) -> CheckRecord | CheckpointRecord:
    if isinstance(record, CheckRecord):
        return _limit_tensor(record, limits)
    return _limit_checkpoint(record, limits)


def _sentence(whose: str, metric: str, error: float, limits: ErrorLimits) -> str:
    side = "within" if limits.allows(metric, error) else "over"
    limit = f"{side} the limit of {limits.of(metric):g}"
    return f"{whose} {_NAMES[metric]} is {rough(error)}, {limit}."


def _of_masks(plain: float, limited: float) -> str:
    """Says why the error that is held to the limit is not the one in the figures."""
    if rough(plain) == rough(limited):
        return ""
    return " That counts an overflow." if limited == math.inf else " That leaves out the masks."


def _with_verdict(
    record: _Judgement, limits: ErrorLimits, is_within: bool, is_rest_right: bool, headline: str
) -> _Judgement:
    """The record with its verdict set by the limits.

    `is_rest_right` is false after a failure that no limit excuses, such as an unmet tolerance.
    """
    result = record.gate or GateResult(None, None, None, 0, 0, True)
    result = replace(result, passed=is_within and is_rest_right, max_error=limits.given)
    record = replace(record, gate=result, headline=headline)
    if not is_rest_right:
        return record
    if not is_within:
        return replace(record, verdict="fail", reason=Reason.MAX_ERROR)
    verdict = "usual" if record.verdict == "fail" else record.verdict
    return replace(record, verdict=verdict, reason=None, failures=0, where=None)


def _error_to_limit(plain: float, limited: float | None) -> float:
    return plain if limited is None else limited


def _limit_tensor(record: CheckRecord, limits: ErrorLimits) -> CheckRecord:
    errors = {"l2": _error_to_limit(record.rel_error.l2, record.limited_l2)}
    if logits := record.logits:
        # A row of the reference that is no distribution has no KL, so the output must be none too.
        skips_rows = logits.rows * record.shape[-1] < record.count
        errors["kl"] = math.inf if skips_rows and record.nonfinite_mismatches else logits.kl.mean
    metrics = list(limits.given) if isinstance(limits.given, dict) else list(errors)[-1:]
    is_within = all(limits.allows(metric, errors[metric]) for metric in metrics)
    headline = " ".join(_sentence("The", metric, errors[metric], limits) for metric in metrics)
    headline += _of_masks(record.rel_error.l2, errors["l2"]) * ("l2" in metrics)
    return _with_verdict(record, limits, is_within, not record.gate or record.gate.passed, headline)


def _limit_checkpoint(record: CheckpointRecord, limits: ErrorLimits) -> CheckpointRecord:
    """Each tensor is held to the limit, since a small one would be lost in the total."""

    def held_to_limit(row: TensorVerdict) -> TensorVerdict:
        if row.rel_l2 is None or (record.gate and row.failures):
            return row
        if not limits.allows("l2", _error_to_limit(row.rel_l2, row.limited_l2)):
            return replace(row, verdict="fail")
        return replace(row, verdict="usual", failures=0) if row.verdict == "fail" else row

    rows = worst_first(map(held_to_limit, record.tensors))
    plain = max((row.rel_l2 or 0 for row in rows), default=0)
    worst = max((_error_to_limit(row.rel_l2 or 0, row.limited_l2) for row in rows), default=0)
    is_within = limits.allows("l2", worst)
    is_unpaired = record.only_in_got or record.only_in_reference or record.shape_mismatches
    is_rest_right = not is_unpaired and (worst_verdict(rows) != "fail" or not is_within)
    headline = _sentence("The worst tensor's", "l2", worst, limits) + _of_masks(plain, worst)
    record = replace(record, tensors=rows, verdict=record.verdict if is_rest_right else "fail")
    return _with_verdict(record, limits, is_within, is_rest_right, headline)
