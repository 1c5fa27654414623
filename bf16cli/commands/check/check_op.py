"""`check` of an op or a formula: poses it as the kernel did, and judges the output."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import combinations

import numpy as np

from bf16cli.commands.check.departures import (
    CLEARLY_BETTER,
    ROUNDED_CONSTANT,
    failed_by,
    is_explained,
    is_gross,
    other_casts,
    with_other_cast,
    with_own_cast,
)
from bf16cli.commands.check.faults.fit import misfit_in_steps
from bf16cli.commands.check.findings import other_default, wide_inputs, with_hint
from bf16cli.commands.check.record import CheckRecord, Reason
from bf16cli.commands.check.run import judge
from bf16cli.commands.check.sample import positions_in
from bf16cli.errors import ShapeError
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import F32, Format, IntegerFormat
from bf16cli.formats.printing import rough
from bf16cli.ops.call import Call
from bf16cli.ops.op import Compute
from bf16cli.reference.formula.bound_call import BoundCall, bind_tensors
from bf16cli.reference.formula.error_bound import ErrorBound
from bf16cli.reference.formula.reference import FormulaReference, FormulaSample
from bf16cli.reference.method import Method
from bf16cli.stats.positions import drawn
from bf16cli.stats.report_options import ReportOptions
from bf16cli.stats.sums import norm, ratio
from bf16cli.stats.typical_size import outlier_bound
from bf16cli.stats.workers import Workers
from bf16cli.tensors.pairing import describe, fits, is_array
from bf16cli.tensors.tensor import Tensor
from bf16cli.tensors.views import broadcast
from bf16cli.text import shape_text

# The results on which the guesses are tried, and the inputs that are each cast or not on their own.
_TRIED, _MOST_GUESSED = 2048, 4

# Rounded constants are named if at most this share of the error remains without theirs.
_REMAINDER = 1 / 8


def _has_result_shape(got: Tensor, bound_call: BoundCall, is_exact: bool) -> bool:
    loop, rows = bound_call.loop, bound_call.rows
    if not is_exact or not is_array(got) or not all(map(is_array, _arrays(loop.tensors))):
        return fits(got, loop.result_shape, loop.has_shape)
    if loop.result_count == 1 and not loop.result_shape:
        return got.count == 1
    # A reduced axis may be kept, with a length of 1.
    reduced = rows.axes[-1] if rows and rows.gives_one_per_row else None
    kept = tuple(1 if axis == reduced else size for axis, size in enumerate(loop.shape))
    return got.shape in (loop.result_shape, kept)


def _arrays(tensors: Mapping[str, Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors.values() if tensor.count > 1]


def _pose_for(
    got: Tensor,
    call: Call,
    tensors: Mapping[str, Tensor],
    method: Method,
    report_options: ReportOptions,
) -> BoundCall:
    """Unless its reduction is named, a loss is judged as the output has it. Scalars fit any."""
    are_scalars = not _arrays(tensors)
    is_named = call.variant.reduction is not None
    is_reduced = bool(call.reduction) and (got.count == 1 or is_named) and not are_scalars
    call = replace(call, ends_reduced=is_reduced, reduction=call.reduction if is_reduced else None)
    if are_scalars and tensors and not call.op.reduces:
        first, scalar = next(iter(tensors.items()))
        tensors = {**tensors, first: broadcast(replace(scalar, shape=()), got.shape)}
    bound_call = bind_tensors(call, tensors, method)
    if not _has_result_shape(
        got, bound_call, report_options.wants_equal_shapes and not are_scalars
    ):
        advice = "An output is never broadcast."
        if is_reduced:
            advice = f'`reduction="{call.reduction}"` makes one number of the losses.'
        elif call.op.gives_one_per_row and method.axis is None and not is_named:
            advice = "Name the `axis` that is reduced."
        raise ShapeError(
            f"Shapes do not match: {describe(got)}, but {call.op.name} gives"
            f" {shape_text(bound_call.loop.result_shape)} here. {advice}"
        )
    return bound_call


def _is_seldom_cast(tensor: Tensor, fmt: Format) -> bool:
    """A scalar, an array in another narrow format, or any input of an fp8 kernel."""
    return bool(tensor.count == 1 or tensor.narrow_format or fmt.width < 16)


@fast_dataclass
class _Reading:
    """One guess at what the kernel was asked to compute, beside its output."""

    call: Call
    tensors: Mapping[str, Tensor]
    method: Method
    got: Tensor
    report_options: ReportOptions
    workers: Workers

    @cached_property
    def bound_call(self) -> BoundCall:
        return _pose_for(self.got, self.call, self.tensors, self.method, self.report_options)

    @cached_property
    def reference(self) -> FormulaReference:
        return FormulaReference(self.bound_call)

    @cached_property
    def record(self) -> CheckRecord:
        return judge(self.reference, self.got, self.report_options, self.workers)

    @cached_property
    def sample(self) -> tuple[Array, Array]:
        """Some positions, and the output there."""
        reference = self.reference
        wanted = min(-(-_TRIED // reference.run_length), reference.most_sampled_runs)
        stretches = drawn(wanted, -(-reference.order.count // reference.run_length))
        positions = positions_in(stretches, reference)
        return positions, reference.order.applied(self.got).take(positions).astype(np.float32)

    def misfit_of(self, other: "_Reading") -> float:
        positions, values = self.sample
        exact = FormulaSample(other.bound_call, ErrorBound(other.bound_call), positions).exact
        return misfit_in_steps(values, exact, self.method.fmt)

    def leaving_uncast(self, names: Iterable[str]) -> "_Reading":
        return replace(self, method=replace(self.method, uncast=tuple(names)))


def _with_best_casts(usual: _Reading, names: list[str]) -> _Reading:
    """Each of these inputs may be cast to the output's format, or be taken as it is."""
    if not names or not (usual.record.mismatches or usual.record.reason):
        return usual
    sizes = range(len(names) + 1) if len(names) <= _MOST_GUESSED else (0, len(names))
    best, least = usual, usual.misfit_of(usual)
    for uncast in (subset for size in sizes for subset in combinations(names, size)):
        if least and uncast != usual.method.uncast:
            guess = usual.leaving_uncast(uncast)
            if (misfit := usual.misfit_of(guess)) < CLEARLY_BETTER * least:
                best, least = guess, misfit
    # A fault in the cast of the inputs looks more like no cast at all.
    is_worse = usual.record.verdict == "fail" and is_explained(usual.record)
    return usual if is_worse and not is_explained(best.record) else best


