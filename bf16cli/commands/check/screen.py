"""The report of `check` and `compare`."""

import math
from collections.abc import Sequence

from bf16cli.commands.check.record import CheckRecord, Judgement, Logits, Reason
from bf16cli.formats.printing import brief, rough
from bf16cli.report.error_lines import counts_line, gate_message, input_columns, modes, op_name, way
from bf16cli.report.records import Region, Subject
from bf16cli.report.screen import BAD, GOOD, NOTICE, Cell, Column, Screen, faint, styled
from bf16cli.report.step_table import show_steps
from bf16cli.text import counted, index_text, percent

# An atol above this share of the values' rms would let small values be anything.
_LOOSEST = 1 / 32
# From this ULP error on, a result is just near zero, and its absolute error says more.
MOST_ULP = 100
# Fewer results cannot show a bias of half a step.
_ENOUGH_FOR_A_BIAS = 32
# From this share of failures on, the fault is everywhere.
_EVERYWHERE = 0.9
_BADGE_STYLES = {"fail": BAD, "usual": NOTICE}


def _failures(j: Judgement, count: int) -> str:
    if j.failures <= j.nonfinite_mismatches:
        what = "NaN or inf on one side only"
    else:
        also = ", or NaN or inf on one side" if j.nonfinite_mismatches else ""
        worst = max((e.ulp_error for e in j.worst if math.isfinite(e.ulp_error)), default=0)
        largest = max((e.abs_error for e in j.largest if math.isfinite(e.abs_error)), default=0)
        most = f"{rough(worst)} ULP" if worst < MOST_ULP or not largest else rough(largest)
        rival = "a few roundings explain" if j.is_comparison else "a sound kernel's"
        rival = "the baseline's errors explain" if j.has_baseline else rival
        what = f"further off than {rival}" + (f" (by up to {most}{also})" if worst else also)
    if count == 1 and j.worst:
        got, expected = j.worst[0].result, j.worst[0].expected
        digits = _digits_that_differ(got, expected, 5)
        return f"It is {got:.{digits}g}, and should be {expected:.{digits}g}."
    return f"{j.failures:,} of {count:,} {'is' if j.failures == 1 else 'are'} {what}."


def _summary(j: Judgement, count: int) -> str:
    differ = f"{j.mismatches:,} of {count:,} {'differs' if j.mismatches == 1 else 'differ'}"
    moved = {"toward zero": j.toward_zero, "away from zero": j.away_from_zero}
    is_all = moved.get(j.direction_of_bias or "") == j.mismatches
    bias = f"{differ}, {'all' if is_all else 'mostly'} {j.direction_of_bias}."
    usual_in = j.cause.usual_in if j.cause and j.cause.usual_in else "the frameworks"
    usual = f"{differ}, but only as in the kernels of {usual_in}."
    usual = f"{differ}, by no more than a few roundings explain." if j.is_comparison else usual
    spread = "Each error is small, but they are too many to be rounding."
    if j.has_baseline:
        usual, spread = (
            f"{differ}, but it is about as accurate as the baseline.",
            "Its rms error is over twice the baseline's.",
        )
    gate = gate_message(j.gate, count) if j.gate else ""
    if j.headline:
        return f"{j.headline} {gate}".strip()
    if j.reason is Reason.DISTANCE:
        is_local = j.cause and j.cause.id == "region"
        is_mostly_bias = j.one_sided and j.mismatches > 2 * j.failures and not is_local
        failures = _failures(j, count)
        return gate or (f"{bias} {failures}" if is_mostly_bias else failures)
    sentences = {
        Reason.BIAS: f"{bias} Chance does not explain such a bias, and it adds up.",
        Reason.SPREAD: f"{differ}. {spread}",
        Reason.KNOWN_MISTAKE: f"{differ}, exactly as a known mistake predicts.",
        Reason.STRICT: f"{usual} That passes without `strict`.",
    }
    if j.reason:
        return sentences[j.reason]
    if gate or j.verdict == "usual":
        return gate or usual
    if j.verdict == "exact":
        subject = "Every element has" if count > 1 else "It has"
        return f"{subject} the expected value." if count else "It is empty, as it should be."
    if j.forgiven:
        return f"{differ}, by no more than one step or a sound kernel's noise."
    if count < _ENOUGH_FOR_A_BIAS:
        return f"{differ} by one step. So few values cannot show a bias: test with more."
    return f"{differ} by one step, with no sign of a bias."


