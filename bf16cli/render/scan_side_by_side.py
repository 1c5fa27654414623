"""The report of `scan` with several formats: what each costs, and which tensors suffer most."""

import math
from collections.abc import Mapping, Sequence

from bf16cli.formats.printing import rough
from bf16cli.records.common import Finding
from bf16cli.records.scan import Effect, ScanRecord
from bf16cli.render.errors import modes
from bf16cli.render.scan import (
    error_text,
    headline_error,
    lead_with_bad_scales,
    leaves_out_vectors,
    median_error,
    size_text,
    weights_of,
    why,
)
from bf16cli.render.screen import BAD, FAINT, Cell, Screen, styled
from bf16cli.text import counted, joined, listed, percent

Scans = Mapping[str, ScanRecord]
# Without a cause, the matrices of a trained model differ by about a tenth in their error.
_STANDS_OUT = 1.5


def _bits(report: ScanRecord) -> float:
    return report.total.bits_per_weight or 0


def _answer(reports: Scans) -> str:
    """The formats that no other beats in both size and error, smallest first."""
    first = next(iter(reports.values())).total
    if first.update_error is not None:
        wrong = [
            f"{percent(headline_error(r.total))} wrong in {name}" for name, r in reports.items()
        ]
        return f"The update is {joined(wrong)}."
    errors = {name: median_error(r) for name, r in reports.items() if r.total.rel_l2 != math.inf}
    best: list[str] = []
    for name in sorted(errors, key=lambda name: (round(_bits(reports[name]), 1), errors[name])):
        if not best or errors[name] < errors[best[-1]]:
            best.append(name)
    costs = [f"{_share(errors[name])} in {name} ({_bits(reports[name]):.3g} bits)" for name in best]
    beaten = [name for name in errors if name not in best]
    spoiled = [name for name in reports if name not in errors]
    whose = "The median tensor's" if first.tensors > 1 else "The"
    sentences = {
        f"{whose} relative L2 error is {joined(costs)}.": costs,
        f"{joined(beaten)} {'is' if len(beaten) == 1 else 'are'} no smaller and no better.": beaten,
        f"Values go out of range in {joined(spoiled)}.": spoiled,
    }
    return " ".join(sentence for sentence, names in sentences.items() if names)


def _share(error: float) -> str:
    return f"{100 * error:.3g}%"


def _out_of(total: Effect, key: str) -> int:
    return total.steps if key == "stuck" and total.steps else total.count


def _show_costs(screen: Screen, reports: Scans) -> None:
    totals = [report.total for report in reports.values()]
    shares = {"underflow": "to zero", "clipped": "clipped", "stuck": "stuck"}
    shares = {key: title for key, title in shares.items() if any(getattr(t, key) for t in totals)}
    has_update = totals[0].update_error is not None
    has_spread = totals[0].tensors > 1 and not has_update
    rows: list[list[Cell]] = []
    for name, report in reports.items():
        total, worst = report.total, max(row.rel_l2 or 0 for row in weights_of(report))
        spread = [rough(error) if worst else "" for error in (median_error(report), worst)]
        rows.append(
            [
                styled(name, "bold"),
                f"{_bits(report):.2f}",
                size_text(_bits(report) * total.count / 8),
                styled(error_text(total), BAD if total.rel_l2 == math.inf else "bold"),
                *spread * has_spread,
                *[rough(total.update_error or 0)] * has_update,
                *(percent((getattr(total, key) or 0) / _out_of(total, key)) for key in shares),
            ]
        )
    titles = ["format", "bits", "size", "rel L2", *["median", "worst"] * has_spread]
    screen.table([*titles, *["update"] * has_update, *shares.values()], rows)


def _show_worst(screen: Screen, reports: Scans, top: int) -> None:
    """Each format's worst in turn, and first those that have a cause."""
    has_update = any(report.total.update_error is not None for report in reports.values())
    lossy = {name: r for name, r in reports.items() if has_update or not r.total.exact}
    ranked = []
    for name, report in lossy.items():
        rows = sorted(weights_of(report), key=lambda row: (not row.cause, -headline_error(row)))
        ranked += [
            (not row.cause, place, -headline_error(row), name, row)
            for place, row in enumerate(rows)
        ]
    reasons: dict[str, str] = {}
    for *_, name, row in sorted(ranked, key=lambda entry: entry[:3]):
        reasons.setdefault(row.name, f"{why(row)} ({name})" * bool(row.cause))
    errors = [{row.name: headline_error(row) for row in r.tensors} for r in lossy.values()]
    table = [
        [tensor, *(rough(by_name[tensor]) for by_name in errors), reason]
        for tensor, reason in list(reasons.items())[:top]
    ]
    has_causes = any(reasons.values())
    screen.table(["suffers most", *lossy, "why" * has_causes], table, "l" + "r" * len(lossy) + "l")
    is_even = all(
        (row.rel_l2 or 0) < _STANDS_OUT * usual
        for report in lossy.values()
        for usual in [median_error(report)]
        for row in weights_of(report)
    )
    if table and is_even and not has_causes and not has_update:
        screen.gap()
        screen.paragraph("No tensor stands out, so keeping a few in bf16 would gain little.")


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
    findings = shared_findings({name: report.findings for name, report in reports.items()})
    findings = lead_with_bad_scales(screen, findings)
    screen.paragraph(_answer(reports), style="bold")
    screen.gap()
    _show_costs(screen, reports)
    screen.gap()
    if total.tensors > 1:
        _show_worst(screen, reports, top)
    screen.findings(findings)
    notes = ["Bits include the scales."] * any(report.total.blocks for report in reports.values())
    if any(map(leaves_out_vectors, reports.values())):
        notes.append(
            "For scaled formats, median, worst and the list leave out vectors, as quantisers do."
        )
    if skipped := [row.name for row in first.tensors if row.skipped]:
        notes.append(f"Skipped: {listed(skipped, max(top, 1))}.")
    screen.paragraph(" ".join(notes), style=FAINT)
