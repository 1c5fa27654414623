"""Traces one call of a model: the f32 run, the recorded run, the way back, and the remedy."""

import math
import warnings
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor

from bf16cli.host import Host
from bf16cli.records.trace import CastShare, LineShare, ModuleShare, OutputError, TraceRecord
from bf16cli.tracing import budget, findings
from bf16cli.tracing.blame import grouped, leading, share_of
from bf16cli.tracing.failures import model_failure, our_failure
from bf16cli.tracing.inquiry import Inquiry
from bf16cli.tracing.outputs import count_saturated, measure_outputs
from bf16cli.tracing.recorder import Recorder
from bf16cli.tracing.runs import ReferenceRun, Run
from bf16cli.tracing.shares import share_error, share_not_finite
from bf16cli.tracing.subject import Subject
from bf16cli.tracing.tape import Site
from bf16cli.tracing.values import NARROW

_DTYPES = {name: dtype for dtype, name in NARROW.items()}


def _reference(subject: Subject, host: Host) -> tuple[ReferenceRun, dict[str, Tensor]]:
    host.progress("running in f32", 0, None)
    run = ReferenceRun(subject.device.type)
    try:
        return run, subject.run(run, in_f32=True)
    except Exception as error:
        failure = error
    # If the untouched model fails too, this raises its own error, which is the one to show.
    subject.run(Run())
    if subject.own_dtype is None:
        raise our_failure(failure) from failure
    how = "in f32, so there is nothing to compare it with"
    raise model_failure(subject.model, how, failure) from failure


def _record(
    subject: Subject, reference: ReferenceRun, dtype: Any, host: Host
) -> tuple[Recorder, dict[str, Tensor]]:
    tape, name = Recorder(subject, reference, dtype), NARROW[dtype]
    done, total = count(), reference.module_calls + 1
    tape.on_module = lambda: host.progress(f"recording in {name}", min(next(done), total), total)
    try:
        return tape, subject.run(tape)
    except Exception as error:
        failure = error
    try:
        subject.run(Run())
    except Exception as error:
        raise model_failure(subject.model, f"in {name}, though it runs in f32", error) from error
    raise our_failure(failure) from failure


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
    if subject.autocast or (reference.autocast and not subject.own_dtype):
        return "autocast"
    return "stored" if subject.own_dtype else "cast"


def _settle_format(subject: Subject, reference: ReferenceRun, asked: str | None, host: Host) -> Any:
    """The model's own narrow format, or else the one asked for, to which a copy is cast."""
    dtype = subject.own_dtype or reference.autocast
    if dtype is None:
        dtype = _DTYPES[asked or "bf16"]
        subject.cast(dtype)
    elif asked and asked != NARROW[dtype]:
        host.note(f"The model runs in {NARROW[dtype]} and is traced so. `dtype` is for f32 models.")
    return dtype


def _explain(subject: Subject, asked: str | None, metric: str | None, host: Host) -> TraceRecord:
    budget.check_weights(subject)
    subject.widen()
    reference, exact = _reference(subject, host)
    dtype = _settle_format(subject, reference, asked, host)
    budget.check_tape(subject, reference)
    tape, outputs = _record(subject, reference, dtype, host)
    target, errors = measure_outputs(outputs, exact, metric)
    values = outputs[target.name]
    error = next(entry.value for entry in errors if entry.name == target.name)
    output = tape.outputs[target.name]
    origin = output.place.block.origin if output and math.isinf(error) else None
    if origin:
        share_not_finite(tape, origin, host)
    elif 0 < error < math.inf:
        share_error(tape, target, values, host)
    tape.steps.clear()

    host.progress("trying remedies", 0, None)
    inquiry, sites = Inquiry(subject, tape, target, error), tape.sites
    inquiry.conduct()
    if origin:
        inquiry.findings.append(findings.not_finite(origin, int(target.lost(values).sum())))
    inquiry.findings += findings.own_casts(reference.own_casts)
    saturated = {n: count_saturated(outputs[n], exact[n], dtype) for n in outputs if n in exact}
    inquiry.findings += findings.saturated_outputs(saturated, NARROW[dtype])
    modules = grouped(sites, lambda site: site.module)
    named_modules = subject.model.named_modules(remove_duplicate=False)
    return TraceRecord(
        model=type(subject.model).__name__,
        dtype=NARROW[dtype],
        mode=_mode(subject, reference),
        output=target.name,
        ops=sum(not (site.tensor or site.is_jump) for site in sites),
        error=OutputError(target.metric, error),
        outputs=errors,
        explained=share_of(sites) if error else 1.0,
        culprit=inquiry.culprit,
        remedy=inquiry.remedy,
        findings=inquiry.findings,
        modules=[ModuleShare(name, share_of(group)) for name, group in modules.items()],
        lines=_lines(sites),
        casts=_casts(sites),
        classes={name: type(module).__name__ for name, module in named_modules},
        order=tuple(dict.fromkeys(site.module for site in sites)),
    )


def explain(
    model: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    dtype: str | None,
    metric: str | None,
    host: Host,
) -> TraceRecord:
    subject = Subject(model, args, kwargs)
    # The subject has noted the caller's modes, and turns them on again for the model alone.
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(subject.device.type, enabled=False),
        warnings.catch_warnings(action="ignore"),
    ):
        return _explain(subject, dtype, metric, host)
