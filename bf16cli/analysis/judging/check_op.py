"""`check` of an op or a formula: poses it as the kernel did, and judges the output."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np

from bf16cli.analysis.detail import Detail
from bf16cli.analysis.judging.allowance import Allowance
from bf16cli.analysis.judging.check import OpExcerpt, OpStandard
from bf16cli.analysis.judging.findings import UNEXPLAINED, cast_inputs, wide_inputs, with_hint
from bf16cli.analysis.judging.fit import misfit_in_steps
from bf16cli.analysis.judging.judge import judge
from bf16cli.analysis.judging.sample import positions_in
from bf16cli.engine.executor import Workers
from bf16cli.engine.problem import Method, Problem, pose
from bf16cli.errors import InputError
from bf16cli.formats.elements import F32, Format, IntegerFormat
from bf16cli.measures.positions import drawn
from bf16cli.ops.call import Call
from bf16cli.ops.op import Compute
from bf16cli.records.verdict import CheckRecord
from bf16cli.tensors.pairing import describe, fits
from bf16cli.tensors.tensor import Tensor
from bf16cli.tensors.views import broadcast
from bf16cli.text import shape_text

# Another guess at the kernel's casts must leave under this share of the misfit.
_CLEARLY_BETTER = 0.8
# The results on which the guesses are tried, and the inputs that are each cast or not on their own.
_TRIED, _MOST_GUESSED = 2048, 4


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


def _open_to_casts(call: Call, tensors: Mapping[str, Tensor], method: Method) -> dict[str, Tensor]:
    """The inputs that a kernel may cast to the output's format, or take as they are."""
    fmt, has_array = method.fmt, any(tensor.count > 1 for tensor in tensors.values())
    is_free = method.compute is Compute.IDEAL and not isinstance(fmt, IntegerFormat)
    if not is_free or not has_array or fmt is F32:
        return {}
    cast = {i.name: tensors[i.name] for i in call.inputs if i.is_cast}
    return {name: tensor for name, tensor in cast.items() if tensor.element.fmt is not fmt}


def _is_seldom_cast(tensor: Tensor, fmt: Format) -> bool:
    """A scalar, an array in another narrow format, or any input of an fp8 kernel."""
    is_kept = tensor.count == 1 or tensor.narrow_format or fmt.width < 16
    return bool(is_kept) and not tensor.is_exact_in(fmt)


def _better_guess(
    usual: OpStandard,
    names: Sequence[str],
    posed: Callable[[tuple[str, ...]], Problem],
    got: Tensor,
) -> Problem | None:
    wanted = min(-(-_TRIED // usual.stretch), usual.affordable_stretches)
    positions = positions_in(drawn(wanted, -(-usual.order.count // usual.stretch)), usual)
    values = usual.order.applied(got).take(positions).astype(np.float32)

    def misfit_of(problem: Problem) -> float:
        exact = OpExcerpt(problem, Allowance(problem), positions).exact
        return misfit_in_steps(values, exact, problem.fmt)

    sizes = range(len(names) + 1) if len(names) <= _MOST_GUESSED else (0, len(names))
    best, least = None, misfit_of(usual.problem)
    for uncast in (subset for size in sizes for subset in combinations(names, size)):
        if least and uncast != usual.problem.method.uncast:
            guess = posed(uncast)
            if (misfit := misfit_of(guess)) < _CLEARLY_BETTER * least:
                best, least = guess, misfit
    return best


def _told_of_casts(record: CheckRecord, guess: Problem, usual: Problem) -> CheckRecord:
    taken, assumed, tensors = guess.method.uncast, usual.method.uncast, guess.job.tensors
    findings = list(record.findings)
    for tell, names, others in ((cast_inputs, assumed, taken), (wide_inputs, taken, assumed)):
        if inputs := {name: tensors[name] for name in names if name not in others}:
            findings.append(tell(inputs, guess.fmt))
    return replace(record, findings=findings)


def _is_explained(record: CheckRecord) -> bool:
    return record.verdict != "fail" or bool(record.cause and record.cause.id != UNEXPLAINED.id)


def check_op(
    call: Call,
    tensors: Mapping[str, Tensor],
    got: Tensor,
    method: Method,
    detail: Detail,
    workers: Workers,
) -> tuple[Problem, CheckRecord]:
    """By the casts that kernels usually make, unless the output fits others clearly better."""
    open_ = _open_to_casts(call, tensors, method)
    scalars = {name: float(t.values(0, 1)[0]) for name, t in open_.items() if t.count == 1}
    call = replace(call, scalars=scalars)

    def posed(uncast: tuple[str, ...]) -> Problem:
        return _pose_for(got, call, tensors, replace(method, uncast=uncast))

    problem = posed(tuple(name for name, t in open_.items() if _is_seldom_cast(t, method.fmt)))
    standard = OpStandard(problem)
    record = judge(standard, got, detail, workers)
    if open_ and record.mismatches and (guess := _better_guess(standard, [*open_], posed, got)):
        other = judge(OpStandard(guess), got, detail, workers)
        # A fault in the cast of the inputs looks more like no cast at all.
        if _is_explained(other) or record.verdict != "fail" or not _is_explained(record):
            problem, record = guess, _told_of_casts(other, guess, problem)
    if left_out := [f"`{i.keyword}`" for i in call.op.optional_inputs if i not in call.inputs]:
        record = with_hint(record, f"If the kernel takes a {' or '.join(left_out)}, give that too.")
    return problem, record
