"""`op` and `evaluate`: our own computation against the reference."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Unpack

from bf16cli.commands.op.options import EvalKeywords, EvalSettings, OpKeywords, OpSettings
from bf16cli.commands.op.record import OpRecord
from bf16cli.commands.op.run import run_op
from bf16cli.errors import InputError
from bf16cli.files.outputs import write_output
from bf16cli.formats.scaled import AnyFormat, ScaledFormat
from bf16cli.options.call import CallSettings
from bf16cli.options.keywords import Data
from bf16cli.reference.bind import bind, bind_formula
from bf16cli.reference.computation import Computation
from bf16cli.reference.results import Results
from bf16cli.report.base import Report
from bf16cli.report.side_by_side import SideBySide
from bf16cli.session import Session, open_session
from bf16cli.tensors.tensor import Source

if TYPE_CHECKING:
    from bf16cli.report.screen import Screen


class OpReport(Report, OpRecord):
    """How wrong a computation is. See `rel_error`, `budget`, `findings` and `reduced`."""

    @property
    def passed(self) -> bool:
        return self.gate is None or self.gate.passed

    def draw(self, screen: "Screen") -> None:
        from bf16cli.commands.op.screen import show_op

        show_op(screen, self)


class ScaledOpReport(OpReport):
    def draw(self, screen: "Screen") -> None:
        OpReports.beside({self.dtype: self}).draw(screen)


class OpReports(SideBySide[OpReport]):
    """How wrong a computation is in each of several formats. See `formats`."""

    def draw(self, screen: "Screen") -> None:
        from bf16cli.commands.op.screen_side_by_side import show_op_side_by_side

        show_op_side_by_side(screen, self.formats)


def _save_plot(record: OpRecord, session: Session[CallSettings]) -> None:
    if session.settings.plot is not None:
        from bf16cli.commands.op.screen import op_title
        from bf16cli.report.plot import error_figure

        session.save_plot(lambda: error_figure(op_title(record), record, record.profile))


def _report(computation: Computation, session: Session[CallSettings], has_steps: bool) -> OpReport:
    output = session.results_output()
    results = Results(computation.fmt, computation.order) if output else None
    record = run_op(computation, session.report_options(), session.workers, results)
    if has_steps:
        from bf16cli.commands.op.evaluate import with_steps

        record = with_steps(computation, record, session.workers)
    if output and results:
        write_output(output, Source([results.tensor()]), session.inputs)
    _save_plot(record, session)
    return OpReport.of(record, notes=session.reporter.notes)


def _scaled_report(
    computation: Computation, fmt: ScaledFormat, session: Session[CallSettings]
) -> OpReport:
    if session.settings.steps:
        raise InputError(
            f"With {fmt.name} every step is f32, so there are none for `steps` to show."
        )
    from bf16cli.commands.op.scaled import run_scaled_op

    output = session.results_output()
    record, results = run_scaled_op(computation, fmt, session.report_options(), session.workers)
    if output:
        write_output(output, Source([results]), session.inputs)
    _save_plot(record, session)
    return ScaledOpReport.of(record, notes=session.reporter.notes)


def _op_in(
    fmt: AnyFormat, name: str, inputs: Sequence[Data], session: Session[CallSettings]
) -> OpReport:
    session.use_format(fmt)
    computation = bind(name, inputs, session)
    if isinstance(fmt, ScaledFormat):
        return _scaled_report(computation, fmt, session)
    return _report(computation, session, session.settings.steps)


def op(name: str, /, *inputs: Data, **options: Unpack[OpKeywords]) -> OpReport | OpReports:
    """How wrong is this op on my data in a narrow format, and why?

    It computes the op as its framework does, and measures that against an f32 reference.
    With several formats, the report holds one for each in `formats`.

    >>> op("bce", [0.999, 0.5], [0, 1]).findings[0].id
    'saturated-probability'
    """
    with open_session(OpSettings.parse(options)) as session:
        if not session.is_side_by_side:
            return _op_in(session.formats[0], name, inputs, session)
        for option in (name for name in ("out", "plot", "steps") if name in session.settings.given):
            raise InputError(f"`{option}` is for one format, and `dtype` is a list.")
        reports = {fmt.name: _op_in(fmt, name, inputs, session) for fmt in session.formats}
        return OpReports.beside(reports, notes=session.reporter.notes)


def evaluate(
    formula: str, values: Mapping[str, Data] | None = None, /, **options: Unpack[EvalKeywords]
) -> OpReport:
    """Which step of my formula loses the digits?

    `values` gives each name in the formula its data. The formula is parsed, never run as Python.

    >>> evaluate("log(1 + x)", {"x": 0.001}).steps[-1].cure
    'log1p(x)'
    """
    with open_session(EvalSettings.parse(options)) as session:
        computation = bind_formula(formula, {} if values is None else values, session)
        return _report(computation, session, has_steps=True)
