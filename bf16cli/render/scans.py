"""The report of `scan` with several formats: what each costs, and which tensors suffer most."""

import math
from collections.abc import Mapping, Sequence
from statistics import median

from bf16cli.formats.printing import rough
from bf16cli.records.common import Finding
from bf16cli.records.scan import Effect, ScanRecord
from bf16cli.render.errors import modes
from bf16cli.render.scan import error_text, leaves_out_vectors, size_text, weights_of, why
from bf16cli.render.screen import BAD, FAINT, Cell, Screen, styled
from bf16cli.text import counted, joined, listed, percent

Scans = Mapping[str, ScanRecord]
# Without a cause, the matrices of a trained model differ by about a tenth in their error.
_STANDS_OUT = 1.5


def _bits(report: ScanRecord) -> float:
    return report.total.bits_per_weight or 0


def _error(effect: Effect) -> float:
    return (effect.rel_l2 if effect.update_error is None else effect.update_error) or 0


def _answer(reports: Scans) -> str:
    """The formats that no other beats in both size and error, smallest first."""
    best: list[ScanRecord] = []
    for report in sorted(reports.values(), key=lambda r: (round(_bits(r), 1), _error(r.total))):
        if _error(report.total) < (_error(best[-1].total) if best else math.inf):
            best.append(report)
    if not best:
        return "Some values become NaN or inf in every one of these formats."
    if best[0].total.update_error is not None:
        wrong = [f"{percent(_error(r.total))} wrong in {name}" for name, r in reports.items()]
        return f"The update is {joined(wrong)}."
    costs = [f"{percent(_error(r.total))} in {r.dtype} ({_bits(r):.3g} bits)" for r in best]
    beaten = [name for name, report in reports.items() if not any(report is r for r in best)]
    gains = f" {joined(beaten)} {'is' if len(beaten) == 1 else 'are'} no smaller and no better."
    return f"The relative L2 error is {joined(costs)}.{gains * bool(beaten)}"


def _show_costs(screen: Screen, reports: Scans) -> None:
    totals = [report.total for report in reports.values()]
    shares = {
        "overflow": "overflow",
        "underflow": "to zero",
        "clipped": "clipped",
        "stuck": "stuck",
    }
    shares = {key: title for key, title in shares.items() if any(getattr(t, key) for t in totals)}
    is_several, has_update = totals[0].tensors > 1, totals[0].update_error is not None
    rows: list[list[Cell]] = []
    for name, report in reports.items():
        total, errors = report.total, [row.rel_l2 or 0 for row in weights_of(report)]
        spread = [rough(error) if error else "" for error in (median(errors), max(errors))]
        rows.append(
            [
                styled(name, "bold"),
                f"{_bits(report):.2f}",
                size_text(_bits(report) * total.count / 8),
                styled(error_text(total), BAD if total.overflow else "bold"),
                *spread * is_several,
                *([rough(total.update_error or 0)] if has_update else []),
                *(percent((getattr(total, key) or 0) / total.count) for key in shares),
            ]
        )
    titles = ["format", "bits", "size", "rel L2", *["median", "worst"] * is_several]
    screen.table([*titles, *["update"] * has_update, *shares.values()], rows)


def _show_worst(screen: Screen, reports: Scans, top: int) -> None:
    """First those that have a cause; then by their error over that of the median tensor."""
    lossy = {name: report for name, report in reports.items() if not report.total.exact}
    rows = {name: {row.name: row for row in report.tensors} for name, report in lossy.items()}
    ranks: dict[str, tuple[bool, float, str]] = {}
    for name, report in lossy.items():
        weights = weights_of(report)
        usual = median(_error(row) for row in weights) or _error(report.total)
        for row in weights:
            excess = _error(row) / usual if 0 < usual < math.inf else _error(row)
            ranks[row.name] = max(
                ranks.get(row.name, (False, 0, name)), (bool(row.cause), excess, name)
            )
    worst = sorted(ranks, key=ranks.__getitem__, reverse=True)[:top]
    table: list[list[Cell]] = []
    for tensor in worst:
        fmt = ranks[tensor][2]
        errors = [rough(_error(by_name[tensor])) for by_name in rows.values()]
        reason = why(rows[fmt][tensor])
        table.append([tensor, *errors, f"{reason} ({fmt})" if reason else ""])
    has_causes = any(row[-1] for row in table)
    screen.table(["suffers most", *lossy, "why" * has_causes], table, "l" + "r" * len(lossy) + "l")
    if worst and not has_causes and (excess := ranks[worst[0]][1]) < _STANDS_OUT:
        screen.paragraph(
            f"No tensor stands out: the worst has {excess:.2f} times the median error. This is"
            " plain rounding, which only more bits or finer blocks reduce."
        )


def shared_findings(reports: Mapping[str, Sequence[Finding]]) -> Sequence[Finding]:
    """Each with the names of its formats, unless all of them have it."""
    said: dict[Finding, list[str]] = {}
    for name, findings in reports.items():
        for finding in findings:
            said.setdefault(finding, []).append(name)
    return [
        f if len(names) == len(reports) else Finding(f.id, f.count, f"{listed(names)}: {f.message}")
        for f, names in said.items()
    ]


def show_scans(screen: Screen, reports: Scans, top: int) -> None:
    first = next(iter(reports.values()))
    total = first.total
    tensors = counted(total.tensors, "tensor") if len(first.tensors) > 1 else ""
    stored = f"{size_text(first.stored_bytes)} as stored"
    screen.title("scan", tensors, counted(total.count, "value"), stored, modes(first.rounding))
    screen.gap()
    if not total.count:
        screen.paragraph("There are no floating-point values to cast.")
        return
    screen.paragraph(_answer(reports), style="bold")
    screen.gap()
    _show_costs(screen, reports)
    screen.gap()
    if total.tensors > 1:
        _show_worst(screen, reports, top)
    screen.findings(shared_findings({name: r.findings for name, r in reports.items()}))
    notes = ["Bits include the scales."] * any(report.total.blocks for report in reports.values())
    if any(map(leaves_out_vectors, reports.values())):
        notes.append("Median, worst and the list leave out vectors, as quantisers do.")
    if skipped := [row.name for row in first.tensors if row.skipped]:
        notes.append(f"Skipped: {listed(skipped, max(top, 1))}.")
    screen.paragraph(" ".join(notes), style=FAINT)
