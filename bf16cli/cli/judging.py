"""The common end of `check` and `compare`."""

from bf16cli.analysis.judging.records import CheckpointReport, CheckReport
from bf16cli.analysis.measures.profile import ErrorProfile
from bf16cli.cli.options import ReportOptions
from bf16cli.cli.reporting import deliver, save_plot
from bf16cli.cli.session import Session
from bf16cli.files.outputs import Output
from bf16cli.render.verdict import show_check, show_checkpoints, title_of


def report_verdict(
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


def report_checkpoints(
    report: CheckpointReport, profile: ErrorProfile | None, session: Session, options: ReportOptions
) -> None:
    save_plot(options, f"compare: {report.total.verdict}", profile, report.total.errors)
    session.end_progress()
    failed = report.total.verdict == "fail"
    deliver(
        report,
        options.as_json,
        lambda screen: show_checkpoints(screen, report, options.top),
        failed=failed,
    )
