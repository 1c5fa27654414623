"""The report of `check` and `compare`."""

import math

from rich.text import Text

from bf16cli.formats.printing import brief, rough
from bf16cli.records.common import Subject
from bf16cli.records.verdict import Cause, CheckRecord, Judgement, Region
from bf16cli.render.errors import counts_line, gate_message, input_cells, modes, op_name, way
from bf16cli.render.screen import BAD, FAINT, GOOD, Cell, Screen, styled
from bf16cli.render.steps import show_steps
from bf16cli.text import counted, index_text, percent


def _badge(verdict: str) -> Text:
    return styled(verdict.upper() + "  ", BAD if verdict == "fail" else GOOD)


def _failures(j: Judgement, count: int) -> str:
    unbounded = j.nonfinite_mismatches
    kinds = {
        f"beyond one step (up to {j.max_steps:,})": j.failures - unbounded,
        "NaN or inf on one side only": unbounded,
    }
    parts = [
        f"{n:,} of {count:,} {'is' if n == 1 else 'are'} {kind}" for kind, n in kinds.items() if n
    ]
    return ", and ".join(parts) + "."


def _summary(j: Judgement, count: int) -> str:
    if j.verdict == "exact":
        return (
            "Every element has the expected value." if count > 1 else "It has the expected value."
        )
    differ = f"{j.mismatches:,} of {count:,} {'differs' if j.mismatches == 1 else 'differ'}"
    side = "toward" if j.toward_zero > j.away_from_zero else "away from"
    moved = max(j.toward_zero, j.away_from_zero)
    bias = f"{differ}, {'all' if moved == j.mismatches else f'{moved:,} of them'} {side} zero."
    if j.failures:
        is_mostly_bias = j.one_sided and j.mismatches > 2 * j.failures
        return f"{bias} " * is_mostly_bias + _failures(j, count)
    if j.one_sided:
        return f"{bias} Such a bias passes tolerance tests, yet adds up."
    if j.forgiven:
        return f"{differ}: by one step, or in {j.forgiven:,} by a tiny amount where a sum cancels."
    return f"{differ} by one step, with no sign of a bias."


def _cause(cause: Cause, verdict: str) -> str:
    if cause.id == "unexplained":
        is_normal = " Sound kernels differ like this too." if verdict == "close" else ""
        return f"unexplained. {cause.message}{is_normal}"
    return (
        f"{cause.id}, which explains {percent(cause.explained)} of the mismatches. {cause.message}"
    )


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
    instance = f"{at} it is {example.result:.4g}, not {example.reference:.4g}"
    return f"{where}: {region.count:,} fail{'s' * (region.count == 1)}{size};{instance}"


def show_judgement(screen: Screen, j: Judgement, count: int, summary: str | None = None) -> None:
    sentences = [summary or (gate_message(j.gate, count) if j.gate else _summary(j, count))]
    if j.cause and j.cause.usual_in and j.verdict == "fail":
        sentences.insert(0, f"This is the usual behaviour of {j.cause.usual_in}.")
    if summary and j.gate:
        sentences.append(gate_message(j.gate, count))
    screen.paragraph(" ".join(sentences), _badge(j.verdict))
    screen.findings(j.findings)
    errors, passes = j, j.passes_with
    floor = "" if j.floor_ratio is None else f"{j.floor_ratio:.2f} times the floor; "
    largest = f"max absolute {rough(errors.abs_error.max)}, max ULP {rough(errors.ulp_error.max)}"
    facts: list[tuple[str, Cell] | None] = [
        ("cause", _cause(j.cause, j.verdict)) if j.cause else None
    ]
    facts += [("" if n else "where", _region(region, j.axis)) for n, region in enumerate(j.regions)]
    if j.axis != "reference":
        facts += [("wrong sign", _region(region, j.axis)) for region in j.wrong_sign[:1]]
    facts.append(
        (
            "error",
            floor + largest,
        )
    )
    facts.append(("", counts_line(errors)))
    if passes.mixed and (j.mismatches or j.verdict == "fail"):
        rtol, atol = passes.mixed.rtol, passes.mixed.atol
        facts += [
            ("passes", f"`atol={passes.atol:g}`, or `max_ulp={passes.max_ulp:g}`"),
            ("", f"or `rtol={rtol:g}` `atol={atol:g}`"),
            ("", styled(f"torch.testing.assert_close(got, want, rtol={rtol:g}, atol={atol:g})")),
        ]
    screen.facts(facts)
    screen.gap()


def _show_worst(screen: Screen, j: Judgement, subject: Subject) -> None:
    worst = [e for e in j.worst if e.bits != e.expected_bits or (j.gate and not j.gate.passed)]
    for heading, elements in (("worst", worst),):
        if elements:
            header = [
                heading,
                *input_cells(subject, subject.input_names[: len(elements[0].inputs)])[:2],
                "reference",
                "expected",
                "",
                "got",
                "",
            ]
            rows: list[list[Cell]] = [
                [
                    index_text(e.index),
                    *input_cells(subject, [*map(brief, e.inputs)])[:2],
                    f"{e.reference:.5g}",
                    f"{e.expected:.5g}",
                    styled(e.expected_bits, FAINT),
                    f"{e.result:.5g}",
                    styled(e.bits, FAINT),
                ]
                for e in elements
            ]
            screen.table(header, rows)
            screen.gap()


def check_title(subject: Subject) -> str:
    return f"check {op_name(subject)}" if subject.input_names else "compare"


def show_check(screen: Screen, report: CheckRecord) -> None:
    subject = report
    count = math.prod(subject.result_shape)
    screen.title(
        check_title(subject),
        counted(count, "element"),
        f"against {way(subject)}",
        modes(subject.rounding, subject.ftz),
    )
    screen.gap()
    show_judgement(screen, report, count)
    _show_worst(screen, report, subject)
    if report.steps is not None:
        show_steps(screen, report, subject)