def _guessed_format(j: Judgement) -> str:
    if not j.stored_as:
        return ""
    if j.stored_as == "text":
        return " The output is judged as bf16."
    return f" The {j.stored_as} values are all bf16 values, so are judged as bf16."


def _cause(j: Judgement) -> str | None:
    cause = j.cause
    # A cause that is a finding too has been shown, unless the two say different things.
    shown = {finding.id for finding in j.findings} - {"overflow", "cast-inputs"}
    if cause is None or cause.id in shown:
        return None
    if cause.id == "unexplained":
        # A sound output gets a tolerance that it passes, even if it fails the one that was given.
        is_sound = j.passes_with.mixed is not None
        if j.verdict == "close" and j.is_comparison and not j.gate:
            return (
                "Two tensors cannot tell these errors from a small bug. `bf16 check` can, from the"
                " op and its inputs."
            )
        return None if is_sound or j.verdict != "fail" else f"unexplained. {cause.message}"
    if cause.id == "f32-formula" and j.verdict == "close":
        # The noise of a sound kernel is no mistake that needs a name.
        return cause.message
    share = f", which explains {percent(cause.explained)} of the mismatches"
    return f"{cause.id}{share if j.mismatches > 1 and not j.headline else ''}. {cause.message}"


def _tolerance(j: Judgement) -> list[tuple[str, Cell]]:
    """A tolerance that the output passes, unless it is so loose that garbage would pass too."""
    mixed, typical = j.passes_with.mixed, j.abs_error.rms / (j.rel_error.l2 or math.inf)
    if not mixed or not (j.mismatches or j.reason) or mixed.atol > _LOOSEST * typical:
        return []
    if j.has_cast_inputs:
        # It would not hold against the user's own reference.
        return []
    limits = f"rtol={mixed.rtol:g}, atol={mixed.atol:g}"
    call = f"torch.testing.assert_close(got.float(), want.float(), {limits})"
    return [("passes", f"`rtol={mixed.rtol:g}` `atol={mixed.atol:g}`"), ("", call)]


def _digits_that_differ(first: float, second: float, least: int) -> int:
    return least if f"{first:.{least}g}" != f"{second:.{least}g}" else 9


def _region(region: Region, axis: str) -> str:
    example = region.example
    low, high = brief(region.low), brief(region.high)
    where = f"{axis} = {low}" if low == high else f"{low} <= {axis} <= {high}"
    size = (
        f", off by at most {rough(region.max_abs_error)}"
        if math.isfinite(region.max_abs_error)
        else ""
    )
    at = "" if low == high else f" at {brief(example.input, 4)}"
    digits = _digits_that_differ(example.result, example.reference, 4)
    instance = f"{at} it is {example.result:.{digits}g}, not {example.reference:.{digits}g}"
    return f"{where}: {counted(region.count, 'element')}{size};{instance}"


def _goes_by_value(j: Judgement, count: int) -> bool:
    """Ranges of values say nothing of a fault that goes by index, or that is everywhere."""
    if (j.cause and j.cause.id in ("region", "layout")) or j.failures > _EVERYWHERE * count:
        return False
    return j.axis != "reference" or len(j.regions) == 1


def _top_tokens(logits: Logits) -> str:
    flips, at_ties = logits.top1_flips, logits.flips_at_ties
    text = f"the same in all {logits.rows:,} rows" if logits.rows > 1 else "the same"
    if flips:
        text = f"flips in {flips:,} of {counted(logits.rows, 'row')}"
        if at_ties:
            text += ", at a tie" if flips == 1 else f", {at_ties:,} at a tie"
    if logits.ties:
        text += f"; {counted(logits.ties, 'row ties', 'rows tie')} in the reference"
    return text


def _show_measures(screen: Screen, report: CheckRecord) -> None:
    """The measures that `baseline` and `logits` ask for. They are the answer, so come first."""
    facts: list[tuple[str, Cell]] = []
    if baseline := report.baseline:
        text = f"its relative L2 error is {rough(baseline.rel_l2)}"
        if baseline.ratio is not None:
            text += f", so this errs {rough(baseline.ratio)} times as much"
        facts.append(("baseline", text))
    if logits := report.logits:
        low, high = logits.ratio.min, logits.ratio.max
        facts.append(("top token", _top_tokens(logits)))
        facts.append(("", f"its probability changes by a factor of {low:.4g} to {high:.4g}"))
        if logits.flips_at_ties:
            facts.append(("", "to break the ties, keep the logits in f32"))
        facts.append(("KL", f"mean {rough(logits.kl.mean)}, max {rough(logits.kl.max)} nats"))
    if facts:
        screen.gap()
        screen.facts(facts)
        screen.gap()


