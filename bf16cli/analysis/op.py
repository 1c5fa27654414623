"""`op` and `eval`: how far a computation in the format lies from the f32 reference, and why."""

from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from bf16cli.analysis import whole_findings
from bf16cli.analysis.deviation import Deviation, nonfinite_inputs
from bf16cli.analysis.engine import Span, Workers
from bf16cli.analysis.evidence import Evidence
from bf16cli.analysis.findings import FindingTally
from bf16cli.analysis.gate import Wishes
from bf16cli.analysis.job import Batch, Recipe
from bf16cli.analysis.problem import Problem
from bf16cli.analysis.profile import ErrorProfile, ProfileTally, axis_name, axis_values
from bf16cli.analysis.records import (
    AbsoluteError,
    ElementError,
    Errors,
    Finding,
    GateResult,
    Inline,
    Omissible,
    RelativeError,
    Subject,
    Trace,
    UlpError,
)
from bf16cli.analysis.reduced_loss import reduced_value
from bf16cli.analysis.statistics import ErrorTally, Sample, Sums
from bf16cli.analysis.sums import ratio, total
from bf16cli.files.storage import Spool
from bf16cli.files.tensor import Tensor, element_of
from bf16cli.floats.arrays import Array, round_array
from bf16cli.floats.encoding import to_bits
from bf16cli.ops.accumulators import Stall
from bf16cli.ops.records import Compute, Form

# Up to this many results are listed one by one.
FEW = 12


@dataclass(frozen=True)
class Reduced:
    reference: float
    result: float


@dataclass(frozen=True)
class Results:
    reference: float
    stepwise: float
    fused: float


@dataclass(frozen=True)
class Budget:
    inputs: float
    arithmetic: float
    output: float


@dataclass(frozen=True)
class Alternative:
    """The same results, computed another way."""

    abs_error: AbsoluteError
    rel_error: RelativeError
    ulp_error: UlpError
    nonfinite_mismatches: int
    results: Omissible[list[float]] = None


@dataclass(frozen=True)
class OpReport:
    subject: Inline[Subject]
    errors: Inline[Errors]
    budget: Budget
    findings: list[Finding]
    reduced: Omissible[Reduced] = None
    gate: Omissible[GateResult] = None
    elements: Omissible[list[ElementError]] = None
    accumulator: Omissible[str] = None
    alternatives: Omissible[dict[str, Alternative]] = None
    trace: Inline[Trace | None] = None
    results: Omissible[Results] = None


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


class _Tally:
    def __init__(self, problem: Problem, wishes: Wishes, alternatives: dict[str, Recipe]) -> None:
        self.gate = wishes.gate
        self.errors, self.findings, self.sums = (
            ErrorTally(wishes.top),
            FindingTally(problem),
            Sums(),
        )
        self.others = {label: ErrorTally(0) for label in alternatives}
        self.profile = ProfileTally(problem.fmt) if wishes.profile else None
        self.few: list[Sample] = []
        self.few_others: dict[str, list[float]] = {}
        self.stall: Stall | None = None
        call = problem.call
        self._needs_totals = bool(call and (call.reduction or "row-sum" in call.op.findings))

    def add(self, problem: Problem, batch: Batch, outputs: dict[str, Array]) -> None:
        fmt = problem.fmt
        result = outputs["result"]
        reference, exact = outputs["reference"], outputs["exact"]
        nonfinite_cast = nonfinite_inputs(batch.rounded.values(), result.size)
        is_finite = nonfinite_cast is None and not fmt.integer_range
        apart = None if is_finite else nonfinite_inputs(batch.inputs.values(), result.size)
        deviation = Deviation(result, reference, round_array(reference, fmt), fmt, apart)
        self.errors.add(deviation, batch.start, batch.inputs)
        self._add_budget(problem, deviation, exact, batch.start)
        from_output = outputs.get("from output")
        self.findings.add(Evidence(problem, batch, deviation, exact, from_output, nonfinite_cast))
        if self._needs_totals:
            self.sums.add(result=total(result), reference=total(reference))
        if self.gate:
            self.gate.count(deviation, self.sums)
        if self.profile:
            self.profile.add(deviation, axis_values(batch.inputs, reference))
        for label, tally in self.others.items():
            other = Deviation(outputs[label], reference, deviation.given_expected, fmt, apart)
            tally.add(other, batch.start, batch.inputs)
        if problem.job.result_count <= FEW:
            self.few += [
                Sample.of(deviation, n, batch.start, batch.inputs) for n in range(result.size)
            ]
            for label in self.others:
                self.few_others.setdefault(label, []).extend(outputs[label].tolist())
        for rows, stall in batch.stalls:
            self.sums.add(stalled_rows=rows)
            self.stall = self.stall or stall

    def _add_budget(self, problem: Problem, d: Deviation, exact: Array, start: int) -> None:
        is_ideal = problem.compute is Compute.IDEAL
        best = d.given_result if is_ideal else round_array(exact, d.fmt, problem.rounding, start)
        parts = {
            "inputs": (exact, d.given_reference),
            "arithmetic": (d.given_result, best),
            "output": (best, exact),
        }
        for name, (later, earlier) in parts.items():
            gap = later - earlier
            np.abs(gap, out=gap)
            if d.unmeasured is not None:
                gap[d.unmeasured] = 0
            size = total(gap)
            self.sums.add(**{name: size if size < np.inf else total(gap[np.isfinite(gap)])})

    def merge(self, later: "_Tally") -> "_Tally":
        self.errors.merge(later.errors)
        self.findings.merge(later.findings)
        self.sums.update(later.sums)
        for label, tally in self.others.items():
            tally.merge(later.others[label])
            self.few_others.setdefault(label, []).extend(later.few_others.get(label, []))
        if self.profile and later.profile:
            self.profile.merge(later.profile)
        self.few += later.few
        self.stall = self.stall or later.stall
        return self


