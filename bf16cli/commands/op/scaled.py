"""`op` in a scaled format: the data is cast to it, and the arithmetic and the result are f32."""

from dataclasses import replace

from bf16cli.commands.op.record import Budget, OpRecord, Reduced
from bf16cli.commands.op.run import run_op
from bf16cli.formats.elements import F32
from bf16cli.formats.rounding import NEAREST, Rounding
from bf16cli.formats.scaled import ScaledFormat
from bf16cli.ops.op import Compute
from bf16cli.reference.computation import Computation
from bf16cli.reference.results import Results
from bf16cli.report.ids import Id
from bf16cli.report.records import Finding
from bf16cli.stats.distance import Distance
from bf16cli.stats.report_options import ReportOptions
from bf16cli.stats.sums import ratio
from bf16cli.stats.workers import TASK, Workers
from bf16cli.tensors.order import Order
from bf16cli.tensors.scaling import Scaling
from bf16cli.tensors.tensor import Span, Tensor, spans
from bf16cli.tensors.views import transposed
from bf16cli.text import joined


def _run_in_f32(computation: Computation, workers: Workers) -> tuple[OpRecord, Tensor]:
    results = Results(F32, computation.order)
    record = run_op(computation, ReportOptions(), workers, results, has_alternatives=False)
    return record, results.tensor()


def _cast(tensor: Tensor, axis: int, fmt: ScaledFormat, rounding: Rounding) -> Tensor:
    """Blocks lie along the last axis, so `axis` is swapped there and back."""
    axes = list(range(len(tensor.shape)))
    if len(axes) > 1:
        axes[axis], axes[-1] = axes[-1], axes[axis]
    cast = transposed(Scaling(transposed(tensor, axes), fmt, rounding).result(), axes)
    return replace(cast, label=f"{tensor.label}, cast to {fmt.name},")


def _distance(
    got: Tensor, reference: Tensor, report_options: ReportOptions, workers: Workers
) -> Distance:
    def work(span: Span) -> Distance:
        distance = Distance(*report_options.empty_stats(F32))
        for start, stop in spans(*span):
            distance.add(got.values(start, stop), reference.values(start, stop), start, F32)
        return distance

    return workers.gather("measuring", work, spans(0, got.count, TASK))


def run_scaled_op(
    computation: Computation, fmt: ScaledFormat, report_options: ReportOptions, workers: Workers
) -> tuple[OpRecord, Tensor]:
    """The record and the results of an f32 computation whose data is cast to `fmt`.

    An emulation's batches can cut through a block, so it cannot do this cast itself. The op runs
    twice, on the inputs as given and as cast, and the two results are compared.
    """
    method, inputs = computation.method, computation.inputs
    exactly = replace(method, rounding=NEAREST, compute=Compute.IDEAL, accumulator=None)
    uncast, reference = _run_in_f32(computation.with_method(exactly), workers)
    cast = {
        name: _cast(inputs[name], axis, fmt, method.rounding.for_inputs())
        for name, axis in computation.block_axes.items()
    }
    record, got = _run_in_f32(computation.with_inputs(cast), workers)
    distance = _distance(got, reference, report_options, workers)
    errors = distance.errors.record(F32, Order.plain(got.shape).index)
    # The second run measured the error of its own f32 arithmetic. The rest is the cast's.
    f32_share = min(1, ratio(record.abs_error.mean, errors.abs_error.mean))
    budget = Budget(
        inputs=1.0 - f32_share if errors.abs_error.mean else 0.0,
        arithmetic=f32_share * record.budget.arithmetic,
        output=f32_share * record.budget.output,
    )
    message = (
        f"{joined(list(cast))} {'is' if len(cast) == 1 else 'are'} cast to the scaled format. The"
        " arithmetic and the result are f32, so the error is that of the cast."
    )
    reduced = None
    if uncast.reduced and record.reduced:
        reduced = Reduced(uncast.reduced.reference, record.reduced.result)
    return replace(
        record,
        **vars(replace(errors, nonfinite_inputs=uncast.nonfinite_inputs)),
        dtype=fmt.name,
        system=None,
        budget=budget,
        findings=[Finding(Id.SCALED_INPUTS, sum(t.count for t in cast.values()), message)],
        reduced=reduced,
        gate=distance.tolerance.record() if distance.tolerance else None,
        elements=None,
        alternatives=None,
        profile=distance.profile.record("reference") if distance.profile else None,
    ), got
