"""`op` and `evaluate`: our own computation against the reference."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Unpack

from bf16cli.commands.op.evaluate import with_steps
from bf16cli.commands.op.options import EvalKeywords, EvalSettings, OpKeywords, OpSettings
from bf16cli.commands.op.record import OpRecord
from bf16cli.commands.op.run import run_op
from bf16cli.errors import InputError
from bf16cli.files.outputs import write_output
from bf16cli.formats.scaled import AnyFormat, ScaledFormat
from bf16cli.ops.contractions import find_contraction
from bf16cli.ops.op import Compute, Op
from bf16cli.options.call import CallSettings
from bf16cli.options.keywords import Data
from bf16cli.reference.bind import asked_method, bind_formula_inputs, bind_op, method_of
from bf16cli.reference.formula.bound_call import BoundCall, bind_tensors
from bf16cli.reference.method import Method
from bf16cli.reference.results import Results
from bf16cli.report.base import Report
from bf16cli.report.side_by_side import SideBySide
from bf16cli.session import Session, open_session
from bf16cli.tensors.order import Order
from bf16cli.tensors.tensor import Source, Tensor

if TYPE_CHECKING:
    from bf16cli.commands.op.scaled import Run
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


def _reported(
    run: Callable[[Results | None], OpRecord], order: Order, session: Session[CallSettings]
) -> OpReport:
    output = session.results_output()
    results = Results(session.fmt, order) if output else None
    record = run(results)
    if output and results:
        write_output(output, Source([results.tensor()]), session.inputs)
    _save_plot(record, session)
    return OpReport.of(record, notes=session.reporter.notes)


def _run(bound_call: BoundCall, session: Session[CallSettings], has_steps: bool) -> OpReport:
    def run(results: Results | None) -> OpRecord:
        record = run_op(bound_call, session.report_options(), session.workers, results)
        return with_steps(bound_call, record, session.workers) if has_steps else record

    return _reported(run, bound_call.loop.order, session)


def _scaled(
    fmt: ScaledFormat,
    run: "Run",
    tensors: Mapping[str, Tensor],
    axes: Mapping[str, int],
    method: Method,
    session: Session[CallSettings],
) -> OpReport:
    from bf16cli.commands.op.scaled import run_scaled_op

    output = session.results_output()
    record, results = run_scaled_op(
        run, tensors, axes, method, fmt, session.report_options(), session.workers
    )
    if output:
        write_output(output, Source([results]), session.inputs)
    _save_plot(record, session)
    return ScaledOpReport.of(record, notes=session.reporter.notes)


def _contraction_in(
    fmt: AnyFormat, op: Op, inputs: Sequence[Data], session: Session[CallSettings]
) -> OpReport:
    # These take a while to load, and no other op needs them.
    from bf16cli.commands.op.contraction import run_contraction, run_on
    from bf16cli.reference.bind_contraction import bind_contraction

    contraction = bind_contraction(op, inputs, session)
    method, workers = asked_method(session, Compute.FUSED), session.workers.beside_blas()
    if isinstance(fmt, ScaledFormat):
        rerun = partial(run_on, contraction, workers)
        return _scaled(fmt, rerun, contraction.given, contraction.summed_axes, method, session)
    run = partial(run_contraction, contraction, method, session.report_options(), workers)
    return _reported(run, Order.plain(contraction.shape), session)


def _op_in(
    fmt: AnyFormat, name: str, inputs: Sequence[Data], session: Session[CallSettings]
) -> OpReport:
    session.use_format(fmt)
    if contraction := find_contraction(name):
        return _contraction_in(fmt, contraction, inputs, session)
    call, tensors = bind_op(name, inputs, session)
    method, has_steps = method_of(call, session), session.settings.steps
    if not isinstance(fmt, ScaledFormat):
        return _run(bind_tensors(call, tensors, method), session, has_steps)
    if has_steps:
        raise InputError(
            f"With {fmt.name} every step is f32, so there are none for `steps` to show."
        )
    from bf16cli.commands.op.scaled import data_axes, running

    return _scaled(fmt, running(call, session.workers), tensors, data_axes(call), method, session)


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
        call, tensors = bind_formula_inputs(formula, {} if values is None else values, session)
        return _run(bind_tensors(call, tensors, method_of(call, session)), session, has_steps=True)
