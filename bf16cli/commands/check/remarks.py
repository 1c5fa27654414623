"""What the computation adds to a record beside the verdict. None of it changes the verdict."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bf16cli.commands.check import thresholds
from bf16cli.commands.check.allowed import with_advice_to_allow
from bf16cli.commands.check.effective_bits import effective_bits
from bf16cli.commands.check.findings import other_default, wide_inputs, with_hint
from bf16cli.commands.check.guesses import Guess
from bf16cli.commands.check.known_behaviours import can_be_allowed
from bf16cli.commands.check.record import CheckRecord
from bf16cli.formats.rounding import Mode
from bf16cli.reference.computation import Computation
from bf16cli.report.ids import Id
from bf16cli.report.records import Finding

_ACCUMULATOR_CAUSES = (Id.BF16_ACCUMULATOR, Id.F16_ACCUMULATOR, Id.SHORT_ACCUMULATOR)


def with_remarks(record: CheckRecord, guess: Guess, asked: Computation) -> CheckRecord:
    """`asked` is the computation as the user's call gave it, before any guess."""
    judged = guess.computation
    findings = [*record.findings, *_guessed(judged, asked), *_weak_pass(record, judged)]
    record = replace(record, findings=findings)
    if (count := judged.nonfinite_inputs()) is not None:
        record = replace(record, nonfinite_inputs=count)
    if record.verdict == "fail" and record.cause and can_be_allowed(record.cause.id, judged):
        record = with_advice_to_allow(record, {record.cause.id} - guess.report_options.allowed)
    if judged.hint:
        record = with_hint(record, judged.hint)
    if _errors_tell_of_accumulator(record) and (sums := judged.sums_of_products()):
        got = guess.got.take(sums.positions).astype(np.float32)
        record = replace(record, effective_bits=effective_bits(sums, got, judged.fmt))
    if record.where and record.where.is_by_rows and judged.stacked_matrix:
        # The rows are counted within each matrix of the stack, while the map shows them all.
        message = f"in each {judged.stacked_matrix}, {record.where.message}"
        record = replace(record, where=replace(record.where, message=message))
    return record


def _guessed(judged: Computation, asked: Computation) -> Iterator[Finding]:
    """Tells the user of each guess that they would not expect."""
    if judged.method.uncast:
        usually_wide = asked.cast_choices().first
        if names := [name for name in judged.method.uncast if name not in usually_wide]:
            yield wide_inputs({name: judged.inputs[name] for name in names}, judged.fmt)
    if judged.has_hidden_scales:
        message = (
            "The wide inputs are fp8 values times a scale, so the kernel is judged as one that took"
            " them in fp8."
        )
        yield Finding(Id.HIDDEN_SCALE, judged.order.count, message)
    for name, value in judged.parameters.items():
        if value != asked.parameters[name]:
            yield other_default(name, value, asked.parameters[name], judged.order.count)


def _weak_pass(record: CheckRecord, judged: Computation) -> Iterator[Finding]:
    """A warning where the error bound is so wide that a pass says little."""
    if record.verdict == "fail" or not (typical := judged.typical_error_bound()):
        return
    error_bound, result = typical
    if error_bound > thresholds.WEAK_BOUND_SHARE * result:
        share = f"{error_bound / result:.0%} of" if error_bound < result else "more than"
        message = (
            "A pass means little here: the terms cancel so much that a correct kernel may be off by"
            f" {share} a typical result. Check again with shorter sums, or inputs of one sign."
        )
        yield Finding(Id.CANCELLATION, judged.order.count, message)


def _errors_tell_of_accumulator(record: CheckRecord) -> bool:
    """Whether the errors can tell the accumulator's width. Those with another cause cannot."""
    if record.verdict in ("exact", "close") or not record.cause:
        return record.rounding == Mode.NEAREST_EVEN.value
    if record.cause.id != Id.UNEXPLAINED:
        return record.cause.id in _ACCUMULATOR_CAUSES
    return (
        record.mismatches > thresholds.MIN_ACCUMULATOR_MISMATCHES * record.count
        and record.rel_error.l2 < thresholds.MAX_ACCUMULATOR_ERROR
    )
