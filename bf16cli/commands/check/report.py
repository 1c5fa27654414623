"""Gathers the verdict, its place and its cause into the record."""

from dataclasses import replace

from bf16cli.commands.check import findings
from bf16cli.commands.check.assess import Assessment
from bf16cli.commands.check.bias import one_sided_bias
from bf16cli.commands.check.cause import cause_of_correct, cause_of_faulty
from bf16cli.commands.check.faults.diagnose import Diagnosis
from bf16cli.commands.check.locate import Locator
from bf16cli.commands.check.record import Cause, Figures, Judgement, PassesWith, Reason
from bf16cli.commands.check.rule import Decision
from bf16cli.commands.check.statistics import Failures
from bf16cli.commands.check.where import where_of
from bf16cli.reference.base import ErrorClass, Reference
from bf16cli.report.records import Finding, Where


def judgement(
    figures: Figures,
    general_findings: list[Finding],
    assessment: Assessment,
    locator: Locator,
    diagnosis: Diagnosis | None,
    decision: Decision,
) -> Judgement:
    """`general_findings` are those that hold whatever the verdict is."""
    reason, bias = decision.reason, assessment.bias
    # A correct kernel may fail by a tolerance or by `strict`, and a faulty one meet a tolerance.
    if assessment.is_faulty or reason is Reason.KNOWN_MISTAKE:
        cause, own_findings = cause_of_faulty(assessment, diagnosis, locator), []
        # A tolerance that a faulty output meets would hide the fault, so none is offered.
        passes_with = PassesWith()
    else:
        cause = cause_of_correct(assessment, diagnosis)
        own_findings = _framework_findings(assessment, cause, figures)
        passes_with = assessment.stats.figures.passes_with()
    # The elements that the report lists and locates.
    shown = assessment.like_frameworks if decision.verdict == "usual" else decision.failures
    headline = None
    if reason is Reason.BIAS and bias and bias.is_in_some_rows:
        headline = f"In some rows the errors go {bias.direction}, far more than in the others."
    return Judgement(
        **vars(_with_examples(figures, shown, assessment.sample.reference)),
        verdict=decision.verdict,
        reason=reason,
        headline=headline,
        failures=decision.failures.places.count if decision.failures else 0,
        one_sided=bias is not None,
        direction_of_bias=bias.direction if bias else None,
        passes_with=passes_with,
        cause=cause if figures.mismatches else None,
        where=_where(locator, diagnosis, decision.failures) if reason else None,
        regions=shown.regions.regions() if shown else [],
        wrong_sign=shown.wrong_sign.regions() if shown else [],
        findings=[*own_findings, *general_findings],
    )


def _with_examples(figures: Figures, shown: Failures | None, reference: Reference) -> Figures:
    """Lists the worst of the elements that the verdict is about, in place of the worst of all."""
    if not shown or not shown.worst.examples:
        return figures
    worst, largest = (
        [example.record(reference.fmt, reference.order.index) for example in ranking.examples]
        for ranking in (shown.worst, shown.largest)
    )
    return replace(figures, worst=worst, largest=largest)


def _where(
    locator: Locator, diagnosis: Diagnosis | None, failures: Failures | None
) -> Where | None:
    sample, predicted, description = locator.assessment.sample, None, None
    if diagnosis:
        prediction = diagnosis.prediction
        predicted = sample.differs & prediction.affected & prediction.fits
        description = prediction.where
    location = locator.of_verdict(failures, predicted)
    return where_of(location, sample.reference.axis_name, description) if location else None


def _framework_findings(assessment: Assessment, cause: Cause, figures: Figures) -> list[Finding]:
    """Says what a correct kernel loses by behaving as the frameworks do, if that is much."""
    sample, behaviour = assessment.sample, assessment.framework_behaviour
    if not behaviour:
        return []
    if far := assessment.like_frameworks:
        count, regions = far.places.count, far.regions.regions()
        loss = findings.far_off_text(count, regions, figures.axis, far.max_absolute, far.unbounded)
    elif behaviour > ErrorClass.FLUSHED:
        count, bias = figures.mismatches, one_sided_bias(sample, ErrorClass.FLUSHED)
        loss = findings.one_ulp_off_text(count, bias.direction if bias else None)
    else:
        return []
    return [findings.framework_finding(behaviour, sample.fmt, cause.usual_in, loss, count)]
