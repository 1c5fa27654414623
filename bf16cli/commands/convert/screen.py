"""The report of `convert`."""

from bf16cli.commands.convert.record import ConversionRecord
from bf16cli.commands.scan.screen import cast_summary, lead_with_warnings, tensor_count
from bf16cli.report.error_lines import modes
from bf16cli.report.ids import Id
from bf16cli.report.screen import Screen
from bf16cli.text import counted, listed

# These say that the file may not hold what was meant. The summary covers the other findings.
_SHOWN_FINDINGS = (
    Id.BAD_SCALE,
    Id.MISSING_SCALE,
    Id.FLATTERED,
    Id.INTEGERS_COLLIDE,
    Id.WHOLE_NUMBERS,
)


def show_conversion(screen: Screen, report: ConversionRecord) -> None:
    values = f"{counted(report.total.count, 'value')} in {report.dtype}"
    screen.title(f"wrote {report.output}", tensor_count(report), values, modes(report.rounding))
    shown = [finding for finding in report.findings if finding.id in _SHOWN_FINDINGS]
    findings = lead_with_warnings(screen, shown, [report])
    summary, _ = cast_summary(report)
    screen.paragraph(summary)
    if report.dequantised:
        screen.paragraph(f"Dequantised: {counted(report.dequantised, 'tensor')}.")
    others = {
        "Copied unchanged": [f"{row.name} ({row.dtype})" for row in report.tensors if row.skipped],
        "Kept as text in the metadata": report.metadata,
        "Carried over": report.copied,
        "Left out": report.left_out,
    }
    for label, names in others.items():
        if names:
            screen.paragraph(f"{label}: {listed(names)}.")
    screen.findings(findings)
