"""Measures the model calls of a run that it is given, and explains the worst.

A call can be explained only while its weights and inputs are there, so that is done for each
call that is the worst so far.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from bf16cli.commands.trace import findings, thresholds
from bf16cli.commands.trace.measurement.failures import FormatFailure, our_failure
from bf16cli.commands.trace.measurement.outputs import NothingFinite, NothingToMeasure
from bf16cli.commands.trace.measurement.traced_call import RoundedInput, TracedCall
from bf16cli.commands.trace.record import (
    MISMATCH,
    CallError,
    Calls,
    NotFinite,
    ScriptCall,
    TopChanges,
    TraceRecord,
    worst_errors,
)
from bf16cli.commands.trace.run import explain, measure
from bf16cli.commands.trace.watching.departures import ExpectedOutputs
from bf16cli.commands.trace.watching.spread import is_in_spread
from bf16cli.dispatch.runs import NarrowRun
from bf16cli.dispatch.unpacking import unpacked
from bf16cli.dispatch.values import NARROW, has_nan_or_inf
from bf16cli.errors import InputError
from bf16cli.report.ids import Id
from bf16cli.report.records import Finding
from bf16cli.reporter import Reporter

# So many errors are kept for the plot, and after those only a spread.
_PLOTTED_CALLS = 1000


class _Severity(NamedTuple):
    """How bad a call is. Calls are compared by these fields, in this order."""

    has_new_nan: bool
    is_past_limit: bool
    error: float


def may_return_floats(model: Any, args: Any, kwargs: Any, method: Any) -> bool:
    """Runs the method once as it is, and restores all state."""
    traced = TracedCall(model, args, kwargs, method)
    returned = traced.run(NarrowRun(follows_modules=False))
    return bool(returned.floats or returned.unreadable or returned.caches)


def not_finite_outputs(output: Any) -> list[torch.Tensor]:
    """All the floats of a call's output if any is NaN or +inf, and otherwise none."""
    # Under vmap and the like a tensor's values cannot be read.
    with suppress(RuntimeError, TypeError, ValueError):
        tensors = list(unpacked(output, opens_caches=False).floats.values())
        if any(map(has_nan_or_inf, tensors)):
            return tensors
    return []


