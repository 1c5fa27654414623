"""`op` and `evaluate`: our own computation against the reference."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Unpack

from bf16cli.analysis.inspection.evaluate import with_steps
from bf16cli.analysis.inspection.op import run_op
from bf16cli.api.options.computing import EvalOptions, OpOptions
from bf16cli.api.options.shared import Data
from bf16cli.api.posing import asked_method, bind_formula_inputs, bind_op, method_of
from bf16cli.api.report import Report
from bf16cli.api.side_by_side import SideBySide
from bf16cli.api.workspace import Workspace, working
from bf16cli.engine.problem import Method, Problem, pose
from bf16cli.engine.results import Results
from bf16cli.errors import InputError
from bf16cli.files.outputs import write_output
from bf16cli.formats.scaled import AnyFormat, ScaledFormat
from bf16cli.ops.contractions import find_contraction
from bf16cli.ops.op import Compute, Op
from bf16cli.records.op import OpRecord
from bf16cli.tensors.order import Order
from bf16cli.tensors.tensor import Source, Tensor

if TYPE_CHECKING:
    from bf16cli.analysis.inspection.scaled import Run
    from bf16cli.render.screen import Screen


class OpReport(Report, OpRecord):
    """How wrong a computation is. See `rel_error`, `budget`, `findings` and `reduced`."""

    @property
    def passed(self) -> bool:
        return self.gate is None or self.gate.passed

    def draw(self, screen: "Screen") -> None:
        from bf16cli.render.op import show_op

        show_op(screen, self)


class ScaledOpReport(OpReport):
    def draw(self, screen: "Screen") -> None:
        OpReports.beside({self.dtype: self}).draw(screen)


class OpReports(SideBySide[OpReport]):
    """How wrong a computation is in each of several formats. See `formats`."""

    def draw(self, screen: "Screen") -> None:
        from bf16cli.render.op_side_by_side import show_op_side_by_side

        show_op_side_by_side(screen, self.formats)


def _save_plot(record: OpRecord, space: Workspace) -> None:
    if "plot" in space.settings:
        from bf16cli.render.op import op_title
        from bf16cli.render.plot import error_figure

        space.save_plot(lambda: error_figure(op_title(record), record, record.profile))


def _reported(
    run: Callable[[Results | None], OpRecord], order: Order, space: Workspace
) -> OpReport:
    output = space.results_output()
    results = Results(space.fmt, order) if output else None
    record = run(results)
    if output and results:
        write_output(output, Source([results.tensor()]), space.inputs)
    _save_plot(record, space)
    return OpReport.of(record, notes=space.host.notes)


def _run(problem: Problem, space: Workspace, has_steps: bool) -> OpReport:
    def run(results: Results | None) -> OpRecord:
        record = run_op(problem, space.detail(), space.workers, results)
        return with_steps(problem, record, space.workers) if has_steps else record

    return _reported(run, problem.job.order, space)


def _scaled(
    fmt: ScaledFormat,
    run: "Run",
    tensors: Mapping[str, Tensor],
    axes: Mapping[str, int],
    method: Method,
    space: Workspace,
) -> OpReport:
    from bf16cli.analysis.inspection.scaled import run_scaled_op

    output = space.results_output()
    record, results = run_scaled_op(run, tensors, axes, method, fmt, space.detail(), space.workers)
    if output:
        write_output(output, Source([results]), space.inputs)
    _save_plot(record, space)
    return ScaledOpReport.of(record, notes=space.host.notes)


def _contraction_in(fmt: AnyFormat, op: Op, inputs: Sequence[Data], space: Workspace) -> OpReport:
    # These take a while to load, and no other op needs them.
    from bf16cli.analysis.inspection.contraction import run_contraction, run_on
    from bf16cli.api.contracting import bind_contraction

    contraction = bind_contraction(op, inputs, space)
    method, workers = asked_method(space, Compute.FUSED), space.workers.beside_blas()
    if isinstance(fmt, ScaledFormat):
        rerun = partial(run_on, contraction, workers)
        return _scaled(fmt, rerun, contraction.given, contraction.summed_axes, method, space)
    run = partial(run_contraction, contraction, method, space.detail(), workers)
    return _reported(run, Order.plain(contraction.shape), space)


def _op_in(fmt: AnyFormat, name: str, inputs: Sequence[Data], space: Workspace) -> OpReport:
    space.use_format(fmt)
    if contraction := find_contraction(name):
        return _contraction_in(fmt, contraction, inputs, space)
    call, tensors = bind_op(name, inputs, space)
    method, has_steps = method_of(call, space), space.settings.get("steps", False)
    if not isinstance(fmt, ScaledFormat):
        return _run(pose(call, tensors, method), space, has_steps)
    if has_steps:
        raise InputError(
            f"With {fmt.name} every step is f32, so there are none for `steps` to show."
        )
    from bf16cli.analysis.inspection.scaled import data_axes, running

    return _scaled(fmt, running(call, space.workers), tensors, data_axes(call), method, space)


def op(name: str, /, *inputs: Data, **options: Unpack[OpOptions]) -> OpReport | OpReports:
    """How wrong is this op on my data in a narrow format, and why?

    It computes the op as its framework does, and measures that against an f32 reference.
    With several formats, the report holds one for each in `formats`.

    >>> op("bce", [0.999, 0.5], [0, 1]).findings[0].id
    'saturated-probability'
    """
    with working(options, OpOptions) as space:
        if not space.is_side_by_side:
            return _op_in(space.formats[0], name, inputs, space)
        for option in filter(space.settings.get, ("out", "plot", "steps")):
            raise InputError(f"`{option}` is for one format, and `dtype` is a list.")
        reports = {fmt.name: _op_in(fmt, name, inputs, space) for fmt in space.formats}
        return OpReports.beside(reports, notes=space.host.notes)


def evaluate(
    formula: str, values: Mapping[str, Data] | None = None, /, **options: Unpack[EvalOptions]
) -> OpReport:
    """Which step of my formula loses the digits?

    `values` gives each name in the formula its data. The formula is parsed, never run as Python.

    >>> evaluate("log(1 + x)", {"x": 0.001}).steps[-1].cure
    'log1p(x)'
    """
    with working(options, EvalOptions) as space:
        call, tensors = bind_formula_inputs(formula, {} if values is None else values, space)
        return _run(pose(call, tensors, method_of(call, space)), space, has_steps=True)
