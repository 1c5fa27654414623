"""The f32 run and the narrow run of a traced call, and whose fault it is if either fails."""

import math
from collections import defaultdict
from typing import Any

from torch import Tensor

from bf16cli.commands.trace import findings, thresholds
from bf16cli.commands.trace.measurement import memory
from bf16cli.commands.trace.measurement.failures import FormatFailure, model_failure, our_failure
from bf16cli.commands.trace.measurement.traced_call import TracedCall
from bf16cli.commands.trace.record import OutputError, TraceRecord
from bf16cli.commands.trace.sites import Site, sample
from bf16cli.dispatch.op_call import traits, written_tensors
from bf16cli.dispatch.runs import NarrowRun, WideRun
from bf16cli.dispatch.unpacking import NamedOutputs
from bf16cli.dispatch.values import NARROW, is_plain, tensors_in
from bf16cli.reporter import Reporter


class ReferenceRun(WideRun):
    """The real f32 run, with all that the later stages need to know of it."""

    def __init__(self, device: str, follows_modules: bool) -> None:
        super().__init__(device, follows_modules=follows_modules)
        self.outputs = NamedOutputs()
        # The names of the outputs that differ from one f32 run to the next.
        self.varying: list[str] = []
        self.result_bytes = self.op_count = self.module_calls = 0
        # The places at which the code names a narrow format, and gets f32.
        self.own_casts: list[Site] = []
        # For each module, a sample of the first output of each of its calls.
        self.samples: dict[str, list[Tensor | None]] = defaultdict(list)

    def module_returned(self, module: str, outputs: list[Tensor]) -> None:
        self.module_calls += 1
        self.samples[module].append(sample(outputs[0]) if outputs else None)

    def compute(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = traits(op).name
        names_narrow_format = kwargs.get("dtype") in NARROW and not self.autocast.is_on
        if names_narrow_format and not written_tensors(op, args, kwargs):
            self.own_casts.append(Site(*self.locate(name)))
        returned = super().compute(op, args, kwargs)
        if name != "unsafe_view":
            self.op_count += 1
            self.result_bytes += sum(t.nbytes for t in tensors_in(returned) if is_plain(t))
        return returned


def run_reference(traced: TracedCall, reporter: Reporter, follows_modules: bool) -> ReferenceRun:
    memory.check_weights(traced)
    traced.widen()
    reporter.progress("running in f32", 0, None)
    reference = ReferenceRun(traced.device.type, follows_modules)
    try:
        reference.outputs = traced.run(reference)
        reference.varying = _varying_floats(traced, reference)
        return reference
    except Exception as failure:
        # If the untouched model fails too, this raises its own error, which is the one to show.
        traced.run(NarrowRun())
        if traced.own_dtype is None:
            raise our_failure(failure) from failure
        how = "in f32, so there is nothing to compare it with"
        raise model_failure(traced.model, how, failure) from failure


def _varying_floats(traced: TracedCall, reference: ReferenceRun) -> list[str]:
    """The Python floats that differ between f32 runs, as a timing does. They are not results."""
    first, varying = reference.outputs, []
    steady = {name: float(first.floats[name]) for name in first.python_floats}
    for _ in range(thresholds.VARYING_FLOAT_RERUNS):
        if not steady:
            break
        rerun = WideRun(traced.device.type, follows_modules=False)
        # What any of the f32 runs leaves in a cache must be noticed in the narrow run.
        rerun.created = reference.created
        again = traced.run(rerun)
        for name in [name for name in steady if name in again.python_floats]:
            change = abs(float(again.floats[name]) - steady[name])
            if change > thresholds.VARYING_FLOAT_TOLERANCE * abs(steady[name]):
                varying.append(name)
                del steady[name]
    return varying


def run_narrow(
    traced: TracedCall, mode: NarrowRun, reference: ReferenceRun, dtype: Any
) -> NamedOutputs:
    """If the run fails, a plain one tells whether the fault is the model's or ours."""
    try:
        return traced.run(mode)
    except Exception as failure:
        try:
            traced.run(NarrowRun())
        except Exception as error:
            raise _format_failure(traced, reference, dtype, error) from error
        raise our_failure(failure) from failure


def _format_failure(
    traced: TracedCall, reference: ReferenceRun, dtype: Any, error: Exception
) -> Exception:
    how = f"in {NARROW[dtype]}, though it runs in f32"
    failure = model_failure(traced.model, how, error, FormatFailure)
    if isinstance(failure, FormatFailure):
        failure.record = TraceRecord(
            model=traced.name,
            dtype=NARROW[dtype],
            mode=traced.mode(reference.autocast.dtype),
            output="output",
            ops=reference.op_count,
            error=OutputError("l2", math.inf),
            outputs=[],
            findings=[findings.fails_in_format(failure)],
            not_finite=None,
            worst=[],
        )
    return failure
