"""`eval`, and `op --steps`: an op's report with the trace and the findings that it adds."""

from collections.abc import Iterator
from dataclasses import replace

from bf16cli.analysis.engine import Workers
from bf16cli.analysis.inspection.records import OpReport, Results
from bf16cli.analysis.inspection.trace import trace
from bf16cli.analysis.jobs.problem import Problem
from bf16cli.analysis.measures.sums import how_many
from bf16cli.analysis.records import Finding, Trace
from bf16cli.formats.encoding import same_values
from bf16cli.formats.printing import brief
from bf16cli.formats.scalar import Number, encode
from bf16cli.ops.expression import walk
from bf16cli.ops.records import Compute
from bf16cli.tensors.tensor import Span
from bf16cli.text import counted

# A known trap is a finding once it costs this many epsilons.
TRAP_EPSILONS = 2
# The share of the elements from which a mark is a finding, its wording, and the remedy.
_MARK_FINDINGS = {
    "cancellation": (
        0.05,
        "cancels{where}: its operands are nearly equal, so their rounding errors take over",
        "Keep it and its operands in f32.",
    ),
    "absorption": (
        0.1,
        "is absorbed{where}: no value changes, as the change is under half the spacing",
        "Keep the larger operand in f32, or round stochastically.",
    ),
    "overflow": (0, "overflows{where}", "Scale it down, or keep it in f32."),
    "underflow": (0, "underflows to 0{where}", "If that matters, scale it up or keep it in f32."),
    "f64-cancellation": (
        0,
        "cancels even in f64{where}, so the reference itself may be wrong",
        "Rewrite the formula without this difference.",
    ),
}


def _step_findings(traced: Trace, problem: Problem) -> Iterator[Finding]:
    total, cured = problem.job.result_count, set()
    steps = sorted([*traced.steps, *traced.operands], key=lambda step: -step.blame)
    for mark, (min_share, what, remedy) in _MARK_FINDINGS.items():
        step = next((s for s in steps if s.marks.get(mark, 0) >= max(1, min_share * total)), None)
        if step:
            count = step.marks[mark]
            share = "all" if count == total else f"{count:,} of"
            where = f" in {share} {total:,} elements" if total > 1 else ""
            advice = f"Write it as {step.cure}." if step.cure else remedy
            cured.add(step.expression)
            yield Finding(mark, count, f"{step.expression} {what.format(where=where)}. {advice}")
    for step in steps:
        is_harmful = step.rel_error_max >= TRAP_EPSILONS * problem.fmt.epsilon
        if step.cure and is_harmful and step.expression not in cured:
            message = f"{step.expression} is a known trap. Write it as {step.cure}."
            yield Finding("known-trap", 1, message)


def _rounded_factors(problem: Problem, workers: Workers) -> Iterator[Finding]:
    fmt = problem.fmt
    products = [node for node in walk(problem.formula.root) if node.function in ("mul", "div")]
    factors = [
        float(arg.text) for node in products for arg in node.args if arg.function == "literal"
    ]
    inexact = {v: cast for v in factors if (cast := fmt.value(encode(Number.of(v), fmt))) != v}
    if not inexact:
        return
    stepwise = problem.recipe(Compute.STEPWISE)
    stream = problem.job.stream([stepwise, stepwise.computed(Compute.STEPWISE, wide_factors=True)])

    def work(span: Span) -> int:
        return sum(how_many(~same_values(*batch.outputs)) for batch in stream(span))

    if count := sum(workers.map("literals", work, problem.job.tasks())):
        value, cast = next(iter(inexact.items()))
        wrapped = ", ".join(f"f32({repr(v).removesuffix('.0')})" for v in inexact)
        yield Finding(
            "rounded-literal",
            count,
            f"The literal {brief(value, 9)} is rounded to {brief(cast, 9)}, as in MindSpore."
            " PyTorch keeps a scalar factor or divisor in f32, which changes"
            f" {counted(count, 'result')}. For that, write {wrapped}.",
        )


def with_trace(problem: Problem, report: OpReport, workers: Workers) -> OpReport:
    traced = trace(problem, workers)
    if problem.call:
        return replace(report, trace=traced)
    findings = list(_step_findings(traced, problem))
    if problem.compute is Compute.STEPWISE:
        findings += _rounded_factors(problem, workers)
    # A finding that names the step says more than the general one of its kind.
    known = {finding.id for finding in findings}
    known |= {"cancellation", "input-rounding"} if known & {"known-trap", "cancellation"} else set()
    findings += [finding for finding in report.findings if finding.id not in known]
    results = None
    if report.reduced and report.alternatives:
        stepwise, fused = (
            (report.alternatives[way].results or [])[0] for way in ("stepwise", "fused")
        )
        results = Results(report.reduced.reference, stepwise, fused)
    return replace(report, findings=findings, trace=traced, results=results)
