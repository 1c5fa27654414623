"""The report of `check` and `compare`."""

import math
from collections.abc import Sequence

from bf16cli.commands.check import thresholds
from bf16cli.commands.check.record import CheckRecord, Direction, Judgement, Logits, Reason
from bf16cli.formats.printing import brief, rough
from bf16cli.report.error_lines import counts_line, gate_message, input_columns, modes, op_name, way
from bf16cli.report.ids import Id
from bf16cli.report.records import Region, Subject
from bf16cli.report.screen import BAD, GOOD, NOTICE, Cell, Column, Screen, faint, styled
from bf16cli.report.step_table import show_steps
from bf16cli.text import counted, index_text, percent

_BADGE_STYLES = {"fail": BAD, "usual": NOTICE}


def show_check(screen: Screen, report: CheckRecord) -> None:
    count = math.prod(report.result_shape)
    against, mode = f"against {way(report)}", modes(report.rounding, report.ftz)
    screen.title(check_title(report), counted(count, "element"), against, mode)
    screen.gap()
    show_judgement(screen, report, count)
    show_worst(screen, report)
    if report.steps is not None:
        show_steps(screen, report, report)


def check_title(subject: Subject) -> str:
    return "compare" if subject.op == "compare" else f"check {op_name(subject)}"


def show_judgement(
    screen: Screen, judgement: Judgement, count: int, summary: str | None = None
) -> None:
    """The verdict, the findings, and the facts under them. `summary` replaces its sentence."""
    badge = styled(judgement.verdict.upper() + "  ", _BADGE_STYLES.get(judgement.verdict, GOOD))
    if summary:
        answer = f"{summary} {_against_tolerance(judgement, count)}".strip()
    else:
        answer = _summary(judgement, count)
    if judgement.has_cast_inputs and not judgement.headline:
        answer += " That is for the inputs as cast."
    screen.paragraph(answer + _guessed_format(judgement), badge)
    if isinstance(judgement, CheckRecord):
        _show_measures(screen, judgement)
    screen.findings(judgement.findings)
    cause = _cause(judgement)
    whose = f"in {judgement.failing_tensor}, " if judgement.failing_tensor else ""
    facts: list[tuple[str, Cell]] = []
    facts += [("where", whose + judgement.where.message)] if judgement.where and count > 1 else []
    facts += [("cause", cause)] if cause else []
    if count > 1 and _lists_value_ranges(judgement, count):
        facts += _labelled(
            "values", [_region(region, judgement.axis) for region in judgement.regions]
        )
        if judgement.axis != "reference":
            facts += [
                ("wrong sign", _region(region, judgement.axis))
                for region in judgement.wrong_sign[:1]
            ]
    lines = _error_lines(judgement, count)
    if lines and judgement.format_of_figures:
        lines[0] = f"of the {judgement.format_of_figures} tensors: {lines[0]}"
    facts += _labelled("error", lines)
    if bits := judgement.effective_bits:
        least = "at least " if bits.is_lower_bound else ""
        facts.append(("sums", f"{least}{bits.value:g} effective bits (bf16 has 8, f32 24)"))
    screen.facts([*facts, *_offered_tolerance(judgement)])
    screen.gap()


def show_worst(screen: Screen, report: CheckRecord) -> None:
    fails_tolerance = report.gate and not report.gate.passed
    worst = [e for e in report.worst if e.bits != e.expected_bits or fails_tolerance]
    if report.largest and any(thresholds.MAX_SHOWN_ULP <= e.ulp_error < math.inf for e in worst):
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


def _summary(judgement: Judgement, count: int) -> str:
    """The sentence beside the verdict."""
    if judgement.headline:
        return f"{judgement.headline} {_against_tolerance(judgement, count)}".strip()
    return (_why_it_fails if judgement.reason else _why_it_passes)(judgement, count)


