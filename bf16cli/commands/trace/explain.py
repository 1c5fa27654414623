"""Traces one call of a model: the f32 run, the recorded run, the way back, and the remedy."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import torch

from bf16cli.commands.trace import budget, findings
from bf16cli.commands.trace.attribution import Inquiry
from bf16cli.commands.trace.blame import grouped, leading, share_of
from bf16cli.commands.trace.failures import FormatFailure, model_failure, our_failure
from bf16cli.commands.trace.outputs import (
    NothingFinite,
    Target,
    count_saturated,
    has_new_not_finite,
    measure_outputs,
    mismatches,
)
from bf16cli.commands.trace.record import (
    CallError,
    CastShare,
    LineShare,
    ModuleShare,
    NotFinite,
    OutputError,
    TraceRecord,
    worst_errors,
)
from bf16cli.commands.trace.recorder import Recorder
from bf16cli.commands.trace.runs import ReferenceRun, Run
from bf16cli.commands.trace.shares import share_error, share_not_finite
from bf16cli.commands.trace.switches import tracing_switches
from bf16cli.commands.trace.tape import Site
from bf16cli.commands.trace.traced_call import Subject
from bf16cli.commands.trace.unpacking import Returned
from bf16cli.commands.trace.values import NARROW, has_nan_or_inf
from bf16cli.report.records import Finding
from bf16cli.reporter import Reporter

_DTYPES = {name: dtype for dtype, name in NARROW.items()}
# Two f32 runs that sum in different orders stay within this of each other.
_F32_NOISE = 1e-5
# Two timings may agree by chance, so a float that seems steady gets a second try.
_REPEATS = 2


def _find_varying(subject: Subject, first: ReferenceRun, wide: Returned) -> None:
    """A Python float that differs between f32 runs, such as a timing, is no numerical result."""
    steady = {name: float(wide.floats[name]) for name in wide.plain}
    for _ in range(_REPEATS):
        if not steady:
            return
        run = ReferenceRun(subject.device.type, follows_modules=False)
        # What any of the f32 runs leaves in a cache must be noticed in the narrow run.
        run.made = first.made
        again = subject.run(run)
        for name in [name for name in steady if name in again.plain]:
            if abs(float(again.floats[name]) - steady[name]) > _F32_NOISE * abs(steady[name]):
                wide.varying.append(name)
                del steady[name]


def _reference(
    subject: Subject, reporter: Reporter, follows_modules: bool
) -> tuple[ReferenceRun, Returned]:
    budget.check_weights(subject)
    subject.widen()
    reporter.progress("running in f32", 0, None)
    run = ReferenceRun(subject.device.type, follows_modules)
    try:
        wide = subject.run(run)
        _find_varying(subject, run, wide)
        return run, wide
    except Exception as failure:
        # If the untouched model fails too, this raises its own error, which is the one to show.
        subject.run(Run())
        if subject.own_dtype is None:
            raise our_failure(failure) from failure
        how = "in f32, so there is nothing to compare it with"
        raise model_failure(subject.model, how, failure) from failure


def _format_failure(
    subject: Subject, reference: ReferenceRun, dtype: Any, error: Exception
) -> Exception:
    how = f"in {NARROW[dtype]}, though it runs in f32"
    failure = model_failure(subject.model, how, error, FormatFailure)
    if isinstance(failure, FormatFailure):
        message, *details = failure.args
        failure.record = TraceRecord(
            model=subject.name,
            dtype=NARROW[dtype],
            mode=_mode(subject, reference),
            output="output",
            ops=reference.op_count,
            error=OutputError("l2", math.inf),
            outputs=[],
            findings=[Finding("fails-in-format", 1, f"{message} {': '.join(details)}")],
            not_finite=None,
            worst=[],
        )
    return failure


def _run_narrow(subject: Subject, run: Run, reference: ReferenceRun, dtype: Any) -> Returned:
    try:
        return subject.run(run)
    except Exception as failure:
        try:
            subject.run(Run())
        except Exception as error:
            raise _format_failure(subject, reference, dtype, error) from error
        raise our_failure(failure) from failure


def _record(
    subject: Subject, reference: ReferenceRun, dtype: Any, reporter: Reporter
) -> tuple[Recorder, Returned]:
    tape, name = Recorder(subject, reference, dtype), NARROW[dtype]
    done, total = count(), reference.module_calls + 1
    tape.on_module = lambda: reporter.progress(
        f"recording in {name}", min(next(done), total), total
    )
    return tape, _run_narrow(subject, tape, reference, dtype)


def _lines(sites: Sequence[Site]) -> list[LineShare]:
    lines = grouped((site for site in sites if not site.tensor), lambda s: (s.file, s.line))
    return [
        LineShare(*place, leading(group)[0].op, share_of(group), group[0].text)
        for place, group in lines.items()
        if share_of(group)
    ]


def _casts(sites: Sequence[Site]) -> list[CastShare]:
    casts = grouped((site for site in sites if site.tensor), lambda site: (site.tensor, site.op))
    return [
        CastShare(str(name), kind, share_of(group))
        for (name, kind), group in casts.items()
        if share_of(group)
    ]


def _mode(subject: Subject, reference: ReferenceRun) -> str:
    if subject.autocast or (reference.autocast.dtype and not subject.own_dtype):
        return "autocast"
    return "stored" if subject.own_dtype and not subject.other_format else "cast"


def _settle_format(subject: Subject, reference: ReferenceRun, asked: str | None) -> Any:
    """The format that is asked for, or else the model's own, or else bf16."""
    own = [dtype for dtype in (subject.own_dtype, reference.autocast.dtype) if dtype]
    dtype = _DTYPES[asked] if asked else next(iter(own), torch.bfloat16)
    if not own:
        subject.cast(dtype)
    elif asked and {*own, *(t.dtype for t in subject.tensors if t.dtype in NARROW)} != {dtype}:
        subject.change_format(dtype)
    return dtype


