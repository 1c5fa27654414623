"""The report of `scan` in several formats: what each costs, and which tensors suffer most."""

import math
from collections.abc import Mapping

from bf16cli.commands.scan.ranking import (
    error_without_outliers,
    far_above_median,
    headline_error,
    leaves_out_vectors,
    median_error,
    ranked_tensors,
    worst_in_any_format,
)
from bf16cli.commands.scan.record import Effect, ScanRecord, TensorScan
from bf16cli.commands.scan.screen import (
    OF_THE_WEIGHTS,
    error_text,
    lead_with_warnings,
    tensor_count,
)
from bf16cli.formats.printing import brief, rough
from bf16cli.report.error_lines import modes
from bf16cli.report.finding_lines import merged_findings
from bf16cli.report.screen import BAD, FAINT, Column, Screen, styled
from bf16cli.text import counted, joined, listed, percent

Scans = Mapping[str, ScanRecord]
# With more formats than this, the table has space for only one word of a cause.
_MOST_FORMATS_WITH_DETAILS = 3
_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")


def _size_text(size: float) -> str:
    power = min(int(math.log2(max(size, 1))) // 10, len(_UNITS) - 1)
    return f"{rough(size / 1024**power) if power else math.ceil(size)} {_UNITS[power]}"


def _bits(total: Effect) -> float:
    return total.bits_per_weight or 0


def _share(total: Effect, field: str) -> str:
    """A count as a share of the values. With a tensor of steps, `stuck` is a share of those."""
    out_of = total.steps if field == "stuck" and total.steps else total.count
    return percent((getattr(total, field) or 0) / out_of)


def _update_summary(reports: Scans) -> str:
    first = next(iter(reports.values()))
    if first.total.update_error is not None:
        wrong = [f"{percent(headline_error(r.total))} wrong in {r.dtype}" for r in reports.values()]
        return f"The update is {joined(wrong)}."
    if not isinstance(first.update, float):
        return ""
    stuck = [f"{_share(r.total, 'stuck')} in {r.dtype}" for r in reports.values()]
    return f"Of the values, a step of {brief(first.update)} cannot move {joined(stuck)}."


def _cost(error: float, report: ScanRecord) -> str:
    return f"{rough(error)} in {report.dtype}"


def _worst_errors(reports: list[ScanRecord]) -> str:
    """Gives the errors that are far above their format's median."""
    worst = [(row, report) for report in reports if (row := far_above_median(report))]
    costs = [_cost(error_without_outliers(row), report) for row, report in worst]
    if not costs:
        return ""
    whose = "the worst tensor's" if reports[0].total.tensors > 1 else "it"
    if any(row.rel_l2_ordinary for row, _ in worst):
        return f"But a few large values hide the damage: on the others, {whose} is {joined(costs)}."
    return f"But {whose} is {joined(costs)}."


def _cast_summary(reports: Scans) -> str:
    finite = {name: report for name, report in reports.items() if report.total.rel_l2 != math.inf}
    lossy = [report for report in finite.values() if not report.total.exact]
    sentences = []
    if lossy:
        costs = [_cost(median_error(report), report) for report in lossy]
        whose = "The median tensor's" if lossy[0].total.tensors > 1 else "The"
        sentences.append(f"{whose} relative L2 error is {joined(costs)}.")
    if worst := _worst_errors(lossy):
        sentences.append(worst)
    if exact := [name for name, report in finite.items() if report.total.exact]:
        sentences.append(f"No value changes in {joined(exact)}.")
    if overflowing := [name for name in reports if name not in finite]:
        sentences.append(f"Values go out of range in {joined(overflowing)}.")
    return " ".join(sentences)


def _show_costs(screen: Screen, reports: Scans) -> None:
    totals = [report.total for report in reports.values()]
    errors = [styled(error_text(t), BAD if t.rel_l2 == math.inf else "bold") for t in totals]
    columns: list[Column] = [
        ("format", [styled(name, "bold") for name in reports]),
        ("bits", [f"{_bits(total):.2f}" for total in totals]),
        ("size", [_size_text(_bits(total) * total.count / 8) for total in totals]),
        ("rel L2", errors),
    ]
    if totals[0].update_error is not None:
        columns.append(("update", [rough(total.update_error or 0) for total in totals]))
    elif totals[0].tensors > 1:
        medians, worsts = [], []
        for report in reports.values():
            worst = max(row.rel_l2 or 0 for row in ranked_tensors(report))
            medians.append(rough(median_error(report)) if worst else "")
            worsts.append(rough(worst) if worst else "")
        columns += [("median", medians), ("worst", worsts)]
    for field, title in (("underflow", "to zero"), ("clipped", "clipped"), ("stuck", "stuck")):
        if any(getattr(total, field) for total in totals):
            columns.append((title, [_share(total, field) for total in totals]))
    screen.columns(columns)


def _cause_text(row: TensorScan, fmt_name: str, has_details: bool) -> str:
    if not row.cause:
        return ""
    details = {
        "overflow": f"{row.overflow + row.inf_to_nan:,} to NaN or inf",
        "outliers": f"outliers zero {percent((row.crushed or 0) / row.count)}",
        "underflow": f"{percent(row.underflow / row.count)} to zero",
        "clipping": "clipping",
    }
    return f"{details[row.cause] if has_details else row.cause} ({fmt_name})"


def _show_worst(screen: Screen, reports: Scans, top: int) -> None:
    has_update = any(report.total.update_error is not None for report in reports.values())
    lossy = {name: r for name, r in reports.items() if has_update or not r.total.exact}
    has_details = len(lossy) <= _MOST_FORMATS_WITH_DETAILS
    causes = {
        row.name: _cause_text(row, name, has_details) for row, name in worst_in_any_format(lossy)
    }
    tensors, has_causes = list(causes)[:top], any(causes.values())
    columns: list[Column] = [("suffers most", tensors)]
    for name, report in lossy.items():
        errors = {row.name: headline_error(row) for row in report.tensors}
        columns.append((name, [rough(errors[tensor]) for tensor in tensors]))
    if has_causes:
        columns.append(("why", [causes[tensor] for tensor in tensors]))
    screen.columns(columns, "l" + "r" * len(lossy) + "l")


def show_scan_side_by_side(screen: Screen, reports: Scans, top: int) -> None:
    first = next(iter(reports.values()))
    total = first.total
    values, stored = counted(total.count, "value"), f"{_size_text(first.stored_bytes)} as stored"
    screen.title("scan", tensor_count(first), values, stored, modes(first.rounding))
    screen.gap()
    if not total.count:
        screen.paragraph("There are no floating-point values to cast.")
        return
    findings = merged_findings({name: report.findings for name, report in reports.items()})
    findings = lead_with_warnings(screen, findings, reports.values())
    screen.paragraph(_update_summary(reports) or _cast_summary(reports), style="bold")
    screen.gap()
    _show_costs(screen, reports)
    screen.gap()
    if total.tensors > 1:
        _show_worst(screen, reports, top)
    screen.findings(findings)
    notes = []
    if total.tensors > 1:
        notes.append(OF_THE_WEIGHTS)
    if any(report.total.blocks for report in reports.values()):
        notes.append("Bits include the scales.")
    if any(map(leaves_out_vectors, reports.values())):
        notes.append("For scaled formats, median and worst leave out vectors, as quantisers do.")
    if skipped := [row.name for row in first.tensors if row.skipped]:
        notes.append(f"Skipped: {listed(skipped, max(top, 1))}.")
    screen.paragraph(" ".join(notes), style=FAINT)
