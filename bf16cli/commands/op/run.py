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
from bf16cli.reference.formula.job import Ending, Recipe
from bf16cli.reference.formula.problem import Problem
from bf16cli.reference.results import Results
from bf16cli.report.records import Finding
from bf16cli.stats.already_rounded import already_rounded
from bf16cli.stats.report_options import ReportOptions
from bf16cli.stats.sums import ratio
from bf16cli.stats.workers import Workers
from bf16cli.tensors.tensor import Span

# The stream of stochastic draws of a loss's last rounding, far from those of its steps.
_REDUCED_STREAM = 1 << 21


def _alternatives(problem: Problem) -> dict[str, Recipe]:
    if problem.call.is_formula:
        return {way.value: problem.recipe(way) for way in (Compute.STEPWISE, Compute.FUSED)}
    if problem.call.op.family is not Family.REDUCTION:
        return {}
    method = problem.method
    compute = Compute.FUSED if method.compute is Compute.IDEAL else method.compute
    wide, narrow = problem.recipe(compute), method.accumulator or problem.fmt
    ways = {"f32 accumulator": wide, f"{narrow.name} accumulator": wide.under(accumulator=narrow)}
    if problem.call.forms.partly_rounded:
        other = Compute.FUSED if compute is Compute.STEPWISE else Compute.STEPWISE
        ways[other.value] = problem.recipe(other)
    return ways


def _gradient_from_output(problem: Problem) -> dict[str, Recipe]:
    op, variant = problem.call.op, problem.call.variant
    is_watched = (
        VanishingGradient.id in op.findings and variant.backward and not variant.from_output
    )
    if not is_watched or not op.from_output:
        return {}
    return {"from output": problem.written_as(f"y = store({op.name}(x)); {op.from_output.usual}")}


def _reduced(problem: Problem, tally: OpStats) -> Reduced | None:
    count, reduction = problem.job.result_count, problem.call.reduction
    if not reduction:
        return Reduced(tally.few[0].reference, tally.few[0].got) if count == 1 else None
    totals = np.array([tally.result_total, tally.reference_total])
    divisor = problem.call.divisor
    totals /= divisor.given if divisor else count if reduction == "mean" else 1
    if problem.rows or problem.method.accumulator or reduction == "batchmean":
        # These round on the way, so the total takes a pass of its own.
        whole = problem.totalled
        (batch,) = whole.job.plan([whole.result]).batches(whole.job.tasks()[0])
        result, tally.stall = batch.outputs[0], next(iter(batch.stalls), None)
        tally.stalled_rows = len(batch.stalls)
    else:
        result = round_array(totals[:1], problem.fmt, problem.method.rounding, 0, _REDUCED_STREAM)
    reference = totals[1] if abs(totals[1]) > F32.max_value else np.float32(totals[1])
    return Reduced(float(reference), result.item())


def _alternative(problem: Problem, tally: AlternativeTally) -> Alternative:
    errors = tally.errors.record(problem.fmt, problem.job.order.index)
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


def _record(problem: Problem, tally: OpStats) -> OpRecord:
    fmt, job = problem.fmt, problem.job
    errors = tally.errors.record(fmt, job.order.index)
    if tally.gate and not errors.measured and not errors.nonfinite_mismatches:
        raise InputError("No result is finite, so there is nothing to hold to the tolerance.")
    budget = Budget(*(ratio(part, float(tally.budget.sum())) for part in tally.budget.tolist()))
    reduced = _reduced(problem, tally)
    alternatives = {label: _alternative(problem, t) for label, t in tally.alternatives.items()}
    run = Outcome(
        problem,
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
    data = [job.tensors[i.name] for i in job.signature if i.role is not Role.TARGET]
    is_literal = all(tensor.is_literal for tensor in job.tensors.values())
    listed = tally.few if problem.rows or is_literal or job.result_count == 1 else []
    has_accumulator = problem.call.op.family is Family.REDUCTION or problem.method.accumulator
    return OpRecord(
        **vars(problem.subject()),
        **vars(errors),
        budget=budget,
        findings=[*_findings(tally.watches.values(), run), *already_rounded(data, fmt)],
        reduced=reduced,
        gate=tally.gate.record() if tally.gate else None,
        elements=[example.record(fmt, job.order.index) for example in listed] or None,
        accumulator=(problem.method.accumulator or F32).name if has_accumulator else None,
        alternatives=alternatives or None,
        profile=tally.profile.record(job.axis_name) if tally.profile else None,
    )


def run_op(
    problem: Problem,
    report_options: ReportOptions,
    workers: Workers,
    results: Results | None = None,
) -> OpRecord:
    job, alternatives = problem.job, _alternatives(problem)
    wanted = {
        "result": problem.result,
        "reference": replace(problem.reference, ending=Ending.F32_IF_HELD),
        "exact": replace(problem.exact, ending=Ending.F32),
        **_gradient_from_output(problem),
        **inner_sums(problem),
        **alternatives,
    }
    recipes = list(dict.fromkeys(wanted.values()))
    places = {label: recipes.index(recipe) for label, recipe in wanted.items()}
    plan = job.plan(recipes)

    def work(span: Span) -> OpStats:
        others = {label: AlternativeTally() for label in alternatives}
        tally = OpStats(*report_options.tallies(problem.fmt), watches_for(problem), others)
        for batch in plan.batches(span):
            tally.add(problem, batch, {label: batch.outputs[n] for label, n in places.items()})
            if results:
                results.put(batch.start, batch.outputs[places["result"]])
        tally.examine_damage(problem)
        return tally

    # Results go to a spool, which only threads share.
    workers = workers if results else workers.reading(job.tensors.values())
    return _record(problem, workers.gather(problem.call.op.name, work, job.tasks()))
