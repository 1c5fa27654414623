"""`op` and `eval`: how far a computation in the format lies from the f32 reference, and why."""

from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from bf16cli.analysis.already_rounded import already_rounded
from bf16cli.analysis.engine import Workers
from bf16cli.analysis.inspection import whole_findings
from bf16cli.analysis.inspection.records import Alternative, Budget, OpReport, Reduced
from bf16cli.analysis.inspection.tally import OpTally
from bf16cli.analysis.jobs.job import Recipe
from bf16cli.analysis.jobs.problem import Problem
from bf16cli.analysis.jobs.reduced_loss import reduced_value
from bf16cli.analysis.measures.gate import Wishes
from bf16cli.analysis.measures.profile import ErrorProfile, axis_name
from bf16cli.analysis.measures.sums import ratio
from bf16cli.analysis.records import (
    Errors,
    Finding,
)
from bf16cli.formats.elements import F32
from bf16cli.formats.encoding import to_bits
from bf16cli.ops.records import Compute, Form
from bf16cli.tensors.storage import Spool
from bf16cli.tensors.tensor import Span, Tensor, element_of


@dataclass(frozen=True)
class Outcome:
    report: OpReport
    results: Tensor | None
    profile: ErrorProfile | None


def _alternatives(problem: Problem) -> dict[str, Recipe]:
    if problem.call is None:
        return {way.value: problem.recipe(way) for way in (Compute.STEPWISE, Compute.FUSED)}
    if not problem.usual.totals:
        return {}
    compute = Compute.FUSED if problem.compute is Compute.IDEAL else problem.compute
    wide, narrow = problem.recipe(compute), problem.accumulator or problem.fmt
    ways = {
        "f32 accumulator": wide,
        f"{narrow.name} accumulator": replace(wide, accumulator=narrow),
    }
    if problem.partly_rounded:
        other = Compute.FUSED if compute is Compute.STEPWISE else Compute.STEPWISE
        ways[other.value] = problem.recipe(other)
    return ways


def _gradient_from_output(problem: Problem) -> Recipe | None:
    call = problem.call
    if not call or "vanishing-gradient" not in call.op.findings or not call.op.from_output:
        return None
    if not call.variant.backward or call.variant.from_output:
        return None
    formula = f"y = store({call.op.name}(x)); {call.op.from_output.usual.formula}"
    return problem.usual.written_as(Form(formula))


def _reduced(problem: Problem, tally: OpTally) -> Reduced | None:
    count, call = problem.job.result_count, problem.call
    if call and call.reduction:
        reference = reduced_value(tally.sums["reference"], count, call.reduction, problem.reference)
        result = reduced_value(tally.sums["result"], count, call.reduction, problem.result)
        return Reduced(float(reference.astype(np.float32)[0]), float(result[0]))
    return Reduced(tally.few[0].reference, tally.few[0].result) if count == 1 else None


def _findings(
    problem: Problem, tally: OpTally, errors: Errors, budget: Budget, reduced: Reduced | None
) -> list[Finding]:
    sums, job = tally.sums, problem.job
    found = list(tally.findings.findings(job.result_count, tally.errors.sums["absolute"]))
    if reduced and not errors.nonfinite_mismatches and not errors.nonfinite_inputs:
        found += whole_findings.overflowing_total(reduced.reference, reduced.result, problem.fmt)
    if not found:
        found += whole_findings.amplified_input(problem, errors, budget.inputs)
    if problem.usual.totals:
        rows = job.rows
        if tally.stall:
            narrow = problem.accumulator or problem.fmt
            found.insert(
                0, whole_findings.stalled_sum(sums["stalled_rows"], tally.stall, narrow, rows > 1)
            )
        if problem.call and "row-sum" in problem.call.op.findings:
            found[:0] = whole_findings.row_sum(sums["result"], rows)
    data = [t for role, t in job.tensors.items() if role != "t" or not problem.call]
    return [*found, *already_rounded(data, problem.fmt)]


def _report(problem: Problem, tally: OpTally) -> OpReport:
    sums = tally.sums
    fmt, job = problem.fmt, problem.job
    errors = tally.errors.record(fmt, job.index)
    parts = [sums[name] for name in ("inputs", "arithmetic", "output")]
    budget, reduced = Budget(*(ratio(part, sum(parts)) for part in parts)), _reduced(problem, tally)
    alternatives = {}
    for label, other in tally.others.items():
        e = other.record(fmt, job.index)
        results = tally.few_others.get(label) or None
        alternatives[label] = Alternative(
            e.abs_error, e.rel_error, e.ulp_error, e.nonfinite_mismatches, results
        )
    is_reduction = bool(problem.usual.totals)
    is_literal = all(tensor.is_literal for tensor in job.tensors.values())
    is_listed = is_reduction or is_literal or job.result_count == 1
    elements = [sample.record(fmt, job.index) for sample in tally.few if is_listed]
    return OpReport(
        subject=problem.subject(),
        errors=errors,
        budget=budget,
        findings=_findings(problem, tally, errors, budget, reduced),
        reduced=reduced,
        gate=tally.gate.record(sums),
        elements=elements or None,
        accumulator=(problem.accumulator or F32).name if is_reduction else None,
        alternatives=alternatives or None,
    )


def run_op(problem: Problem, wishes: Wishes, workers: Workers) -> Outcome:
    job, fmt, alternatives = problem.job, problem.fmt, _alternatives(problem)
    reference, exact = (replace(r, as_f32=True) for r in (problem.reference, problem.exact))
    wanted = {"result": problem.result, "reference": reference, "exact": exact}
    if from_output := _gradient_from_output(problem):
        wanted["from output"] = from_output
    wanted |= alternatives
    recipes = list(dict.fromkeys(wanted.values()))
    places = {label: recipes.index(recipe) for label, recipe in wanted.items()}
    stream, spool, element = job.stream(recipes), Spool(), element_of(fmt)

    def work(span: Span) -> OpTally:
        tally = OpTally(problem, wishes, alternatives)
        for batch in stream(span):
            outputs = {label: batch.outputs[place] for label, place in places.items()}
            tally.add(problem, batch, outputs)
            if wishes.results:
                spool.write_at(
                    batch.start * element.storage.itemsize, to_bits(outputs["result"], fmt)
                )
        tally.findings.flush(problem)
        return tally

    # Results go to a spool, which only threads share.
    workers = workers if wishes.results else workers.reading(job.tensors.values())
    tally = reduce(OpTally.merge, workers.map(problem.name, work, job.tasks()))
    stored = Tensor(
        "tensor", problem.name, (job.result_count,), element, spool.reader(0, element.storage)
    )
    return Outcome(
        _report(problem, tally),
        job.in_result_order(stored) if wishes.results else None,
        tally.profile.record(axis_name(job)) if tally.profile else None,
    )
