"""The report of `op` in several formats, or in a scaled one, whose ULP would say nothing."""

import math
from collections.abc import Mapping

from bf16cli.commands.op.record import OpRecord
from bf16cli.formats.elements import find_format
from bf16cli.formats.printing import brief, rough
from bf16cli.report.error_lines import gate_message, modes, op_name
from bf16cli.report.finding_lines import merged_findings
from bf16cli.report.screen import Cell, Screen, badge, styled
from bf16cli.text import counted, index_text, joined


def _row(report: OpRecord) -> list[Cell]:
    return [
        styled(report.dtype, "bold"),
        *([brief(report.reduced.result)] if report.reduced else []),
        *map(rough, (report.rel_error.l2, report.abs_error.max, report.abs_error.mean)),
        rough(report.ulp_error.max) if find_format(report.dtype) else "",
        f"{report.nonfinite_mismatches:,}",
        f"{report.new_zero:,}",
    ]


def show_op_side_by_side(screen: Screen, reports: Mapping[str, OpRecord]) -> None:
    first, *others = reports.values()
    count = counted(first.count, "element") if first.count > 1 else ""
    screen.title(op_name(first), count, ", ".join(reports), modes(first.rounding, first.ftz))
    screen.gap()
    ranked = sorted(reports.values(), key=lambda report: report.rel_error.l2)
    errors = [f"{rough(report.rel_error.l2)} in {report.dtype}" for report in ranked]
    screen.paragraph(f"The relative L2 error is {joined(errors)}.", style="bold")
    for name, report in reports.items():
        if report.gate:
            message = gate_message(report.gate, math.prod(report.result_shape))
            screen.paragraph(f"{name}: {message}", badge(report.gate.passed))
    screen.gap()
    ulp_title = "max ULP" if any(map(find_format, reports)) else ""
    titles = ["rel L2", "max abs", "mean abs", ulp_title, "NaN or inf", "to zero"]
    rows = [_row(report) for report in reports.values()]
    if first.reduced:
        rows.insert(0, ["reference", brief(first.reduced.reference), *("" for _ in titles)])
        titles.insert(0, "result")
    screen.table(["format", *titles], rows)
    screen.findings(merged_findings({name: report.findings for name, report in reports.items()}))
    if not others:
        worst = [
            [index_text(e.index), brief(e.reference), brief(e.result), rough(e.abs_error)]
            for e in first.worst
            if e.ulp_error and e.index
        ]
        screen.table(["worst, relatively", "f32", first.dtype, "error"], worst)
