"""From an op's name and inputs to the verdict on an output."""

from collections.abc import Sequence
from dataclasses import replace

from bf16cli.analysis.detail import Detail
from bf16cli.analysis.inspection.op import run_op
from bf16cli.analysis.inspection.steps import follow_steps
from bf16cli.analysis.judging.check_op import check_op
from bf16cli.analysis.judging.tally import FigureTally
from bf16cli.api.options.shared import Data
from bf16cli.api.posing import asked_method, bind_op_or_formula, method_of
from bf16cli.api.workspace import Workspace
from bf16cli.engine.problem import axis_of
from bf16cli.engine.results import Results
from bf16cli.errors import InputError, ShapeError
from bf16cli.files.outputs import write_output
from bf16cli.ops.contractions import find_contraction
from bf16cli.ops.op import Compute, Op
from bf16cli.records.common import Subject
from bf16cli.records.verdict import CheckRecord, PassesWith
from bf16cli.tensors.order import Order
from bf16cli.tensors.pairing import describe
from bf16cli.tensors.tensor import Source, Tensor


def _check_contraction(
    op: Op, inputs: Sequence[Data], got: Tensor, detail: Detail, space: Workspace
) -> CheckRecord:
    # These take a while to load, and no other op needs them.
    from bf16cli.analysis.judging.check_contraction import check_contraction
    from bf16cli.api.contracting import bind_contraction

    contraction = bind_contraction(op, inputs, space)
    if (
        space.settings.get("compute", Compute.IDEAL) != Compute.IDEAL
        or "accumulate" in space.settings
    ):
        raise InputError(
            f"The order of {contraction.name}'s sums is the kernel's own, so no way to compute it"
            " can be expected bit for bit. Drop `compute` and `accumulate`."
        )
    output = space.results_output()
    results = Results(space.fmt, Order.plain(contraction.shape)) if output else None
    method, workers = asked_method(space, Compute.IDEAL), space.workers.beside_blas()
    record = check_contraction(contraction, got, method, detail, workers, results)
    if output and results:
        write_output(output, Source([results.tensor()]), space.inputs)
    return record


def _shapes_of_result(op: Op, tensors: Sequence[Tensor], space: Workspace) -> list[tuple[int, ...]]:
    """Those that an op may give. A reduced axis may be kept."""
    first, last = tensors[0].shape, tensors[-1].shape
    if find_contraction(op.name):
        width = last[-2:-1] if space.settings.get("transpose_b") else last[-1:]
        return [first[:-1] + width * (len(last) > 1)]
    if not op.gives_one_per_row:
        return [tensor.shape for tensor in tensors]
    axis = axis_of(op, space.settings.get("axis"), first)
    return [] if axis is None else [first[:axis] + kept + first[axis + 1 :] for kept in ((), (1,))]


def _check_empty(
    name: str, inputs: Sequence[Data], got: Tensor, detail: Detail, space: Workspace
) -> CheckRecord:
    """There is nothing to compute, so only its shape can be wrong."""
    if op := find_contraction(name):
        tensors = {i.name: space.tensor(i.name, x) for i, x in zip(op.inputs, inputs, strict=False)}
    else:
        call, tensors = bind_op_or_formula(name, inputs, space)
        op, tensors = call.op, {} if call.variant.reduction and call.reduction else tensors
    if not tensors or got.shape not in _shapes_of_result(op, list(tensors.values()), space):
        raise ShapeError(
            f"Shapes do not match: {describe(got)}, which {op.name} does not give here."
        )
    subject = Subject(
        op=op.name,
        dtype=space.fmt.name,
        compute=Compute.IDEAL.value,
        rounding=space.rounding.mode.value,
        ftz=space.rounding.ftz,
        count=0,
        shape=got.shape,
        result_shape=got.shape,
        input_names=tuple(tensors),
    )
    figures = FigureTally.empty(space.fmt, detail).record(lambda at: (at,), "reference")
    return CheckRecord(
        **vars(subject), **vars(figures), verdict="exact", passes_with=PassesWith(), findings=[]
    )


def run_check(
    name: str, inputs: Sequence[Data], got: Tensor, detail: Detail, space: Workspace
) -> CheckRecord:
    if not got.count:
        return _check_empty(name, inputs, got, detail, space)
    if op := find_contraction(name):
        return _check_contraction(op, inputs, got, detail, space)
    call, tensors = bind_op_or_formula(name, inputs, space)
    method, output = method_of(call, space, Compute.IDEAL), space.results_output()
    problem, record = check_op(call, tensors, got, method, detail, space.workers)
    if space.settings.get("steps"):
        record = replace(record, **vars(follow_steps(problem, space.workers)))
    if output:
        results = Results(problem.fmt, problem.job.order)
        run_op(problem, Detail(), space.workers, results)
        write_output(output, Source([results.tensor()]), space.inputs)
    return record
