"""The report of `op` in several formats, or in a scaled one, whose ULP would say nothing."""

import math
from collections.abc import Mapping

from bf16cli.formats.elements import find_format
from bf16cli.formats.printing import brief, rough
from bf16cli.records.op import OpRecord
from bf16cli.render.errors import gate_message, modes, op_name
from bf16cli.render.scan_side_by_side import shared_findings
from bf16cli.render.screen import BAD, GOOD, Cell, Screen, styled
from bf16cli.text import counted, index_text, joined


def show_ops(screen: Screen, reports: Mapping[str, OpRecord]) -> None:
    first, *others = reports.values()
    count = counted(first.count, "element") if first.count > 1 else ""
    screen.title(op_name(first), count, ", ".join(reports), modes(first.rounding, first.ftz))
    screen.gap()
    ranked = sorted(reports.values(), key=lambda report: report.rel_error.l2)
    errors = [f"{rough(report.rel_error.l2)} in {report.dtype}" for report in ranked]
    screen.paragraph(f"The relative L2 error is {joined(errors)}.", style="bold")
    for name, report in reports.items():
        if report.gate:
            badge = styled("PASS  ", GOOD) if report.gate.passed else styled("FAIL  ", BAD)
            message = gate_message(report.gate, math.prod(report.result_shape))
            screen.paragraph(f"{name}: {message}", badge)
    screen.gap()
    rows: list[list[Cell]] = [
        [
            styled(name, "bold"),
            *([brief(r.reduced.result)] if r.reduced else []),
            *map(rough, (r.rel_error.l2, r.abs_error.max, r.abs_error.mean)),
            rough(r.ulp_error.max) if find_format(name) else "",
            f"{r.nonfinite_mismatches:,}",
            f"{r.new_zero:,}",
        ]
        for name, r in reports.items()
    ]
    has_ulp = any(map(find_format, reports))
    titles = ["rel L2", "max abs", "mean abs", "max ULP" * has_ulp, "NaN or inf", "to zero"]
    if first.reduced:
        rows.insert(0, ["reference", brief(first.reduced.reference), *[""] * len(titles)])
    screen.table(["format", *["result"] * bool(first.reduced), *titles], rows)
    screen.findings(shared_findings({name: report.findings for name, report in reports.items()}))
    if not others:
        worst = [
            [index_text(e.index), brief(e.reference), brief(e.result), rough(e.abs_error)]
            for e in first.worst
            if e.ulp_error and e.index
        ]
        screen.table(["worst, relatively", "f32", first.dtype, "error"], worst)