def _outline(
    subject: Subject,
    reference: ReferenceRun,
    dtype: Any,
    narrow: Returned,
    wide: Returned,
    metric: str | None,
) -> tuple[TraceRecord, Target]:
    """A record that has the errors and blames nobody yet, and the output to explain."""
    varying = [n for n in wide.varying if n in narrow.plain and narrow.floats[n].isfinite()]
    outputs, exact = (
        {name: values for name, values in run.floats.items() if name not in varying}
        for run in (narrow, wide)
    )
    target, errors, masked = measure_outputs(outputs, exact, metric)
    errors += mismatches(narrow.discrete, wide.discrete)
    mode, not_finite = _mode(subject, reference), None
    found = findings.unmeasured(narrow.unreadable) + findings.shared_state(subject.loan.lasting)
    found += findings.masks(masked) + findings.varying(varying)
    if has_new_not_finite(outputs, exact, errors):
        not_finite = NotFinite(step=None, call=1, in_f32_too=False)
    elif any(map(has_nan_or_inf, outputs.values())) or not target.reference.isfinite().any():
        spoiled = subject.spoiled_earlier(mode == "autocast")
        not_finite = NotFinite(step=None, call=1, in_f32_too=None if spoiled else True)
        found.append(findings.not_finite_in_both(spoiled))
        if not target.reference.isfinite().any():
            raise NothingFinite(found[-1].message, not_finite.in_f32_too)
    error = next(entry.value for entry in errors if entry.name == target.name)
    record = TraceRecord(
        model=subject.name,
        dtype=NARROW[dtype],
        mode=mode,
        output=target.name,
        ops=reference.op_count,
        error=OutputError(target.metric, error),
        outputs=errors,
        findings=found,
        not_finite=not_finite,
        worst=worst_errors(CallError(1, out.name, out.metric, out.value) for out in errors),
        caches=narrow.caches,
        discrete_sizes={n: max(a.size, 1) for n, a in (narrow.discrete | wide.discrete).items()},
    )
    return record, target


def measure(subject: Subject, asked: str | None, metric: str | None) -> TraceRecord:
    """Only the errors of the outputs, which take one run in each format."""
    with tracing_switches(subject.device.type):
        reference, exact = _reference(subject, Reporter(), follows_modules=False)
        dtype = _settle_format(subject, reference, asked)
        outputs = _run_narrow(subject, Run(follows_modules=False), reference, dtype)
        return _outline(subject, reference, dtype, outputs, exact, metric)[0]


def _explain(
    subject: Subject, asked: str | None, metric: str | None, reporter: Reporter
) -> TraceRecord:
    reference, wide = _reference(subject, reporter, follows_modules=True)
    dtype = _settle_format(subject, reference, asked)
    budget.check_tape(subject, reference)
    tape, narrow = _record(subject, reference, dtype, reporter)
    record, target = _outline(subject, reference, dtype, narrow, wide, metric)
    outputs, exact = narrow.floats, wide.floats
    values, error = outputs[target.name], record.error.value
    output = tape.outputs[target.name]
    origin = output.place.block.origin if output and math.isinf(error) else None
    if origin:
        share_not_finite(tape, origin, reporter)
    elif 0 < error < math.inf:
        share_error(tape, target, values, reporter)
    tape.steps.clear()

    reporter.progress("trying remedies", 0, None)
    inquiry, sites = Inquiry(subject, tape, target, error), tape.sites
    inquiry.conduct()
    if origin:
        inquiry.findings.append(findings.not_finite(origin, int(target.lost(values).sum())))
    inquiry.findings += findings.own_casts(reference.own_casts)
    saturated = {n: count_saturated(outputs[n], exact[n], dtype) for n in outputs if n in exact}
    inquiry.findings += findings.saturated_outputs(saturated, NARROW[dtype])
    modules = grouped(sites, lambda site: site.module)
    named_modules = subject.model.named_modules(remove_duplicate=False)
    return replace(
        record,
        ops=sum(not (site.tensor or site.is_jump) for site in sites),
        explained=share_of(sites) if error else 1.0,
        culprit=inquiry.culprit,
        remedy=inquiry.remedy,
        findings=inquiry.findings + record.findings,
        modules=[ModuleShare(name, share_of(group)) for name, group in modules.items()],
        lines=_lines(sites),
        casts=_casts(sites),
        classes={name: type(module).__name__ for name, module in named_modules},
        order=tuple(dict.fromkeys(site.module for site in sites)),
    )


def explain(
    subject: Subject, asked: str | None, metric: str | None, reporter: Reporter
) -> TraceRecord:
    with tracing_switches(subject.device.type):
        return _explain(subject, asked, metric, reporter)
