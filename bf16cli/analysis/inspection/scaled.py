"""`op` in a scaled format: the data is cast to it, and the arithmetic and the result are f32."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from bf16cli.analysis.detail import Detail
from bf16cli.analysis.inspection.op import run_op
from bf16cli.engine.executor import TASK, Workers
from bf16cli.engine.problem import Method, pose
from bf16cli.engine.results import Results
from bf16cli.formats.elements import F32
from bf16cli.formats.rounding import NEAREST
from bf16cli.formats.scaled import ScaledFormat
from bf16cli.measures.deviation import Deviation
from bf16cli.measures.errors import ErrorTally
from bf16cli.measures.profile import ProfileTally
from bf16cli.measures.sums import ratio
from bf16cli.measures.tally import Tally
from bf16cli.measures.tolerance import GateTally
from bf16cli.ops.call import Call
from bf16cli.ops.op import Compute, Role
from bf16cli.records.common import Finding
from bf16cli.records.op import Budget, OpRecord, Reduced
from bf16cli.tensors.order import Order
from bf16cli.tensors.scaling import Scaling
from bf16cli.tensors.tensor import Span, Tensor, spans
from bf16cli.text import joined


@dataclass
class _Distance(Tally):
    errors: ErrorTally
    gate: GateTally | None
    profile: ProfileTally | None


def _run(
    call: Call, tensors: Mapping[str, Tensor], method: Method, workers: Workers
) -> tuple[OpRecord, Tensor]:
    problem = pose(call, tensors, method)
    results = Results(F32, problem.job.order)
    return run_op(problem, Detail(), workers, results), results.tensor()


def _distance(got: Tensor, reference: Tensor, detail: Detail, workers: Workers) -> _Distance:
    def work(span: Span) -> _Distance:
        tally = _Distance(*detail.tallies(F32))
        for start, stop in spans(*span):
            wanted = reference.values(start, stop)
            deviation = Deviation(got.values(start, stop), wanted, wanted, F32)
            tally.errors.add(deviation, start, {})
            if tally.gate:
                tally.gate.add(deviation)
            if tally.profile:
                tally.profile.add(deviation, wanted)
        return tally

    return workers.tally("measuring", work, spans(0, got.count, TASK))


def run_scaled_op(
    call: Call,
    tensors: Mapping[str, Tensor],
    method: Method,
    fmt: ScaledFormat,
    detail: Detail,
    workers: Workers,
) -> tuple[OpRecord, Tensor]:
    """The record and the results. A block needs its whole tensor, so no batch can cast it."""
    cast = {
        name: replace(
            Scaling(tensors[name], fmt, method.rounding.for_inputs()).result(),
            label=f"{tensors[name].label}, cast to {fmt.name},",
        )
        for name in (i.name for i in call.inputs if i.role is Role.DATA and i.is_cast)
    }
    exactly = replace(method, rounding=NEAREST, compute=Compute.IDEAL, accumulator=None)
    wanted, reference = _run(call, tensors, exactly, workers)
    record, got = _run(call, {**tensors, **cast}, method, workers)
    distance = _distance(got, reference, detail, workers)
    errors = distance.errors.record(F32, Order.plain(got.shape).index)
    own = min(1, ratio(record.abs_error.mean, errors.abs_error.mean))
    said = (
        f"{joined(list(cast))} {'is' if len(cast) == 1 else 'are'} cast to the scaled format. The"
        " arithmetic and the result are f32, so the error is that of the cast."
    )
    reduced = record.reduced and wanted.reduced
    return replace(
        record,
        **{**vars(errors), "nonfinite_inputs": wanted.nonfinite_inputs},
        dtype=fmt.name,
        system=None,
        budget=Budget(
            (1 - own) * bool(errors.abs_error.mean),
            own * record.budget.arithmetic,
            own * record.budget.output,
        ),
        findings=[Finding("scaled-inputs", sum(t.count for t in cast.values()), said)],
        reduced=reduced and record.reduced and Reduced(reduced.reference, record.reduced.result),
        gate=distance.gate.record() if distance.gate else None,
        elements=None,
        alternatives=None,
        profile=distance.profile.record("reference") if distance.profile else None,
    ), got
