"""The findings that a screen does not simply list."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from bf16cli.report.ids import Id
from bf16cli.report.records import Finding
from bf16cli.report.screen import BAD, Screen
from bf16cli.text import listed


def lead_with_bad_scales(screen: Screen, findings: Sequence[Finding]) -> list[Finding]:
    """They come first, as no figure of a ruined checkpoint means much. Returns the others."""
    for finding in findings:
        if finding.id == Id.BAD_SCALE:
            screen.paragraph(finding.message, style=BAD)
            screen.gap()
    return [finding for finding in findings if finding.id != Id.BAD_SCALE]


def merged_findings(by_format: Mapping[str, Sequence[Finding]]) -> list[Finding]:
    """Each finding once, after the names of its formats unless all formats have it."""
    formats_of: dict[Finding, list[str]] = {}
    for name, findings in by_format.items():
        for finding in findings:
            formats_of.setdefault(finding, []).append(name)
    return [
        finding
        if len(names) == len(by_format)
        else replace(finding, message=f"{listed(names)}: {finding.message}")
        for finding, names in formats_of.items()
    ]