def _why_it_fails(judgement: Judgement, count: int) -> str:
    differ = _how_many_differ(judgement, count)
    match judgement.reason:
        case Reason.DISTANCE:
            return _against_tolerance(judgement, count) or _too_far(judgement, count)
        case Reason.BIAS:
            bias = _bias_sentence(judgement, count)
            return f"{bias} Chance does not explain such a bias, and it adds up."
        case Reason.SPREAD if judgement.has_baseline:
            return f"{differ}. Its rms error is over twice the baseline's."
        case Reason.SPREAD:
            return f"{differ}. Each error is small, but they are too many to be rounding."
        case Reason.KNOWN_MISTAKE:
            return f"{differ}, exactly as a known mistake predicts."
        case Reason.STRICT:
            return f"{_usual_sentence(judgement, count)} That passes without `strict`."
    raise AssertionError(f"A record that fails for the reason {judgement.reason} needs a headline.")


def _why_it_passes(judgement: Judgement, count: int) -> str:
    differ = _how_many_differ(judgement, count)
    if judgement.gate:
        return _against_tolerance(judgement, count)
    if judgement.verdict == "usual":
        return _usual_sentence(judgement, count)
    if judgement.verdict == "exact":
        subject = "Every element has" if count > 1 else "It has"
        return f"{subject} the expected value." if count else "It is empty, as it should be."
    if judgement.forgiven:
        return f"{differ}, by no more than one ULP or a correct kernel's noise."
    if count < thresholds.MIN_RESULTS_FOR_BIAS:
        return f"{differ} by one ULP. So few values cannot show a bias: test with more."
    return f"{differ} by one ULP, with no sign of a bias."


def _failures_sentence(judgement: Judgement, count: int) -> str:
    if judgement.failures <= judgement.nonfinite_mismatches:
        what = "NaN or inf on one side only"
    else:
        also = ", or NaN or inf on one side" if judgement.nonfinite_mismatches else ""
        worst = max((e.ulp_error for e in judgement.worst if math.isfinite(e.ulp_error)), default=0)
        largest = max(
            (e.abs_error for e in judgement.largest if math.isfinite(e.abs_error)), default=0
        )
        most = (
            f"{rough(worst)} ULP"
            if worst < thresholds.MAX_SHOWN_ULP or not largest
            else rough(largest)
        )
        limit = "a few roundings explain" if judgement.is_comparison else "a correct kernel's"
        limit = "the baseline's errors explain" if judgement.has_baseline else limit
        what = f"further off than {limit}" + (f" (by up to {most}{also})" if worst else also)
    if count == 1 and judgement.worst:
        got, expected = judgement.worst[0].result, judgement.worst[0].expected
        digits = _digits_that_differ(got, expected, 5)
        return f"It is {got:.{digits}g}, and should be {expected:.{digits}g}."
    return (
        f"{judgement.failures:,} of {count:,} {'is' if judgement.failures == 1 else 'are'} {what}."
    )


def _how_many_differ(judgement: Judgement, count: int) -> str:
    mismatches = judgement.mismatches
    return f"{mismatches:,} of {count:,} {'differs' if mismatches == 1 else 'differ'}"


def _bias_sentence(judgement: Judgement, count: int) -> str:
    direction = judgement.direction_of_bias
    counts: dict[Direction | None, int] = {
        Direction.TOWARD_ZERO: judgement.toward_zero,
        Direction.AWAY_FROM_ZERO: judgement.away_from_zero,
    }
    share = "all" if counts.get(direction) == judgement.mismatches else "mostly"
    return f"{_how_many_differ(judgement, count)}, {share} {direction}."


def _usual_sentence(judgement: Judgement, count: int) -> str:
    differ, cause = _how_many_differ(judgement, count), judgement.cause
    if judgement.has_baseline:
        return f"{differ}, but it is about as accurate as the baseline."
    if judgement.is_comparison:
        return f"{differ}, by no more than a few roundings explain."
    usual_in = cause.usual_in if cause and cause.usual_in else "the frameworks"
    return f"{differ}, but only as in the kernels of {usual_in}."


