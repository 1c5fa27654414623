"""`check`: a kernel's output against the exact result of its op."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Unpack

from bf16cli.commands.check.options import CheckKeywords, CheckSettings
from bf16cli.commands.check.output_format import format_of_output, require_format, stored_as
from bf16cli.commands.check.record import CheckRecord, Judgement
from bf16cli.formats.elements import BF16
from bf16cli.options.keywords import Data
from bf16cli.options.settings import Settings
from bf16cli.report.base import Report
from bf16cli.session import Session, open_session
from bf16cli.tensors.tensor import Source, only_tensor

if TYPE_CHECKING:
    from bf16cli.report.screen import Screen


class CheckReport(Report, CheckRecord):
    """The verdict on one output. See `verdict`, `cause`, `findings` and `worst`."""

    @property
    def passed(self) -> bool:
        return self.verdict != "fail"

    def draw(self, screen: "Screen") -> None:
        from bf16cli.commands.check.screen import show_check

        show_check(screen, self)


def check(name: str, /, *inputs: Data, got: Data, **options: Unpack[CheckKeywords]) -> CheckReport:
    """Is my kernel's output right? If not, what is its mistake?

    `got` is judged against the correctly rounded result of the op on `inputs`, in its own format.
    No tolerance is needed.

    >>> check("relu", [-1.0, 2.0], got=[0.0, 2.0]).verdict
    'exact'
    """
    return judge_op(name, inputs, got, options, wants_equal_shapes=False)


def judge_op(
    name: str, inputs: Sequence[Data], got: Data, options: CheckKeywords, wants_equal_shapes: bool
) -> CheckReport:
    """The work of `check` and of `assert_correct`.

    The assertion sets `wants_equal_shapes`, so that an axis of length 1 counts in a shape.
    """
    # The ops take a while to load, and `compare` needs none.
    from bf16cli.commands.check.front_end import run_check

    with open_session(settings := CheckSettings.parse(options)) as session:
        output = only_tensor(open_output(got, session))
        is_format_given = settings.dtype is not None
        # An empty input is refused, unless the output is empty too.
        session.inputs.options = replace(session.inputs.options, may_be_empty=not output.count)
        if output.count and not is_format_given:
            require_format(output)
        report_options = replace(
            session.report_options(),
            is_strict=settings.strict,
            allowed=settings.allow,
            wants_equal_shapes=wants_equal_shapes,
        )
        record = run_check(name, inputs, output, report_options, session)
        stored_type = None if is_format_given else stored_as(output, session.fmt)
        return reported(replace(record, stored_as=stored_type), session)


def open_output(got: Data, session: Session[Settings]) -> Source:
    """Opens the output to judge. Unless `dtype` is given, its format becomes the session's."""
    session.inputs.options = replace(session.inputs.options, is_judged=True, may_be_empty=True)
    source = session.source("got", got)
    session.inputs.options = replace(session.inputs.options, is_judged=False)
    if session.settings.dtype is None and len(source.tensors) == 1:
        session.use_format(format_of_output(source.tensors[0]) or BF16)
    return source


def reported(record: CheckRecord, session: Session[Settings]) -> CheckReport:
    """The record with the session's notes. Saves the plot too, if one was asked for."""
    save_plot(record, session)
    return CheckReport.of(record, notes=session.reporter.notes)


def save_plot(record: Judgement, session: Session[Settings]) -> None:
    if session.settings.plot is not None:
        from bf16cli.commands.check.screen import check_title
        from bf16cli.report.plot import error_figure

        command = check_title(record) if isinstance(record, CheckRecord) else "compare"
        cause = f" ({record.cause.id})" if record.cause and record.verdict == "fail" else ""
        title = f"{command}: {record.verdict}{cause}"
        # A checkpoint has no one map of its failures.
        where = record.where if isinstance(record, CheckRecord) else None
        session.save_plot(lambda: error_figure(title, record, record.profile, where))
