"""The reports of `trace` in scaled formats."""

from collections.abc import Callable, Sequence
from typing import cast

from bf16cli.commands.trace.gate import with_gate
from bf16cli.commands.trace.options import TraceSettings
from bf16cli.commands.trace.quantising.plan import Plan
from bf16cli.commands.trace.quantising.plot import quantised_figure
from bf16cli.commands.trace.quantising.record import QuantisedRecord
from bf16cli.commands.trace.quantising.screen import show_quantised
from bf16cli.commands.trace.watching.outcome import Outcome, record_of
from bf16cli.report.base import Report
from bf16cli.report.screen import Screen
from bf16cli.report.side_by_side import SideBySide
from bf16cli.reporter import Reporter
from bf16cli.session import Session


class QuantisedReport(Report, QuantisedRecord):
    """What one format costs. See `error`, `bits_per_weight`, `top1_flips`, `modules`, `remedy`."""

    _top: int

    @property
    def passed(self) -> bool:
        return not self.has_fault and (self.gate is None or self.gate.passed)

    def draw(self, screen: Screen) -> None:
        show_quantised(screen, [self], self._top)


class QuantisedReports(SideBySide[QuantisedReport]):
    """A report for each format, in `formats`."""

    _top: int

    def draw(self, screen: Screen) -> None:
        show_quantised(screen, list(self.formats.values()), self._top)


def records_of(
    subject: str,
    outcomes: Sequence[Outcome],
    early_end: str | None,
    picked: int | None,
    reporter: Reporter,
) -> list[QuantisedRecord]:
    """As `record_of`, for the outcome of each format."""
    records = (record_of(subject, outcome, early_end, picked, reporter) for outcome in outcomes)
    return cast(list[QuantisedRecord], list(records))


def report_on_formats(
    find: Callable[[Plan], Sequence[QuantisedRecord]], session: Session[TraceSettings]
) -> QuantisedReport | QuantisedReports:
    """Has `find` make a record for each format, and then applies `max_error` and plots."""
    plan = Plan.of(session.settings)
    records = [with_gate(record, plan.max_error) for record in find(plan)]
    session.save_plot(lambda: quantised_figure(records))
    extras = {"notes": session.reporter.notes, "_top": session.top}
    reports = {record.dtype: QuantisedReport.of(record, **extras) for record in records}
    if session.is_side_by_side:
        return QuantisedReports.beside(reports, **extras)
    return reports[records[0].dtype]
