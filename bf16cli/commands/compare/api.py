"""`compare`: a tensor or a checkpoint against what it should be."""

from dataclasses import replace
from typing import TYPE_CHECKING, Unpack

from bf16cli.commands.check.api import CheckReport, open_output, reported, save_plot
from bf16cli.commands.check.record import CheckRecord
from bf16cli.commands.compare.comparison import Comparison
from bf16cli.commands.compare.options import CompareKeywords, CompareSettings
from bf16cli.commands.compare.record import CheckpointRecord
from bf16cli.commands.compare.run import run_compare
from bf16cli.files.objects import read_alike
from bf16cli.options.keywords import Data
from bf16cli.report.base import Report
from bf16cli.session import open_session

if TYPE_CHECKING:
    from bf16cli.report.screen import Screen


class CheckpointReport(Report, CheckpointRecord):
    """The verdict on a checkpoint, with one for each of its `tensors`.

    The worst comes first, except that with a baseline they keep the order of their saving.
    """

    _top: int

    @property
    def passed(self) -> bool:
        return self.verdict != "fail"

    def draw(self, screen: "Screen") -> None:
        from bf16cli.commands.compare.screen import show_checkpoints

        show_checkpoints(screen, self, self._top)


def judge_pair(
    got: Data, reference: Data, options: CompareKeywords, wants_equal_shapes: bool
) -> CheckReport | CheckpointReport:
    with open_session(settings := CompareSettings.parse(options)) as session:
        session.inputs.options = replace(session.inputs.options, is_compared=True)
        got, reference, baseline = read_alike(got, reference, settings.baseline)
        judged, wanted = open_output(got, session), session.source("reference", reference)
        trusted = None if baseline is None else session.source("baseline", baseline)
        report_options = replace(
            session.report_options(),
            is_strict=settings.strict,
            has_max_error=settings.max_error is not None,
            allowed=settings.allow,
            wants_equal_shapes=wants_equal_shapes,
        )
        record = run_compare(Comparison(judged, wanted, trusted, report_options, session))
        if isinstance(record, CheckRecord):
            return reported(record, session)
        if (record.is_dump or record.quantised) and settings.plot is not None:
            from bf16cli.commands.compare.plot import layer_figure, quantised_figure

            figure = layer_figure if record.is_dump else quantised_figure
            session.save_plot(lambda: figure(record))
        else:
            save_plot(record, session)
        return CheckpointReport.of(record, notes=session.reporter.notes, _top=session.top)


def compare(
    got: Data, reference: Data, **options: Unpack[CompareKeywords]
) -> CheckReport | CheckpointReport:
    """How far apart are two tensors, or two checkpoints?

    `got` is judged against `reference` rounded to the format, so give the widest reference that
    you have. Mappings pair by name. Quantised weights fail where they are further from
    the original than their format explains.

    >>> compare([3.140625], [3.14]).verdict
    'exact'
    """
    return judge_pair(got, reference, options, wants_equal_shapes=False)
