"""The common end of `op` and `eval`."""

from bf16cli.analysis.inspection.op import run_op
from bf16cli.analysis.jobs.problem import Problem
from bf16cli.cli.options import ReportOptions
from bf16cli.cli.reporting import checked_output, deliver, save, save_plot, wishes_of
from bf16cli.cli.session import Session
from bf16cli.render.errors import op_name, way
from bf16cli.render.op import show_op
from bf16cli.tensors.tensor import Source


def compute_and_report(
    problem: Problem, session: Session, options: ReportOptions, out: str | None, steps: bool
) -> None:
    output = None if out is None else checked_output(out, problem.fmt, options.force, session)
    outcome = run_op(problem, wishes_of(options, session, output is not None), session.workers)
    report = outcome.report
    if steps:
        from bf16cli.analysis.inspection.evaluate import with_trace

        report = with_trace(problem, report, session.workers)
    if output and outcome.results:
        save(output, Source([outcome.results]), session)
    save_plot(
        options,
        f"{op_name(report.subject)} · {way(report.subject)}",
        outcome.profile,
        report.errors,
    )
    session.end_progress()
    failed = report.gate is not None and not report.gate.passed
    deliver(report, options.as_json, lambda screen: show_op(screen, report), output, failed)
