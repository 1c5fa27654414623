"""Judges an output that someone else computed against one reference.

This is the core of `check`, `compare` and `match`. For how `check` chooses that reference, start at
front_end.py.
"""

from bf16cli.commands.check.elements import JudgedOutput
from bf16cli.commands.check.findings import right_overflows
from bf16cli.commands.check.measure import measure
from bf16cli.commands.check.record import CheckRecord, Judgement
from bf16cli.commands.check.sample import draw_sample
from bf16cli.commands.check.statistics import FigureStats, VerdictStats
from bf16cli.errors import InputError
from bf16cli.reference.base import Reference
from bf16cli.stats.report_options import ReportOptions
from bf16cli.stats.workers import Workers
from bf16cli.tensors.tensor import Tensor


def judge(
    reference: Reference, got: Tensor, report_options: ReportOptions, workers: Workers
) -> CheckRecord:
    """Measures the error of every element, and gives the verdict with its place and its cause."""
    output = JudgedOutput(reference, got, report_options)
    stats = measure(output, workers)
    refuse_if_nothing_is_judged(stats.figures, got.count)
    return CheckRecord(**vars(reference.subject), **vars(judge_measured(output, stats, workers)))


def judge_measured(output: JudgedOutput, stats: VerdictStats, workers: Workers) -> Judgement:
    """All that follows the measuring.

    `compare` calls this directly for a checkpoint's tensors, since it adds up their stats too.
    """
    reference = output.reference
    figures = stats.figures.record(reference.order.index, reference.axis_name)
    findings = [
        *reference.findings(figures.mismatches),
        *right_overflows(stats.figures.right_overflows, reference.fmt),
    ]
    if not figures.mismatches and not stats.beyond_tolerance:
        tolerances = stats.figures.passes_with()
        return Judgement(
            **vars(figures), verdict="exact", passes_with=tolerances, findings=findings
        )

    # These take a while to load, and an exact output needs none of them.
    from bf16cli.commands.check import assess, cause, locate, report, rule

    sample = draw_sample(output, stats)
    assessment = assess.assess(sample, stats)
    locator = locate.Locator(output, assessment, workers)
    diagnosis = cause.try_fault_models(assessment, locator)
    decision = rule.decide(assessment, diagnosis, output.report_options)
    return report.judgement(figures, findings, assessment, locator, diagnosis, decision)


def refuse_if_nothing_is_judged(figures: FigureStats, count: int) -> None:
    if figures.errors.nan_references == count:
        raise InputError("Every reference value is NaN, so there is nothing to judge.")
