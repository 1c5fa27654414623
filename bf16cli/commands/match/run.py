"""Judges a kernel on one set of inputs. This is the main flow."""

from collections.abc import Sequence

from bf16cli.commands.check.record import VERDICTS, Reason
from bf16cli.commands.match import findings, rule
from bf16cli.commands.match.callee import Callee
from bf16cli.commands.match.calling import call
from bf16cli.commands.match.cause import line_cause
from bf16cli.commands.match.errors import Errors
from bf16cli.commands.match.expectation import Expectation
from bf16cli.commands.match.options import MatchSettings
from bf16cli.commands.match.outputs import output_record
from bf16cli.commands.match.pairing import paired
from bf16cli.commands.match.record import LineCause, MatchRecord, OutputRecord
from bf16cli.commands.match.results import Results
from bf16cli.errors import InputError
from bf16cli.report.ids import Id
from bf16cli.session import Session

# Causes of `check` that say only where or by how much the output is off. A line says more.
_VAGUE = (Id.REGION, Id.SCALE_FACTOR, Id.SPECIAL_VALUES)
# Those that say nothing of a failure.
_NO_CAUSES = (Id.UNEXPLAINED, Id.F32_FORMULA, Id.STEPWISE, Id.VIA_F32)
# `check` words these with advice on its own options. Here the reference says what is meant.
_MESSAGES: dict[str, str] = {
    Id.NARROW_OUTPUT: "The result is f32, but holds only 16-bit values, so it went through a cast.",
    Id.FLUSH_TO_ZERO: "Subnormal values become 0. If that is meant, do it in the reference too.",
    Id.SATURATION: "The cast clips where it would overflow. If that is meant, clamp the reference.",
}


def match_on(
    kernel: Callee, expectation: Expectation, session: Session[MatchSettings]
) -> MatchRecord:
    got = call(kernel, expectation.inputs, expectation.first)
    return judge_results(kernel, got, expectation, session)


def judge_results(
    kernel: Callee, got: Results, expectation: Expectation, session: Session[MatchSettings]
) -> MatchRecord:
    pairs = paired(expectation, got)
    if not pairs:
        raise InputError("There is nothing to judge: neither side returns a tensor or changes one.")
    results = [pair for pair in pairs if isinstance(pair, Errors)]
    decision = rule.decide(expectation, results, session.settings.fails_usual)
    outputs = [
        output_record(pair, pair in decision.rounded, decision.failures.get(pair.key), session)
        if isinstance(pair, Errors)
        else pair
        for pair in pairs
    ]
    verdict = max((output.verdict for output in outputs), key=VERDICTS.index)
    found = [
        *findings.not_examined(expectation.first, got),
        *findings.other_dtypes(expectation.first, results),
        *findings.rounded_constants(decision.rounded_constants),
        *findings.weak_test(results if verdict != "fail" else (), decision.rounded),
    ]
    return MatchRecord(
        verdict=verdict,
        outputs=outputs,
        cause=_cause(expectation, got, pairs, outputs) if verdict == "fail" else None,
        findings=found,
        kernel=kernel.name,
        reference=expectation.reference.name,
    )


def _cause(
    expectation: Expectation,
    got: Results,
    pairs: Sequence[Errors | OutputRecord],
    outputs: Sequence[OutputRecord],
) -> LineCause | None:
    """Of the first result that fails. The later ones often fail only because of it."""
    first = next(output for output in outputs if output.verdict == "fail")
    if first.reason is Reason.UNEQUAL:
        return None
    if differing := findings.differing_parameters(expectation, got):
        return differing
    known = first.judgement and first.judgement.cause
    cause = None
    if known and known.id not in _NO_CAUSES:
        cause = LineCause(Id(known.id), None, None, _MESSAGES.get(known.id, known.message))
        if cause.id not in _VAGUE:
            return cause
    failing: list[Errors] = []
    passing: list[Errors] = []
    for pair, output in zip(pairs, outputs, strict=True):
        if isinstance(pair, Errors):
            (failing if output.verdict == "fail" else passing).append(pair)
    return line_cause(expectation, failing, passing) or cause
