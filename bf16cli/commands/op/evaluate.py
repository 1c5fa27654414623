"""`eval`, and `op --steps`: an op's record with its steps."""

from dataclasses import replace

from bf16cli.commands.op.findings.formulas import findings_of_formula
from bf16cli.commands.op.record import OpRecord, ScalarResults
from bf16cli.commands.op.steps import follow_steps
from bf16cli.reference.computation import Computation
from bf16cli.stats.workers import Workers


def with_steps(computation: Computation, record: OpRecord, workers: Workers) -> OpRecord:
    followed, bound_call = follow_steps(computation, workers), computation.bound_call
    record = replace(record, **vars(followed))
    if not bound_call or not bound_call.call.is_formula:
        return record
    findings = findings_of_formula(followed, record.findings, bound_call, workers)
    results = None
    if record.reduced and (ways := record.alternatives):
        stepwise, fused = ((ways[way].results or [])[0] for way in ("stepwise", "fused"))
        results = ScalarResults(record.reduced.reference, stepwise, fused)
    return replace(record, findings=findings, results=results)
