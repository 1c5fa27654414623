"""The report of `op` and `eval`."""

import math
from collections.abc import Mapping, Sequence

from bf16cli.formats.printing import brief, rough
from bf16cli.records.common import ElementError
from bf16cli.records.op import Alternative, OpRecord
from bf16cli.render.errors import (
    counts_line,
    error_rows,
    gate_message,
    input_cells,
    modes,
    op_name,
    show_histogram,
    way,
)
from bf16cli.render.screen import BAD, FAINT, GOOD, Cell, Screen, bar, faint, styled
from bf16cli.render.steps import show_steps
from bf16cli.text import counted, index_text, percent


def _change(reference: float, result: float) -> str:
    if result == reference or (math.isnan(result) and math.isnan(reference)):
        return "exact" if math.isfinite(result) else "as the reference"
    if not reference or not math.isfinite(result - reference):
        return ""
    change = 100 * (result - reference) / abs(reference)
    return f"{'+' if change > 0 else ''}{rough(change)}%"


def _way_label(label: str, report: OpRecord) -> str:
    """Beside PyTorch's partly rounded form, the f32 accumulator's is the fused one."""
    if not report.accumulator or "stepwise" not in (report.alternatives or ()):
        return label
    return {"stepwise": "stepwise (PyTorch)", "f32 accumulator": "fused"}.get(label, label)


def _show_answer(screen: Screen, report: OpRecord) -> None:
    reduced = report.reduced
    others = {
        _way_label(label, report): other for label, other in (report.alternatives or {}).items()
    }
    if reduced and others:
        results = {label: (other.results or [math.nan])[0] for label, other in others.items()}
        rows = [
            (label, styled(brief(v), "bold"), _change(reduced.reference, v))
            for label, v in results.items()
        ]
        screen.table(
            (), [("f32 reference", styled(brief(reduced.reference), "bold"), ""), *rows], "lr"
        )
    elif reduced:
        what = f"{report.reduction} loss" if report.reduction and report.count > 1 else "result"
        screen.line(
            f"{what}    ",
            faint("f32 "),
            styled(brief(reduced.reference), "bold"),
            faint(f"    {report.dtype} "),
            styled(brief(reduced.result, 7), "bold"),
            f"    {_change(reduced.reference, reduced.result)}".rstrip(),
        )
    elif not report.elements:
        total = report.measured + report.nonfinite_mismatches
        within = sum(part.count for part in report.histogram if part.high <= 1)
        screen.line(
            faint("relative L2 error "),
            styled(rough(report.rel_error.l2) if total else "undefined", "bold"),
            faint("    within 1 ULP "),
            styled(percent(within / total) if total else "none", "bold"),
            faint("    worst "),
            styled(
                f"{rough(math.inf if report.nonfinite_mismatches else report.ulp_error.max)} ULP",
                "bold",
            ),
        )
        if others:
            screen.gap()
            _show_alternatives(screen, others, report.compared)


def _show_alternatives(
    screen: Screen, others: Mapping[str, Alternative], compared: int | None
) -> None:
    rows = [
        (
            label,
            *map(rough, (o.rel_error.l2, o.abs_error.max, o.ulp_error.max, o.nonfinite_mismatches)),
        )
        for label, o in others.items()
    ]
    title = f"on {compared:,} results" if compared else ""
    screen.table((title, "relative L2", "max absolute", "max ULP", "NaN or inf"), rows)


def _show_elements(
    screen: Screen, report: OpRecord, elements: Sequence[ElementError], heading: str
) -> None:
    names = report.input_names[: len(elements[0].inputs)]
    header = [heading, *input_cells(report, names), "f32"]
    rows = [
        [index_text(e.index), *input_cells(report, [*map(brief, e.inputs)]), brief(e.reference)]
        for e in elements
    ]
    if report.alternatives and elements is report.elements:
        for label, other in report.alternatives.items():
            header.append(_way_label(label, report).replace("accumulator", "acc."))
            for row, value in zip(rows, other.results or (), strict=True):
                row.append(brief(value, 7))
    else:
        header += [report.dtype, *["bits"] * (elements is report.elements), "error", "ULP"]
        for row, e in zip(rows, elements, strict=True):
            row += [
                brief(e.result),
                *[e.bits] * (elements is report.elements),
                rough(e.abs_error),
                rough(e.ulp_error),
            ]
    screen.table(header, rows)


def _show_statistics(screen: Screen, report: OpRecord) -> None:
    budget = report.budget
    shares = {"inputs": budget.inputs, "arithmetic": budget.arithmetic, "output": budget.output}
    rows: list[list[Cell]] = [
        [*row, f"    {name}", bar(share), percent(share)]
        for row, (name, share) in zip(error_rows(report), shares.items(), strict=True)
    ]
    title = "finite error" if report.nonfinite_mismatches else "error"
    screen.table((title, "max", "mean", "rms", "    comes from", "", ""), rows, "lrrrllr")
    screen.paragraph(counts_line(report), style=FAINT)
    screen.gap()
    show_histogram(screen, report.histogram)
    screen.gap()
    if worst := [element for element in report.worst if element.ulp_error]:
        _show_elements(screen, report, worst, "worst")


def op_title(report: OpRecord) -> str:
    return f"{op_name(report)} · {way(report)}"


def show_op(screen: Screen, report: OpRecord) -> None:
    accumulator = (
        f"{report.accumulator} accumulator" if report.accumulator and not report.reduced else ""
    )
    count = counted(report.count, "element") if report.count > 1 else ""
    screen.title(
        op_name(report), count, way(report), modes(report.rounding, report.ftz), accumulator
    )
    screen.gap()
    if report.gate:
        badge = styled("PASS  ", GOOD) if report.gate.passed else styled("FAIL  ", BAD)
        screen.paragraph(gate_message(report.gate, math.prod(report.result_shape)), badge)
    screen.gap()
    _show_answer(screen, report)
    is_one_number = report.reduced and math.prod(report.result_shape) == 1
    screen.findings(report.findings)
    if report.elements and not (is_one_number and report.alternatives):
        _show_elements(screen, report, report.elements, "index")
        screen.gap()
    if report.steps is not None:
        show_steps(screen, report, report)
        screen.gap()
    if not report.elements and report.measured:
        _show_statistics(screen, report)