def _reduced(problem: Problem, tally: _Tally) -> Reduced | None:
    count, call = problem.job.result_count, problem.call
    if call and call.reduction:
        reference = reduced_value(tally.sums["reference"], count, call.reduction, problem.reference)
        result = reduced_value(tally.sums["result"], count, call.reduction, problem.result)
        return Reduced(float(reference.astype(np.float32)[0]), float(result[0]))
    return Reduced(tally.few[0].reference, tally.few[0].result) if count == 1 else None


def _findings(
    problem: Problem, tally: _Tally, errors: Errors, budget: Budget, reduced: Reduced | None
) -> list[Finding]:
    sums, job = tally.sums, problem.job
    found = list(tally.findings.findings(job.result_count, tally.errors.sums["absolute"]))
    if reduced and not errors.nonfinite_mismatches and not errors.nonfinite_inputs:
        found += whole_findings.overflowing_total(reduced.reference, reduced.result, problem.fmt)
    if not found:
        found += whole_findings.amplified_input(errors, budget.inputs, problem.fmt)
    if problem.usual.totals:
        rows = getattr(job, "rows", 1)
        if tally.stall:
            narrow = problem.accumulator or problem.fmt
            found.insert(
                0, whole_findings.stalled_sum(sums["stalled_rows"], tally.stall, narrow, rows > 1)
            )
        if problem.call and "row-sum" in problem.call.op.findings:
            found[:0] = whole_findings.row_sum(sums["result"], rows)
    data = [t for role, t in job.tensors.items() if role != "t" or not problem.call]
    return [*found, *whole_findings.already_rounded(data, problem.fmt)]


def _report(problem: Problem, tally: _Tally) -> OpReport:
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
    is_listed = (
        problem.usual.totals
        or job.result_count == 1
        or all(t.is_typed for t in job.tensors.values())
    )
    return OpReport(
        problem.subject(),
        errors,
        budget,
        _findings(problem, tally, errors, budget, reduced),
        reduced,
        tally.gate.record(sums),
        [sample.record(fmt, job.index) for sample in tally.few]
        if tally.few and is_listed
        else None,
        (problem.accumulator.name if problem.accumulator else "f32")
        if problem.usual.totals
        else None,
        alternatives or None,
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

    def work(span: Span) -> _Tally:
        tally = _Tally(problem, wishes, alternatives)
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
    tally = reduce(_Tally.merge, workers.map(problem.name, work, job.tasks()))
    stored = Tensor(
        "tensor", problem.name, (job.result_count,), element, spool.reader(0, element.storage)
    )
    return Outcome(
        _report(problem, tally),
        job.in_result_order(stored) if wishes.results else None,
        tally.profile.record(axis_name(job)) if tally.profile else None,
    )