def _labelled(label: str, texts: Sequence[str]) -> list[tuple[str, Cell]]:
    """Facts of which only the first shows the label."""
    return [("" if number else label, text) for number, text in enumerate(texts)]


def _error_lines(j: Judgement, count: int) -> list[str]:
    if not j.measured:
        return [counts_line(j)] if j.nonfinite_mismatches else []
    largest = f"max absolute {rough(j.abs_error.max)}"
    if j.ulp_error.max < MOST_ULP:
        largest += f", max ULP {rough(j.ulp_error.max)}"
    if j.floor_ratio is not None:
        largest = f"{rough(j.floor_ratio)} times the floor; {largest}"
    if j.measured < count and j.nonfinite_mismatches:
        largest += " where finite"
    return [largest, counts_line(j)]


def show_judgement(screen: Screen, j: Judgement, count: int, summary: str | None = None) -> None:
    """`summary` replaces the verdict's own sentence."""
    gate = f" {gate_message(j.gate, count)}" if j.gate else ""
    badge = styled(j.verdict.upper() + "  ", _BADGE_STYLES.get(j.verdict, GOOD))
    answer = (summary + gate).strip() if summary else _summary(j, count)
    if j.has_cast_inputs and not j.headline:
        answer += " That is for the inputs as cast."
    screen.paragraph(answer + _guessed_format(j), badge)
    if isinstance(j, CheckRecord):
        _show_measures(screen, j)
    screen.findings(j.findings)
    cause = _cause(j)
    whose = f"in {j.failing_tensor}, " if j.failing_tensor else ""
    facts: list[tuple[str, Cell]] = []
    facts += [("where", whose + j.where.message)] if j.where and count > 1 else []
    facts += [("cause", cause)] if cause else []
    if count > 1 and _goes_by_value(j, count):
        facts += _labelled("values", [_region(region, j.axis) for region in j.regions])
        if j.axis != "reference":
            facts += [("wrong sign", _region(region, j.axis)) for region in j.wrong_sign[:1]]
    lines = _error_lines(j, count)
    if lines and j.format_of_figures:
        lines[0] = f"of the {j.format_of_figures} tensors: {lines[0]}"
    facts += _labelled("error", lines)
    if bits := j.effective_bits:
        least = "at least " if bits.is_lower_bound else ""
        facts.append(("sums", f"{least}{bits.value:g} effective bits (bf16 has 8, f32 24)"))
    screen.facts([*facts, *_tolerance(j)])
    screen.gap()


def _show_worst(screen: Screen, report: CheckRecord) -> None:
    fails_gate = report.gate and not report.gate.passed
    worst = [e for e in report.worst if e.bits != e.expected_bits or fails_gate]
    if report.largest and any(MOST_ULP <= e.ulp_error < math.inf for e in worst):
        worst = report.largest
    if not worst:
        return
    # f32 needs more digits, and then its bits do not fit the screen.
    digits, has_bits = (9, False) if report.dtype == "f32" else (5, True)
    columns: list[Column] = [
        ("worst", [index_text(e.index) for e in worst]),
        *input_columns(report, worst)[:2],
        ("reference", [f"{e.reference:.{digits}g}" for e in worst]),
        ("expected", [f"{e.expected:.{digits}g}" for e in worst]),
        ("", [faint(e.expected_bits if has_bits else "") for e in worst]),
        ("got", [f"{e.result:.{digits}g}" for e in worst]),
        ("", [faint(e.bits if has_bits else "") for e in worst]),
    ]
    screen.columns(columns)
    screen.gap()


def check_title(subject: Subject) -> str:
    return f"check {op_name(subject)}" if subject.input_names else "compare"


def show_check(screen: Screen, report: CheckRecord) -> None:
    count = math.prod(report.result_shape)
    against, mode = f"against {way(report)}", modes(report.rounding, report.ftz)
    screen.title(check_title(report), counted(count, "element"), against, mode)
    screen.gap()
    show_judgement(screen, report, count)
    _show_worst(screen, report)
    if report.steps is not None:
        show_steps(screen, report, report)