class _Mismatches:
    """Pools each output's mismatches over the calls, since one flip is much of a small batch."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[str, str]] = Counter()
        self._differing: Counter[tuple[str, str]] = Counter()
        self._worst: dict[tuple[str, str], CallError] = {}

    def add(self, number: int, record: TraceRecord) -> None:
        self._counts.update({(record.model, name): n for name, n in record.discrete_sizes.items()})
        for out in record.outputs:
            if out.metric == MISMATCH:
                key = record.model, out.name
                self._differing[key] += round(out.value * record.discrete_sizes[out.name])
                if key not in self._worst or out.value > self._worst[key].value:
                    self._worst[key] = CallError(number, out.name, MISMATCH, out.value)

    def pooled(self) -> list[CallError]:
        return [
            replace(error, value=self._differing[key] / self._counts[key])
            for key, error in self._worst.items()
        ]


def _float_errors(record: TraceRecord) -> list[CallError]:
    return [error for error in record.worst if error.metric != MISMATCH]


class Survey:
    """`allows` says whether an error, in a metric, is within `max_error`."""

    def __init__(
        self,
        dtype: str | None,
        metric: str | None,
        allows: Callable[[str, float], bool],
        new_reporter: Callable[[], AbstractContextManager[Reporter]],
    ) -> None:
        self._dtype, self._metric = dtype, metric
        self._allows, self._new_reporter = allows, new_reporter
        self._examined = self._explanations = 0
        self._worst: list[CallError] = []
        self._mismatches = _Mismatches()
        self._not_finite: NotFinite | None = None
        # The findings of any call that keep the whole run from passing.
        self._blocking: list[Finding] = []
        # The call that the report describes, and how bad it is.
        self._shown: tuple[int, TraceRecord] | None = None
        self._severity = _Severity(False, False, 0.0)
        # The last call that ran narrow and in f32.
        self._compared = 0
        self._top1: dict[str, TopChanges] = {}
        self._errors: list[CallError] = []
        # The step of training that is under way. The caller keeps it up to date.
        self.step: int | None = None
        # Whether a narrow model has been traced in the other narrow format.
        self.changes_format = False
        # Of the call that was examined last: what it should return, and what it writes to.
        self._expected: ExpectedOutputs | None = None
        self.written: list[torch.Tensor] = []

    @property
    def has_not_finite_fault(self) -> bool:
        return self._not_finite is not None and self._not_finite.is_fault

    def examine(
        self,
        number: int,
        model: Any,
        args: Any,
        kwargs: Any,
        method: Any = None,
        rounded_inputs: Mapping[int, RoundedInput] | None = None,
    ) -> TraceRecord | None:
        """Returns the call's errors if it has any. Raises an error if it cannot be compared."""
        self._expected, self.written = None, []
        traced = TracedCall(model, args, kwargs, method, rounded_inputs)
        try:
            measured = measure(traced, self._dtype, self._metric)
        except FormatFailure as failure:
            self._note_failure(number, failure.record)
            return None
        except NothingFinite as error:
            self._note_not_finite(number, error.in_f32_too)
            raise
        except NothingToMeasure:
            # A module that only handles integers, such as a tokenizer, has nothing to round.
            if any(tensor.is_floating_point() for tensor in traced.tensors):
                raise
            self._examined += 1
            return None
        record = measured.record
        self.changes_format |= traced.other_format is not None
        if traced.other_format is None:
            self._expected = ExpectedOutputs(measured)
            held = (*traced.snapshot.state, *traced.snapshot.others)
            self.written = list(filter(measured.run.has_written_to, held))
        # Its copy of the weights must go before the explanation makes another.
        del traced, measured
        if record.not_finite:
            self._note_not_finite(number, record.not_finite.in_f32_too)
        for finding in record.findings:
            if finding.id == Id.NOT_EXAMINED and finding not in self._blocking:
                self._blocking.append(finding)
        errors = [replace(error, call=number) for error in _float_errors(record)]
        self._mismatches.add(number, record)
        self._worst = worst_errors([*self._worst, *errors])
        if self._is_worse(severity := self._severity_of(record)):
            shown = self._explained(record, TracedCall(model, args, kwargs, method, rounded_inputs))
            culprit = shown.culprit and replace(shown.culprit, step=self.step)
            self._shown, self._severity = (number, replace(shown, culprit=culprit)), severity
        self._add_to_totals(number, record)
        self._examined, self._compared = self._examined + 1, number
        return record

    def compare_with_script(self, output: Any) -> None:
        """Raises an error if the script's own run of the last examined call gave another output."""
        try:
            if self._expected:
                self._expected.check(output)
        except InputError:
            self._examined -= 1
            raise

    def _add_to_totals(self, number: int, record: TraceRecord) -> None:
        if top1 := record.top1:
            so_far = self._top1.get(record.model, TopChanges(0, 0))
            self._top1[record.model] = TopChanges(
                so_far.changed + top1.changed, so_far.rows + top1.rows
            )
        if len(self._errors) < _PLOTTED_CALLS or is_in_spread(number):
            self._errors.append(
                CallError(number, record.output, record.error.metric, record.error.value)
            )

    def _note_failure(self, number: int, record: TraceRecord) -> None:
        """An exception is as bad as a new NaN. The first is reported whichever call is shown."""
        if all(finding.id != Id.FAILS_IN_FORMAT for finding in self._blocking):
            self._blocking.append(record.findings[0])
        if self._is_worse(severity := _Severity(True, True, math.inf)):
            self._shown, self._severity = (number, record), severity
        self._examined += 1

    def _severity_of(self, record: TraceRecord) -> _Severity:
        has_new_nan = record.not_finite is not None and record.not_finite.in_f32_too is False
        fails = not all(self._allows(error.metric, error.value) for error in _float_errors(record))
        # Noise of size s in the logits gives a KL of about s*s/2, so its root is like an L2 error.
        error = record.error
        size = math.sqrt(2 * error.value) if error.metric == "kl" else error.value
        return _Severity(has_new_nan, fails, size)

    def _is_worse(self, severity: _Severity) -> bool:
        margin = 1.0
        if self._explanations >= thresholds.FREE_EXPLANATIONS:
            margin = thresholds.WORSE_CALL_FACTOR
        to_beat = self._severity._replace(error=self._severity.error * margin)
        return self._shown is None or severity > to_beat

    def _explained(self, measured: TraceRecord, traced: TracedCall) -> TraceRecord:
        """The error that was measured stands even if it cannot be shared out."""
        self._explanations += 1
        try:
            with self._new_reporter() as reporter:
                return explain(traced, self._dtype, self._metric, reporter)
        except Exception as error:
            refusal = error if isinstance(error, InputError) else our_failure(error)
            reason = findings.not_shared_out(refusal)
            return replace(measured, findings=[reason, *measured.findings])

    def _note_not_finite(self, number: int, in_f32_too: bool | None) -> None:
        """The first is kept, unless f32 has it too and a later one is a fault."""
        found, first = NotFinite(self.step, number, in_f32_too), self._not_finite
        if first is None or (found.is_fault and not first.is_fault and first.call < number):
            self._not_finite = found

    def note_not_finite_output(self, number: int, model: Any, outputs: list[torch.Tensor]) -> None:
        """For a NaN or inf that the script itself got, which shows even in a call not examined."""
        formats = {NARROW[dtype] for dtype in _dtypes(model, outputs) if dtype in NARROW}
        # A NaN in the script's own format does not count if another format was asked for, and
        # this call has been compared in that one.
        is_other_format = self._dtype and formats and self._dtype not in formats
        if not (is_other_format and self._compared == number):
            self._note_not_finite(number, None if formats else True)

    def record(self, count: int) -> TraceRecord | None:
        """The report on the script's first `count` calls. None until one has been measured."""
        if self._shown is None:
            return None
        number, record = self._shown
        return replace(
            record,
            call=ScriptCall(number, count),
            calls=Calls(count, self._examined),
            findings=list(dict.fromkeys([*record.findings, *self._blocking])),
            worst=worst_errors([*self._worst, *self._mismatches.pooled()]),
            not_finite=self._not_finite,
            top1=self._top1.get(record.model),
            call_errors=tuple(self._errors),
        )


def _dtypes(model: torch.nn.Module, outputs: list[torch.Tensor]) -> Iterator[Any]:
    """The formats in which the script's own call may have computed."""
    yield from (tensor.dtype for tensor in (*model.parameters(), *outputs))
    if torch.is_autocast_enabled(device := outputs[0].device.type):
        yield torch.get_autocast_dtype(device)