def _with_pytorch_defaults(reading: _Reading) -> _Reading:
    call = reading.call
    defaults = {
        k: v for k, v in call.op.pytorch_defaults.items() if k not in call.variant.parameters
    }
    if not defaults or not reading.record.mismatches:
        return reading
    other = replace(reading, call=replace(call, parameters={**call.parameters, **defaults}))
    if reading.misfit_of(other) >= CLEARLY_BETTER * reading.misfit_of(reading):
        return reading
    is_sound = other.record.reason in (None, Reason.STRICT)
    return other if is_sound or not is_explained(reading.record) else reading


def _without_gross_constants(reading: _Reading, record: CheckRecord) -> CheckRecord:
    """A rounded constant excuses a rounding, but not an error that is many times that."""
    fmt = reading.method.fmt
    may_round = record.verdict == "usual" or record.reason is Reason.STRICT
    if not may_round or ROUNDED_CONSTANT in reading.report_options.allowed:
        return record
    positions, got = reading.sample
    reference_sample = reading.reference.at(positions)
    exact = reference_sample.exact
    is_ordinary = np.abs(exact) <= outlier_bound(np.abs(exact))

    def size(values: Array) -> float:
        return norm(values[np.isfinite(values)])

    def errors(values: Array) -> tuple[float, float]:
        """The relative L2 error, and the same without the outliers."""
        rest = ratio(size((values - exact)[is_ordinary]), size(exact[is_ordinary]))
        return ratio(size(values - exact), size(exact)), rest

    def are_gross(whole: float, rest: float) -> bool:
        return is_gross(whole, fmt, rest)

    error = record.rel_error.l2, errors(got)[1]
    if not are_gross(*error):
        return record
    ends = [exact, *reference_sample.with_rounded_constants()]
    if not any(are_gross(*errors(values)) for values in ends):
        return record
    wide = replace(reading, method=replace(reading.method, wide_constants=True)).record
    if wide.reason in (None, Reason.STRICT):
        return record
    remainder = np.fmin.reduce([np.abs(got - values) for values in ends])
    if size(remainder) > _REMAINDER * size(got - exact):
        return wide
    headline = (
        f"A constant is rounded to {fmt.name}, which makes a relative L2 error of"
        f" {rough(error[0])}"
        + f", or {rough(error[1])} without outliers" * (not is_gross(error[0], fmt))
        + "."
    )
    return failed_by(wide, ROUNDED_CONSTANT, headline, "Keep the constants in f32.")


