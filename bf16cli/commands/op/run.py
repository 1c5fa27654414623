"""`op` and `eval`: how far a computation in the format lies from the f32 reference, and why."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from bf16cli.commands.op.findings import watches_for
from bf16cli.commands.op.findings.detector import Outcome, Watch
from bf16cli.commands.op.findings.digits import VanishingGradient
from bf16cli.commands.op.findings.sums import SumOverflow, inner_sums
from bf16cli.commands.op.record import Alternative, Budget, OpRecord, Reduced
from bf16cli.commands.op.statistics import AlternativeTally, OpStats
from bf16cli.errors import InputError
from bf16cli.formats.arrays import round_array
from bf16cli.formats.elements import F32
from bf16cli.ops.op import Compute, Family, Role
from bf16cli.reference.formula.bound_call import BoundCall
from bf16cli.reference.formula.loop import Ending, Evaluation
from bf16cli.reference.results import Results
from bf16cli.report.records import Finding
from bf16cli.stats.already_rounded import already_rounded
from bf16cli.stats.report_options import ReportOptions
from bf16cli.stats.sums import ratio
from bf16cli.stats.workers import Workers
from bf16cli.tensors.tensor import Span

# The stream of stochastic draws of a loss's last rounding, far from those of its steps.
_REDUCED_STREAM = 1 << 21


def _alternatives(bound_call: BoundCall) -> dict[str, Evaluation]:
    if bound_call.call.is_formula:
        return {way.value: bound_call.evaluation(way) for way in (Compute.STEPWISE, Compute.FUSED)}
    if bound_call.call.op.family is not Family.REDUCTION:
        return {}
    method = bound_call.method
    compute = Compute.FUSED if method.compute is Compute.IDEAL else method.compute
    wide, narrow = bound_call.evaluation(compute), method.accumulator or bound_call.fmt
    ways = {"f32 accumulator": wide, f"{narrow.name} accumulator": wide.under(accumulator=narrow)}
    if bound_call.call.forms.partly_rounded:
        other = Compute.FUSED if compute is Compute.STEPWISE else Compute.STEPWISE
        ways[other.value] = bound_call.evaluation(other)
    return ways


def _gradient_from_output(bound_call: BoundCall) -> dict[str, Evaluation]:
    op, variant = bound_call.call.op, bound_call.call.variant
    is_watched = (
        VanishingGradient.id in op.findings and variant.backward and not variant.from_output
    )
    if not is_watched or not op.from_output:
        return {}
    return {
        "from output": bound_call.written_as(f"y = store({op.name}(x)); {op.from_output.usual}")
    }


def _reduced(bound_call: BoundCall, tally: OpStats) -> Reduced | None:
    count, reduction = bound_call.loop.result_count, bound_call.call.reduction
    if not reduction:
        return Reduced(tally.few[0].reference, tally.few[0].got) if count == 1 else None
    totals = np.array([tally.result_total, tally.reference_total])
    divisor = bound_call.call.divisor
    totals /= divisor.given if divisor else count if reduction == "mean" else 1
    if bound_call.rows or bound_call.method.accumulator or reduction == "batchmean":
        # These round on the way, so the total takes a pass of its own.
        whole = bound_call.totalled
        (batch,) = whole.loop.plan([whole.result]).batches(whole.loop.tasks()[0])
        result, tally.stall = batch.outputs[0], next(iter(batch.stalls), None)
        tally.stalled_rows = len(batch.stalls)
    else:
        result = round_array(
            totals[:1], bound_call.fmt, bound_call.method.rounding, 0, _REDUCED_STREAM
        )
    reference = totals[1] if abs(totals[1]) > F32.max_value else np.float32(totals[1])
    return Reduced(float(reference), result.item())


def _alternative(bound_call: BoundCall, tally: AlternativeTally) -> Alternative:
    errors = tally.errors.record(bound_call.fmt, bound_call.loop.order.index)
    sizes = errors.abs_error, errors.rel_error, errors.ulp_error
    return Alternative(*sizes, errors.nonfinite_mismatches, tally.few or None)


def _findings(watches: Iterable[Watch], run: Outcome) -> list[Finding]:
    explained = set[str]()
    for watch in watches:
        found = [] if watch.id in explained else list(watch.findings(run))
        run.earlier.extend(found)
        explained.update(watch.explained(found))
    # What only might happen comes after what did.
    return sorted(run.earlier, key=lambda finding: finding.id == SumOverflow.id)


def _record(bound_call: BoundCall, tally: OpStats) -> OpRecord:
    fmt, loop = bound_call.fmt, bound_call.loop
    errors = tally.errors.record(fmt, loop.order.index)
    if tally.gate and not errors.measured and not errors.nonfinite_mismatches:
        raise InputError("No result is finite, so there is nothing to hold to the tolerance.")
    budget = Budget(*(ratio(part, float(tally.budget.sum())) for part in tally.budget.tolist()))
    reduced = _reduced(bound_call, tally)
    alternatives = {label: _alternative(bound_call, t) for label, t in tally.alternatives.items()}
    run = Outcome(
        bound_call,
        errors,
        budget,
        reduced,
        tally.result_total,
        tally.reference_total,
        alternatives,
        tally.stall,
        tally.stalled_rows,
        earlier=[],
    )
    data = [loop.tensors[i.name] for i in loop.signature if i.role is not Role.TARGET]
    is_literal = all(tensor.is_literal for tensor in loop.tensors.values())
    listed = tally.few if bound_call.rows or is_literal or loop.result_count == 1 else []
    has_accumulator = bound_call.call.op.family is Family.REDUCTION or bound_call.method.accumulator
    return OpRecord(
        **vars(bound_call.subject()),
        **vars(errors),
        budget=budget,
        findings=[*_findings(tally.watches.values(), run), *already_rounded(data, fmt)],
        reduced=reduced,
        gate=tally.gate.record() if tally.gate else None,
        elements=[example.record(fmt, loop.order.index) for example in listed] or None,
        accumulator=(bound_call.method.accumulator or F32).name if has_accumulator else None,
        alternatives=alternatives or None,
        profile=tally.profile.record(loop.axis_name) if tally.profile else None,
    )


def run_op(
    bound_call: BoundCall,
    report_options: ReportOptions,
    workers: Workers,
    results: Results | None = None,
) -> OpRecord:
    loop, alternatives = bound_call.loop, _alternatives(bound_call)
    wanted = {
        "result": bound_call.result,
        "reference": replace(bound_call.reference, ending=Ending.F32_IF_HELD),
        "exact": replace(bound_call.exact, ending=Ending.F32),
        **_gradient_from_output(bound_call),
        **inner_sums(bound_call),
        **alternatives,
    }
    evaluations = list(dict.fromkeys(wanted.values()))
    places = {label: evaluations.index(evaluation) for label, evaluation in wanted.items()}
    plan = loop.plan(evaluations)

    def work(span: Span) -> OpStats:
        others = {label: AlternativeTally() for label in alternatives}
        tally = OpStats(
            *report_options.empty_stats(bound_call.fmt), watches_for(bound_call), others
        )
        for batch in plan.batches(span):
            tally.add(bound_call, batch, {label: batch.outputs[n] for label, n in places.items()})
            if results:
                results.put(batch.start, batch.outputs[places["result"]])
        tally.examine_damage(bound_call)
        return tally

    # Results go to a spool, which only threads share.
    workers = workers if results else workers.reading(loop.tensors.values())
    return _record(bound_call, workers.gather(bound_call.call.op.name, work, loop.tasks()))
