"""Compares the outputs of the narrow run with those of the f32 run."""

from typing import Any

from torch import Tensor

from bf16cli.commands.trace import findings
from bf16cli.commands.trace.measurement.outputs import (
    MeasuredOutput,
    NothingFinite,
    has_new_not_finite,
    measure_outputs,
    mismatches,
)
from bf16cli.commands.trace.measurement.padding_probe import Probe
from bf16cli.commands.trace.measurement.runs import ReferenceRun
from bf16cli.commands.trace.measurement.traced_call import TracedCall
from bf16cli.commands.trace.record import (
    CallError,
    NotFinite,
    OutputError,
    TopChanges,
    TraceRecord,
    worst_errors,
)
from bf16cli.dispatch.unpacking import NamedOutputs
from bf16cli.dispatch.values import NARROW, has_nan_or_inf


def _top_changes(values: Tensor, target: MeasuredOutput) -> TopChanges | None:
    """Scores have a batch, perhaps a sequence, and the classes. An image has more axes."""
    if values.dim() not in (2, 3) or values.shape[-1] < 2:
        return None
    differs = target.counted(values.argmax(-1) != target.reference.argmax(-1))
    return TopChanges(int(differs.sum()), differs.numel())


def compare_runs(
    traced: TracedCall,
    reference: ReferenceRun,
    narrow: NamedOutputs,
    dtype: Any,
    metric: str | None,
) -> tuple[TraceRecord, MeasuredOutput]:
    """A record that has the errors and blames nobody yet, and the output to explain."""
    wide, mode = reference.outputs, traced.mode(reference.autocast.dtype)
    varying = [
        name
        for name in reference.varying
        if name in narrow.python_floats and narrow.floats[name].isfinite()
    ]
    got, wanted = (
        {name: values for name, values in outputs.floats.items() if name not in varying}
        for outputs in (narrow, wide)
    )
    traced.padding.confirm(wanted, Probe(traced))
    target, errors, masked = measure_outputs(got, wanted, metric, traced.padding)
    errors += mismatches(narrow.discrete, wide.discrete)
    found = [
        *findings.unreadable_outputs(narrow.unreadable),
        *findings.unrestorable_state(traced.snapshot.unrestorable),
        *findings.masks(masked),
        *findings.padding(traced.padding.left_out(target.name, target.reference)),
        *findings.varying_outputs(varying),
    ]
    not_finite = None
    if has_new_not_finite(got, wanted, errors):
        not_finite = NotFinite(step=None, call=1, in_f32_too=False)
    elif any(map(has_nan_or_inf, got.values())) or not target.reference.isfinite().any():
        earlier = traced.earlier_not_finite(mode == "autocast")
        not_finite = NotFinite(step=None, call=1, in_f32_too=None if earlier else True)
        found.append(findings.not_finite_in_both(earlier))
        if not target.reference.isfinite().any():
            raise NothingFinite(found[-1].message, not_finite.in_f32_too)
    error = next(entry.value for entry in errors if entry.name == target.name)
    record = TraceRecord(
        model=traced.name,
        dtype=NARROW[dtype],
        mode=mode,
        output=target.name,
        ops=reference.op_count,
        error=OutputError(target.metric, error),
        outputs=errors,
        findings=found,
        not_finite=not_finite,
        worst=worst_errors(CallError(1, out.name, out.metric, out.value) for out in errors),
        top1=_top_changes(got[target.name], target),
        caches=narrow.caches,
        discrete_sizes={n: max(a.size, 1) for n, a in (narrow.discrete | wide.discrete).items()},
    )
    return record, target