def _final_record(reading: _Reading, changed: Mapping[str, Tensor]) -> CheckRecord:
    """`changed` are the inputs that the output's format cannot hold."""
    got, report_options, fmt = reading.got, reading.report_options, reading.method.fmt
    castable = {i.name: reading.tensors[i.name] for i in reading.call.inputs if i.is_cast}
    as_given = reading.leaving_uncast(castable)

    def on(inputs: Mapping[str, Tensor]) -> _Reading:
        return replace(as_given, tensors={**reading.tensors, **inputs}) if inputs else reading

    casts = other_casts(castable, fmt, is_contraction=False)
    misfit, judged = (lambda i: reading.misfit_of(on(i))), (lambda i: on(i).record)
    if found := with_other_cast(reading.record, casts, misfit, judged, report_options):
        return found
    cast = {name: t for name, t in changed.items() if name not in reading.method.uncast}
    ideal = replace(as_given.method, compute=Compute.IDEAL, accumulator=None)
    record = _without_gross_constants(reading, reading.record)
    return with_own_cast(
        record,
        cast,
        lambda: replace(as_given, method=ideal).reference,
        got,
        report_options,
        reading.workers,
    )


def check_op(
    call: Call,
    tensors: Mapping[str, Tensor],
    got: Tensor,
    method: Method,
    report_options: ReportOptions,
    workers: Workers,
) -> tuple[BoundCall, CheckRecord]:
    """By the casts that kernels usually make, unless the output fits others clearly better."""
    fmt = method.fmt
    castable = [i.name for i in call.inputs if i.is_cast and not isinstance(fmt, IntegerFormat)]
    changed = {name: tensors[name] for name in castable if not tensors[name].is_exact_in(fmt)}
    open_ = list(changed) if method.compute is Compute.IDEAL else []
    kept: list[str] = []
    if _arrays(tensors) and fmt is not F32:
        is_free = method.compute is Compute.IDEAL
        scalars = (name for name in castable if tensors[name].count == 1 and is_free)
        call = replace(call, scalars={n: float(tensors[n].values(0, 1)[0]) for n in scalars})
        kept = [name for name in open_ if _is_seldom_cast(tensors[name], fmt)]

    usual = _Reading(call, tensors, method, got, report_options, workers).leaving_uncast(kept)
    reading = _with_pytorch_defaults(_with_best_casts(usual, open_))
    record = _final_record(reading, changed)

    findings = list(record.findings)
    if wide := {name: tensors[name] for name in reading.method.uncast if name not in kept}:
        findings.append(wide_inputs(wide, fmt))
    for name, value in reading.call.parameters.items():
        if value != call.parameters[name]:
            findings.append(other_default(name, value, call.parameters[name], record.count))
    record = replace(record, findings=findings)
    if left_out := [f"`{i.keyword}`" for i in call.op.optional_inputs if i not in call.inputs]:
        record = with_hint(record, f"If the kernel takes a {' or '.join(left_out)}, give that too.")
    return reading.bound_call, record