def _too_far(judgement: Judgement, count: int) -> str:
    """Speaks of a bias first, if the elements that fail by distance are only its worst."""
    is_local = judgement.cause and judgement.cause.id == Id.REGION
    are_few = judgement.failures < thresholds.MAX_FAILURES_IN_BIAS * judgement.mismatches
    if judgement.one_sided and are_few and not is_local:
        return f"{_bias_sentence(judgement, count)} {_failures_sentence(judgement, count)}"
    return _failures_sentence(judgement, count)


def _against_tolerance(judgement: Judgement, count: int) -> str:
    return gate_message(judgement.gate, count) if judgement.gate else ""


def _guessed_format(judgement: Judgement) -> str:
    if not judgement.stored_as:
        return ""
    if judgement.stored_as == "text":
        return " The output is judged as bf16."
    if judgement.format_of_figures:
        return f" Each {judgement.stored_as} output that has only bf16 values is judged as bf16."
    return (
        f" The output is {judgement.stored_as} but holds only bf16 values, so it is judged as bf16."
    )


def _cause(judgement: Judgement) -> str | None:
    cause = judgement.cause
    # A cause is left out if a finding with its id has been shown. For these two ids the finding and
    # the cause say different things, so both are shown.
    shown = {finding.id for finding in judgement.findings} - {Id.OVERFLOW, Id.CAST_INPUTS}
    if cause is None or cause.id in shown:
        return None
    if cause.id == Id.UNEXPLAINED:
        # Only a correct output is offered a tolerance, even one that fails the user's own.
        is_correct = judgement.passes_with.mixed is not None
        if judgement.verdict == "close" and judgement.is_comparison and not judgement.gate:
            return (
                "Two tensors cannot tell these errors from a small bug. `bf16 check` can, from the"
                " op and its inputs."
            )
        return (
            None if is_correct or judgement.verdict != "fail" else f"unexplained. {cause.message}"
        )
    if cause.id == Id.F32_FORMULA and judgement.gate and judgement.gate.floor_failures:
        # It is the tolerance that fails such an output, and not this noise.
        return None
    if cause.id == Id.F32_FORMULA and judgement.verdict == "close":
        # The noise of a correct kernel is no mistake that needs a name.
        return cause.message
    if judgement.mismatches <= 1 or judgement.headline:
        return f"{cause.id}. {cause.message}"
    share = percent(cause.explained)
    return f"{cause.id}, which explains {share} of the mismatches. {cause.message}"


def _offered_tolerance(judgement: Judgement) -> list[tuple[str, Cell]]:
    """A tolerance that the output passes, unless it is so loose that garbage would pass too."""
    mixed, typical = (
        judgement.passes_with.mixed,
        judgement.abs_error.rms / (judgement.rel_error.l2 or math.inf),
    )
    if (
        not mixed
        or not (judgement.mismatches or judgement.reason)
        or mixed.atol > thresholds.MAX_OFFERED_ATOL * typical
    ):
        return []
    if judgement.has_cast_inputs:
        # The figures are for the cast inputs, so it would not hold for the inputs as given.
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


def _lists_value_ranges(judgement: Judgement, count: int) -> bool:
    """Whether to list ranges of values. They say nothing of a fault by index, or one everywhere."""
    if (
        judgement.cause and judgement.cause.id in (Id.REGION, Id.LAYOUT)
    ) or judgement.failures > thresholds.NEARLY_ALL * count:
        return False
    return judgement.axis != "reference" or len(judgement.regions) == 1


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


def _error_lines(judgement: Judgement, count: int) -> list[str]:
    if not judgement.measured:
        return [counts_line(judgement)] if judgement.nonfinite_mismatches else []
    largest = f"max absolute {rough(judgement.abs_error.max)}"
    if judgement.ulp_error.max < thresholds.MAX_SHOWN_ULP:
        largest += f", max ULP {rough(judgement.ulp_error.max)}"
    if judgement.floor_ratio is not None:
        times = rough(judgement.floor_ratio)
        size = "about" if times == "1" else f"{times} times"
        largest = f"{size} the rounding error; {largest}"
    if judgement.measured < count and judgement.nonfinite_mismatches:
        largest += " where finite"
    return [largest, counts_line(judgement)]
