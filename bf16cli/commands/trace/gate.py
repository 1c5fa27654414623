"""Holds a trace to `max_error`."""

from dataclasses import replace
from typing import TypeVar

from bf16cli.commands.trace.record import MaxErrorResult, TraceRecord
from bf16cli.options.parse import ErrorLimits

_Record = TypeVar("_Record", bound=TraceRecord)


def with_gate(record: _Record, limits: ErrorLimits | None) -> _Record:
    """What was not examined cannot pass."""
    if not limits:
        return record
    passed = record.is_complete and not (record.has_fault or record.has_stale_casts)
    if passed:
        limits.refuse_unused(error.limit_name for error in record.worst)
        passed = all(limits.allows(error.limit_name, error.value) for error in record.worst)
    return replace(record, gate=MaxErrorResult(limits.given, passed))
