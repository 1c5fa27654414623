"""`check` of an op or a formula: poses it as the kernel did, and judges the output."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from bf16cli.analysis.detail import Detail
from bf16cli.analysis.judging.check import OpStandard
from bf16cli.analysis.judging.findings import cast_inputs, with_hint
from bf16cli.analysis.judging.judge import judge
from bf16cli.engine.executor import Workers
from bf16cli.engine.problem import Method, Problem, pose
from bf16cli.errors import InputError
from bf16cli.formats.elements import F32, IntegerFormat
from bf16cli.ops.call import Call
from bf16cli.ops.op import Compute
from bf16cli.records.verdict import VERDICTS, CheckRecord
from bf16cli.tensors.pairing import describe, fits
from bf16cli.tensors.tensor import Tensor
from bf16cli.tensors.views import broadcast
from bf16cli.text import shape_text

# Of two ways to pose it that get one verdict, the second must have under this share of mismatches.
_CLEARLY_FEWER = 0.8


def _pose_for(got: Tensor, call: Call, tensors: Mapping[str, Tensor], method: Method) -> Problem:
    """A loss is judged per element unless the output is one value. Scalars fit any output."""
    are_scalars = all(tensor.count == 1 for tensor in tensors.values())
    is_reduced = bool(call.reduction) and got.count == 1 and not are_scalars
    call = replace(call, ends_reduced=is_reduced, reduction=call.reduction if is_reduced else None)
    if are_scalars and tensors and not call.op.reduces:
        first, scalar = next(iter(tensors.items()))
        tensors = {**tensors, first: broadcast(replace(scalar, shape=()), got.shape)}
    problem = pose(call, tensors, method)
    if not fits(got, problem.job.result_shape, problem.job.has_shape):
        lacks_axis = call.op.gives_one_per_row and method.axis is None
        advice = (
            "Name the `axis` that is reduced." if lacks_axis else "An output is never broadcast."
        )
        raise InputError(
            f"Shapes do not match: {describe(got)}, but {call.op.name} gives"
            f" {shape_text(problem.job.result_shape)} here. {advice}"
        )
    return problem


def _seldom_cast(call: Call, tensors: Mapping[str, Tensor], method: Method) -> tuple[str, ...]:
    """The inputs that a kernel mostly takes as they are, though the format cannot hold them.

    Those are scalars beside arrays, arrays in another narrow format, and an fp8 kernel's inputs.
    """
    fmt, has_array = method.fmt, any(tensor.count > 1 for tensor in tensors.values())
    is_free = method.compute is Compute.IDEAL and not isinstance(fmt, IntegerFormat)
    if not is_free or not has_array or fmt is F32:
        return ()
    cast = {i.name: tensors[i.name] for i in call.inputs if i.is_cast}
    return tuple(
        name
        for name, tensor in cast.items()
        if (tensor.count == 1 or tensor.narrow_format or fmt.width < 16)
        and not tensor.is_exact_in(fmt)
    )


def _fits_better(other: CheckRecord, record: CheckRecord) -> bool:
    if other.verdict != record.verdict:
        return VERDICTS.index(other.verdict) < VERDICTS.index(record.verdict)
    return other.mismatches < _CLEARLY_FEWER * record.mismatches


def check_op(
    call: Call,
    tensors: Mapping[str, Tensor],
    got: Tensor,
    method: Method,
    detail: Detail,
    workers: Workers,
) -> tuple[Problem, CheckRecord]:
    uncast = _seldom_cast(call, tensors, method)
    problem = _pose_for(got, call, tensors, replace(method, uncast=uncast))
    record = judge(OpStandard(problem), got, detail, workers)
    if uncast and record.verdict != "exact":
        casting = _pose_for(got, call, tensors, method)
        # The cast may leave nothing to judge, as it makes NaN of what fp8 cannot hold.
        with suppress(InputError):
            if _fits_better(other := judge(OpStandard(casting), got, detail, workers), record):
                finding = cast_inputs({name: tensors[name] for name in uncast}, method.fmt)
                problem, record = casting, replace(other, findings=[*other.findings, finding])
    if left_out := [f"`{i.keyword}`" for i in call.op.optional_inputs if i not in call.inputs]:
        record = with_hint(record, f"If the kernel takes a {' or '.join(left_out)}, give that too.")
    return problem, record
