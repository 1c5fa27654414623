"""The main flow of `trace`, for one call of a model."""

from dataclasses import replace
from typing import NamedTuple

from bf16cli.commands.trace import findings
from bf16cli.commands.trace.attribution.breakdown import with_shares
from bf16cli.commands.trace.attribution.culprit import Attribution
from bf16cli.commands.trace.attribution.shares import assign_shares
from bf16cli.commands.trace.measurement import memory
from bf16cli.commands.trace.measurement.comparison import compare_runs
from bf16cli.commands.trace.measurement.runs import run_narrow, run_reference
from bf16cli.commands.trace.measurement.traced_call import TracedCall
from bf16cli.commands.trace.record import TraceRecord
from bf16cli.commands.trace.recording.recorder import record_tape
from bf16cli.commands.trace.sites import Site
from bf16cli.dispatch.runs import NarrowRun
from bf16cli.dispatch.switches import shadowing_switches
from bf16cli.dispatch.unpacking import NamedOutputs
from bf16cli.reporter import Reporter


def explain(
    traced: TracedCall, format_name: str | None, metric: str | None, reporter: Reporter
) -> TraceRecord:
    """The errors of the outputs, and who is to blame for the worst."""
    with shadowing_switches(traced.device.type):
        # Run it in f32 and then in the narrow format, recording the error that each op makes.
        reference = run_reference(traced, reporter, follows_modules=True)
        dtype = traced.choose_format(format_name, reference.autocast.dtype)
        memory.check_tape(traced, reference.op_count, reference.result_bytes)
        tape, narrow = record_tape(traced, reference, dtype, reporter)
        _locate_rounded_inputs(traced, tape.sites)
        record, target = compare_runs(traced, reference, narrow, dtype, metric)

        # Carry those errors to the output, which gives each op its share.
        values, error = narrow.floats[target.name], record.error.value
        assign_shares(tape, target, values, error, reporter)

        # Decide whether a large share is a fault, and test remedies with real runs.
        reporter.progress("trying remedies", 0, None)
        attribution = Attribution(traced, tape, target, error)
        attribution.find_culprit()
        attribution.add_other_findings(values)
        found = [
            *attribution.findings,
            *findings.own_casts(reference.own_casts),
            *findings.saturated_outputs(narrow.floats, reference.outputs.floats, dtype),
            *record.findings,
        ]
        record = with_shares(record, tape.sites, traced.model)
        return replace(
            record, culprit=attribution.culprit, remedy=attribution.remedy, findings=found
        )


def _locate_rounded_inputs(traced: TracedCall, sites: list[Site]) -> None:
    """An input that the script has rounded is blamed on the script's line, not on its first use."""
    for key, rounded in traced.rounded_inputs.items():
        for site in sites:
            if site.op == "input" and site.tensor in traced.input_names.get(key, ()):
                (site.file, site.line), site.is_outside = rounded.place, True


class Measured(NamedTuple):
    record: TraceRecord
    # The narrow run, and its outputs.
    run: NarrowRun
    outputs: NamedOutputs
    reference: NamedOutputs


def measure(traced: TracedCall, format_name: str | None, metric: str | None) -> Measured:
    """Only the errors of the outputs, which take one run in each format."""
    with shadowing_switches(traced.device.type):
        reference = run_reference(traced, Reporter(), follows_modules=False)
        dtype = traced.choose_format(format_name, reference.autocast.dtype)
        run = NarrowRun(follows_modules=False)
        narrow = run_narrow(traced, run, reference, dtype)
        record, _ = compare_runs(traced, reference, narrow, dtype, metric)
        return Measured(record, run, narrow, reference.outputs)
