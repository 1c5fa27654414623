"""From an op's name and inputs to the verdict on an output."""

from collections.abc import Sequence
from dataclasses import replace

from bf16cli.commands.check.check_op import check_op
from bf16cli.commands.check.record import CheckRecord, PassesWith
from bf16cli.commands.check.statistics import FigureStats
from bf16cli.commands.op.run import run_op
from bf16cli.commands.op.steps import follow_steps
from bf16cli.errors import InputError, ShapeError
from bf16cli.files.outputs import write_output
from bf16cli.ops.contractions import find_contraction
from bf16cli.ops.op import Compute, Op
from bf16cli.options.call import CallSettings
from bf16cli.options.keywords import Data
from bf16cli.reference.bind import asked_method, bind_op_or_formula, method_of
from bf16cli.reference.formula.bound_call import axis_of
from bf16cli.reference.results import Results
from bf16cli.report.records import Subject
from bf16cli.session import Session
from bf16cli.stats.report_options import ReportOptions
from bf16cli.tensors.order import Order
from bf16cli.tensors.pairing import describe
from bf16cli.tensors.tensor import Source, Tensor


def _check_contraction(
    op: Op,
    inputs: Sequence[Data],
    got: Tensor,
    report_options: ReportOptions,
    session: Session[CallSettings],
) -> CheckRecord:
    # These take a while to load, and no other op needs them.
    from bf16cli.commands.check.check_contraction import check_contraction
    from bf16cli.reference.bind_contraction import bind_contraction

    contraction = bind_contraction(op, inputs, session)
    if session.settings.compute not in (None, Compute.IDEAL) or session.settings.accumulate:
        raise InputError(
            f"The order of {contraction.name}'s sums is the kernel's own, so no way to compute it"
            " can be expected bit for bit. Drop `compute` and `accumulate`."
        )
    output = session.results_output()
    results = Results(session.fmt, Order.plain(contraction.shape)) if output else None
    method, workers = asked_method(session, Compute.IDEAL), session.workers.beside_blas()
    record = check_contraction(contraction, got, method, report_options, workers, results)
    if output and results:
        write_output(output, Source([results.tensor()]), session.inputs)
    return record


def _shapes_of_result(
    op: Op, tensors: Sequence[Tensor], session: Session[CallSettings]
) -> list[tuple[int, ...]]:
    """Those that an op may give. A reduced axis may be kept."""
    first, last = tensors[0].shape, tensors[-1].shape
    if find_contraction(op.name):
        width = last[-2:-1] if session.settings.transpose_b else last[-1:]
        return [first[:-1] + width * (len(last) > 1)]
    if not op.gives_one_per_row:
        return [tensor.shape for tensor in tensors]
    axis = axis_of(op, session.settings.axis, first)
    return [] if axis is None else [first[:axis] + kept + first[axis + 1 :] for kept in ((), (1,))]


def _check_empty(
    name: str,
    inputs: Sequence[Data],
    got: Tensor,
    report_options: ReportOptions,
    session: Session[CallSettings],
) -> CheckRecord:
    """There is nothing to compute, so only its shape can be wrong."""
    if op := find_contraction(name):
        tensors = {
            i.name: session.tensor(i.name, x) for i, x in zip(op.inputs, inputs, strict=False)
        }
    else:
        call, tensors = bind_op_or_formula(name, inputs, session)
        op, tensors = call.op, {} if call.variant.reduction and call.reduction else tensors
    if not tensors or got.shape not in _shapes_of_result(op, list(tensors.values()), session):
        raise ShapeError(
            f"Shapes do not match: {describe(got)}, which {op.name} does not give here."
        )
    subject = Subject(
        op=op.name,
        dtype=session.fmt.name,
        compute=Compute.IDEAL.value,
        rounding=session.rounding.mode.value,
        ftz=session.rounding.ftz,
        count=0,
        shape=got.shape,
        result_shape=got.shape,
        input_names=tuple(tensors),
    )
    figures = FigureStats.empty(session.fmt, report_options).record(lambda at: (at,), "reference")
    return CheckRecord(
        **vars(subject), **vars(figures), verdict="exact", passes_with=PassesWith(), findings=[]
    )


def run_check(
    name: str,
    inputs: Sequence[Data],
    got: Tensor,
    report_options: ReportOptions,
    session: Session[CallSettings],
) -> CheckRecord:
    if not got.count:
        return _check_empty(name, inputs, got, report_options, session)
    if op := find_contraction(name):
        return _check_contraction(op, inputs, got, report_options, session)
    call, tensors = bind_op_or_formula(name, inputs, session)
    method, output = method_of(call, session, Compute.IDEAL), session.results_output()
    bound_call, record = check_op(call, tensors, got, method, report_options, session.workers)
    if session.settings.steps:
        record = replace(record, **vars(follow_steps(bound_call, session.workers)))
    if output:
        results = Results(bound_call.fmt, bound_call.loop.order)
        run_op(bound_call, ReportOptions(), session.workers, results)
        write_output(output, Source([results.tensor()]), session.inputs)
    return record
