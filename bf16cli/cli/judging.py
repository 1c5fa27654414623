"""The ends of `check` and `compare`."""

from dataclasses import replace

from bf16cli.analysis.jobs.problem import Problem
from bf16cli.analysis.judging.check import run_check
from bf16cli.analysis.judging.checkpoints import compare_checkpoints
from bf16cli.analysis.judging.compare import compare_tensors
from bf16cli.analysis.judging.verdict import CheckReport
from bf16cli.analysis.measures.gate import Wishes
from bf16cli.analysis.measures.profile import ErrorProfile
from bf16cli.cli.options import ReportOptions
from bf16cli.cli.reporting import checked_output, deliver, save, save_plot, wishes_of
from bf16cli.cli.session import Session
from bf16cli.files.inputs import only_tensor
from bf16cli.files.outputs import Output
from bf16cli.files.tensor import Source, Tensor
from bf16cli.floats.formats import BF16, Format
from bf16cli.floats.rounding import Rounding
from bf16cli.render.verdict import show_check, show_checkpoints, title_of


def _report(
    report: CheckReport,
    profile: ErrorProfile | None,
    session: Session,
    options: ReportOptions,
    output: Output | None = None,
) -> None:
    judgement = report.judgement
    save_plot(
        options, f"{title_of(report.subject)}: {judgement.verdict}", profile, judgement.errors
    )
    session.end_progress()
    deliver(
        report,
        options.as_json,
        lambda screen: show_check(screen, report),
        output,
        judgement.verdict == "fail",
    )


def check_and_report(
    problem: Problem,
    got: Tensor,
    session: Session,
    options: ReportOptions,
    out: str | None,
    steps: bool,
) -> None:
    from bf16cli.analysis.inspection.op import run_op
    from bf16cli.analysis.inspection.trace import trace

    output = None if out is None else checked_output(out, problem.fmt, options.force, session)
    report, profile = run_check(problem, got, wishes_of(options, session), session.workers)
    if steps:
        report = replace(report, trace=trace(problem, session.workers))
    if output and (expected := run_op(problem, Wishes(results=True), session.workers).results):
        save(output, Source([expected]), session)
    _report(report, profile, session, options, output)


def compare_and_report(
    got: Source,
    reference: Source,
    chosen: Format | None,
    rounding: Rounding,
    session: Session,
    options: ReportOptions,
) -> None:
    wishes, workers = wishes_of(options, session), session.workers
    contents = [
        [(t.name, t.shape, t.element.is_float) for t in s.tensors] for s in (got, reference)
    ]
    is_one_pair = (
        contents[0] == contents[1] and len(got.tensors) == 1 and got.tensors[0].element.is_float
    )
    if got.is_checkpoint and reference.is_checkpoint and not is_one_pair:
        report, profile = compare_checkpoints(got, reference, chosen, rounding, wishes, workers)
        save_plot(options, f"compare: {report.total.verdict}", profile, report.total.errors)
        session.end_progress()
        failed = report.total.verdict == "fail"
        deliver(
            report,
            options.as_json,
            lambda screen: show_checkpoints(screen, report, options.top),
            failed=failed,
        )
        return
    output = only_tensor(got)
    fmt = chosen or output.narrow_format or BF16
    _report(
        *compare_tensors(output, only_tensor(reference), fmt, rounding, wishes, workers),
        session,
        options,
    )
