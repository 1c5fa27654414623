"""`op` and `eval`: how far a computation in its format lies from the f32 reference, and why."""

from bf16cli.commands.op.findings import Detectors, probes_for
from bf16cli.commands.op.findings.detector import Outcome
from bf16cli.commands.op.record import OpRecord, Reduced
from bf16cli.commands.op.statistics import OpStats
from bf16cli.errors import InputError
from bf16cli.formats.arrays import round_array
from bf16cli.reference.computation import Computation
from bf16cli.reference.emulation import Emulation
from bf16cli.reference.results import Results
from bf16cli.stats.already_rounded import already_rounded
from bf16cli.stats.deviation import Deviation
from bf16cli.stats.report_options import ReportOptions
from bf16cli.stats.workers import Workers
from bf16cli.tensors.tensor import Span


def run_op(
    computation: Computation,
    report_options: ReportOptions,
    workers: Workers,
    results: Results | None = None,
    has_alternatives: bool = True,
) -> OpRecord:
    """Emulates the computation, and measures each batch. `results` takes the emulated values."""
    emulation = computation.emulation(probes_for(computation), has_alternatives)

    def measure(task: Span) -> OpStats:
        stats = OpStats(*report_options.empty_stats(computation.fmt), Detectors.of(computation))
        for batch in emulation.batches(task):
            stats.add(batch, computation, emulation)
            if results:
                results.put(batch.start, batch.result)
        stats.detectors.examine_damaged(computation)
        return stats

    workers = computation.suitable(workers)
    # Worker processes could not write to the results, so those need threads.
    workers = workers if results else workers.reading(emulation.tensors)
    stats = workers.gather(computation.op.name, measure, emulation.tasks())
    if (count := computation.nonfinite_inputs()) is not None:
        stats.errors.nonfinite_inputs = count
    compared = _add_sampled_alternatives(stats, computation, emulation)
    return _record(stats, computation, emulation, compared)


def _add_sampled_alternatives(
    stats: OpStats, computation: Computation, emulation: Emulation
) -> int | None:
    """Returns how many results the alternatives were measured on, if not on all."""
    if not (sample := emulation.sampled_alternatives()):
        return None
    reference, fmt = sample.reference, computation.fmt
    for label, results in sample.alternatives.items():
        deviation = Deviation(results, reference, round_array(reference, fmt), fmt)
        stats.add_alternative(label, deviation, computation)
    return reference.size if reference.size < computation.order.count else None


def _outcome(stats: OpStats, computation: Computation, emulation: Emulation) -> Outcome:
    errors = stats.errors.record(computation.fmt, computation.order.index)
    if stats.tolerance and not errors.measured and not errors.nonfinite_mismatches:
        raise InputError("No result is finite, so there is nothing to hold to the tolerance.")
    reduced, stall, stalled_rows = None, stats.stall, stats.stalled_rows
    if loss := emulation.reduced_loss(stats.result_total, stats.reference_total):
        reduced = Reduced(loss.reference, loss.result)
        if loss.stalls is not None:
            stall, stalled_rows = next(iter(loss.stalls), None), len(loss.stalls)
    elif computation.order.count == 1:
        reduced = Reduced(stats.listed[0].reference, stats.listed[0].got)
    return Outcome(
        errors=errors,
        budget=stats.budget.record(),
        reduced=reduced,
        result_total=stats.result_total,
        reference_total=stats.reference_total,
        alternatives={label: a.record(computation) for label, a in stats.alternatives.items()},
        stall=stall,
        stalled_rows=stalled_rows,
    )


def _record(
    stats: OpStats, computation: Computation, emulation: Emulation, compared: int | None
) -> OpRecord:
    fmt, outcome = computation.fmt, _outcome(stats, computation, emulation)
    findings = stats.detectors.findings(outcome, computation)
    listed = stats.listed if emulation.lists_results else []
    return OpRecord(
        **vars(emulation.subject),
        **vars(outcome.errors),
        budget=outcome.budget,
        findings=[*findings, *already_rounded(emulation.data, fmt)],
        reduced=outcome.reduced,
        gate=stats.tolerance.record() if stats.tolerance else None,
        elements=[example.record(fmt, computation.order.index) for example in listed] or None,
        accumulator=emulation.accumulator.name if emulation.accumulator else None,
        alternatives=dict(outcome.alternatives) or None,
        compared=compared,
        profile=stats.profile.record(emulation.axis_name) if stats.profile else None,
    )
