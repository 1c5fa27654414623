"""The report of `op` and `eval`."""

import math
from collections.abc import Sequence

from rich.text import Text

from bf16cli.commands.op.record import Alternative, OpRecord, Reduced
from bf16cli.formats.elements import find_format
from bf16cli.formats.printing import brief, rough
from bf16cli.report.error_lines import (
    bin_label,
    counts_line,
    gate_message,
    input_columns,
    modes,
    op_name,
    way,
)
from bf16cli.report.records import Bin, ElementError
from bf16cli.report.screen import FAINT, Cell, Column, Screen, badge, bar, faint, spark, styled
from bf16cli.report.step_table import show_steps
from bf16cli.text import counted, index_text, percent


def _change(reference: float, result: float) -> str:
    if result == reference or (math.isnan(result) and math.isnan(reference)):
        return "exact" if math.isfinite(result) else "as the reference"
    if not reference or not math.isfinite(result - reference):
        return ""
    change = 100 * (result - reference) / abs(reference)
    return f"{'+' if change > 0 else ''}{rough(change)}%"


def _alternatives(report: OpRecord) -> dict[str, Alternative]:
    """The other ways to compute it, by their labels on the screen."""
    others = report.alternatives or {}
    if not report.accumulator or "stepwise" not in others:
        return others
    # A reduction has a stepwise way only where PyTorch rounds some of its steps.
    labels = {"stepwise": "stepwise (PyTorch)", "f32 accumulator": "fused"}
    return {labels.get(label, label): other for label, other in others.items()}


def _show_one_number(screen: Screen, report: OpRecord, reduced: Reduced) -> None:
    reference = styled(brief(reduced.reference), "bold")
    if others := _alternatives(report):
        rows: list[list[Cell]] = [["f32 reference", reference, ""]]
        for label, other in others.items():
            result = other.results[0] if other.results else math.nan
            rows.append([label, styled(brief(result), "bold"), _change(reduced.reference, result)])
        screen.table((), rows)
        return
    what = f"{report.reduction} loss" if report.reduction and report.count > 1 else "result"
    screen.line(
        f"{what}    ",
        faint("f32 "),
        reference,
        faint(f"    {report.dtype} "),
        styled(brief(reduced.result, 7), "bold"),
        f"    {_change(reduced.reference, reduced.result)}",
    )


def _show_error(screen: Screen, report: OpRecord) -> None:
    total = report.measured + report.nonfinite_mismatches
    within = sum(part.count for part in report.histogram if part.high <= 1)
    worst = math.inf if report.nonfinite_mismatches else report.ulp_error.max
    screen.line(
        faint("relative L2 error "),
        styled(rough(report.rel_error.l2) if total else "undefined", "bold"),
        faint("    within 1 ULP "),
        styled(percent(within / total) if total else "none", "bold"),
        faint("    worst "),
        styled(f"{rough(worst)} ULP", "bold"),
    )
    screen.findings(report.findings)
    rows = [
        (
            label,
            *map(rough, (o.rel_error.l2, o.abs_error.max, o.ulp_error.max, o.nonfinite_mismatches)),
        )
        for label, o in _alternatives(report).items()
    ]
    title = f"on {report.compared:,} results" if report.compared else ""
    screen.table((title, "relative L2", "max absolute", "max ULP", "NaN or inf"), rows)


def _show_elements(screen: Screen, report: OpRecord, elements: Sequence[ElementError]) -> None:
    """Either all of `report.elements`, or the worst of many."""
    is_all = elements is report.elements
    columns: list[Column] = [
        ("index" if is_all else "worst", [index_text(e.index) for e in elements]),
        *input_columns(report, elements),
        ("f32", [brief(e.reference) for e in elements]),
    ]
    if is_all and report.alternatives:
        for label, other in _alternatives(report).items():
            results = [brief(value, 7) for value in other.results or ()]
            columns.append((label.replace("accumulator", "acc."), results))
    else:
        columns.append((report.dtype, [brief(e.result) for e in elements]))
        if is_all:
            columns.append(("bits", [e.bits for e in elements]))
        columns.append(("error", [rough(e.abs_error) for e in elements]))
        columns.append(("ULP", [rough(e.ulp_error) for e in elements]))
    screen.columns(columns)


def _short_count(count: int) -> str:
    if count < 100_000:
        return f"{count:,}"
    return f"{count / 1e3:.0f}k" if count < 10_000_000 else f"{count / 1e6:.0f}M"


def _show_histogram(screen: Screen, bins: Sequence[Bin]) -> None:
    most = max(part.count for part in bins)
    cells = [
        Text.assemble(spark(part.count, most), " " if part.count else "", _short_count(part.count))
        for part in bins
    ]
    screen.table(["ULP error", *map(bin_label, bins)], [["elements", *cells]])


def _show_statistics(screen: Screen, report: OpRecord) -> None:
    """The errors and the budget are two tables of three rows, which share their lines."""
    errors = {"absolute": report.abs_error, "relative": report.rel_error, "ULP": report.ulp_error}
    rows: list[list[Cell]] = [
        [kind, *map(rough, (e.max, e.mean, e.rms)), f"    {source}", bar(share), percent(share)]
        for (kind, e), (source, share) in zip(
            errors.items(), vars(report.budget).items(), strict=True
        )
    ]
    title = "finite error" if report.nonfinite_mismatches else "error"
    screen.table((title, "max", "mean", "rms", "    comes from", "", ""), rows, "lrrrllr")
    screen.paragraph(counts_line(report), style=FAINT)
    screen.gap()
    _show_histogram(screen, report.histogram)
    screen.gap()
    if worst := [element for element in report.worst if element.ulp_error]:
        _show_elements(screen, report, worst)


def op_title(report: OpRecord) -> str:
    """For a plot."""
    if not find_format(report.dtype):
        return f"{op_name(report)} · inputs cast to {report.dtype} · the result and the ULP are f32"
    return f"{op_name(report)} · {way(report)}"


def show_op(screen: Screen, report: OpRecord) -> None:
    screen.title(
        op_name(report),
        counted(report.count, "element") if report.count > 1 else "",
        way(report),
        modes(report.rounding, report.ftz),
        f"{report.accumulator} accumulator" if report.accumulator and not report.reduced else "",
    )
    screen.gap()
    results = math.prod(report.result_shape)
    if report.gate:
        screen.paragraph(gate_message(report.gate, results), badge(report.gate.passed))
        screen.gap()
    if report.reduced:
        _show_one_number(screen, report, report.reduced)
        screen.findings(report.findings)
    else:
        _show_error(screen, report)
    screen.gap()
    is_all_shown = report.reduced and results == 1 and report.alternatives
    if report.elements and not is_all_shown:
        _show_elements(screen, report, report.elements)
        screen.gap()
    if report.steps is not None:
        show_steps(screen, report, report)
        screen.gap()
    if not report.elements and report.measured:
        _show_statistics(screen, report)
