"""The verdict on a kernel that casts its inputs, to its output's format or to another.

A cast to the output's format is the kernel's "own cast". guesses.py has found it, and it passes
unless its error is gross. A cast to any other format fails unless the user allows it.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from bf16cli.commands.check import thresholds
from bf16cli.commands.check.departures import (
    as_usual,
    failed_by,
    has_no_fault,
    is_explained,
    is_gross,
)
from bf16cli.commands.check.guesses import Guess
from bf16cli.commands.check.record import Cause, CheckRecord
from bf16cli.commands.check.whole_error import whole_error
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array, round_array
from bf16cli.formats.elements import BF16, F16, TF32, FloatFormat, Format
from bf16cli.formats.encoding import to_bits
from bf16cli.formats.printing import brief, rough
from bf16cli.formats.rounding import NEAREST, Mode, Rounding
from bf16cli.ops.op import Compute
from bf16cli.reference.computation import Computation
from bf16cli.report.ids import Id
from bf16cli.report.records import Finding
from bf16cli.tensors.tensor import Tensor, element_of
from bf16cli.text import joined

# The casts that any kernel may make.
_HALF_CASTS = ((BF16, NEAREST), (F16, NEAREST))
# Tensor cores truncate f32 inputs to tf32, and cuBLAS rounds them.
_TF32_CASTS = ((TF32, NEAREST), (TF32, Rounding(Mode.TRUNCATE)))
# The casts for tensor cores are so common that each has an id of its own.
_TENSOR_CORE_IDS: dict[Format, Id] = {BF16: Id.BF16_INPUTS, TF32: Id.TF32_INPUTS}


def with_cost_of_own_cast(record: CheckRecord, guess: Guess) -> CheckRecord:
    """Adds the error of the guess's cast to the output's format, which its record leaves out."""
    computation, fmt = guess.computation, guess.computation.fmt
    if not (inputs := computation.cast_inputs):
        return record
    # Where a kernel fails with a large error of its own, nothing tells whether it cast its inputs.
    own_error = record.rel_error.l2
    if record.verdict == "fail" and is_gross(own_error / thresholds.CAST_HIDING_SHARE, fmt):
        return record
    as_given = computation.without_casts()
    as_given = as_given.with_method(
        replace(as_given.method, compute=Compute.IDEAL, accumulator=None)
    )
    error = whole_error(as_given.reference, guess.got, guess.workers)
    has_overflow = error.unbounded > record.nonfinite_mismatches
    if not error.mismatches and not has_overflow:
        # The cast changes no result, as before a ReLU.
        return record
    rel_l2 = math.inf if has_overflow else error.of_all.relative
    finding = _cast_finding(inputs, fmt, rel_l2, is_judged_as_cast=True)
    record = replace(record, findings=[finding, *record.findings], has_cast_inputs=True)
    # A method that the user names includes the cast, so the cast is then meant.
    if computation.method.compute is not Compute.IDEAL or not has_no_fault(record):
        return record

    # Independent errors add as squares, so this is the cast's own part.
    of_cast = math.sqrt(max(0, error.without_underflow.relative**2 - record.rel_error.l2_finite**2))
    # The error without the outliers is blamed on the cast only if the kernel adds little itself.
    without_outliers = (
        error.without_outliers.relative if record.verdict in ("exact", "close") else 0
    )
    if has_overflow:
        loss = "NaN or inf"
    elif is_gross(of_cast, fmt):
        loss = f"a relative L2 error of {rough(rel_l2)}"
    elif is_gross(of_cast, fmt, without_outliers):
        loss = f"a relative L2 error of {rough(without_outliers)} in all but the largest results"
    else:
        return record
    if _ids_of_own_cast(inputs, fmt) & guess.report_options.allowed:
        return _as_allowed(record, Id.CAST_INPUTS, fmt)
    names = joined(list(inputs))
    headline = f"The cast of {names} to {fmt.name} makes {loss}."
    advice = f"Keep {names} wide until the result is known."
    return failed_by(record, Id.CAST_INPUTS, headline, advice)


def _ids_of_own_cast(inputs: Mapping[str, Tensor], fmt: Format) -> set[Id]:
    """The causes by which a user may allow it."""
    ids = {Id.CAST_INPUTS, _TENSOR_CORE_IDS.get(fmt, Id.CAST_INPUTS)}
    are_constants = all(tensor.count == 1 for tensor in inputs.values())
    return ids | {Id.ROUNDED_CONSTANT} if are_constants else ids


def verdict_if_cast_to_other_format(guess: Guess) -> CheckRecord | None:
    """The verdict on an output that fails, if a cast to some other format explains it."""
    if has_no_fault(guess.record) or not (casts := list(_other_casts(guess))):
        return None
    # f16 and tf32 give the same values in f16's range, so the order decides between them.
    casts.sort(key=lambda cast: (not cast.is_allowed, cast.fmt is F16))
    best, least = None, guess.misfit_of(guess.computation)
    for cast in casts:
        if (misfit := guess.misfit_of(cast.computation)) < thresholds.CLEARLY_BETTER_MISFIT * least:
            best, least = cast, misfit
    if best:
        return _verdict_with(best, guess)
    if is_explained(guess.record):
        return None
    # No cast fits element by element, as under the noise of an attention. So compare the L2 errors.
    limit = thresholds.MAX_ERROR_LEFT_BY_CAST * guess.scatter_about(guess.computation)
    for cast in casts:
        scatter = guess.scatter_about(cast.computation)
        # Beside a second fault no cast fits at all. An allowed cast is tried even so, since that
        # fault may then be named. The output cannot pass this way.
        if scatter < (math.inf if cast.is_allowed else limit):
            record = _verdict_with(cast, guess)
            if record and is_explained(record) and (scatter < limit or not has_no_fault(record)):
                return record
    return None


@fast_dataclass
class _OtherCast:
    """A cast of inputs to another format than the output's. It passes only if it is allowed."""

    cause_id: Id
    fmt: Format
    is_allowed: bool
    # The inputs that it changes, as they were given.
    inputs: Mapping[str, Tensor]
    # The computation on the cast inputs.
    computation: Computation


def _other_casts(guess: Guess) -> Iterator[_OtherCast]:
    computation = guess.computation
    if not isinstance(computation.fmt, FloatFormat):
        return
    has_tensor_cores = computation.runs_on_tensor_cores
    ids = _TENSOR_CORE_IDS if has_tensor_cores else {}
    for fmt, rounding in (*_HALF_CASTS, *(_TF32_CASTS if has_tensor_cores else ())):
        if fmt is computation.fmt:
            continue
        changed = {
            name: tensor
            for name, tensor in computation.castable_inputs.items()
            if tensor.element.is_float and tensor.count > 1 and not tensor.is_exact_in(fmt)
        }
        cast = {name: _cast(tensor, fmt, rounding) for name, tensor in changed.items()}
        # If the inputs all underflow, the result is zero, as in an output that was never written.
        if any(part.any() for tensor in cast.values() for part in tensor.chunks()):
            cause_id = ids.get(fmt, Id.CAST_INPUTS)
            is_allowed = bool({Id.CAST_INPUTS, cause_id} & guess.report_options.allowed)
            on_cast_inputs = computation.without_casts().with_inputs(cast)
            yield _OtherCast(cause_id, fmt, is_allowed, changed, on_cast_inputs)


def _cast(tensor: Tensor, fmt: Format, rounding: Rounding) -> Tensor:
    def read(start: int, stop: int) -> Array:
        return to_bits(round_array(tensor.values(start, stop), fmt, rounding), fmt)

    return replace(tensor, element=element_of(fmt), read=read)


def _verdict_with(cast: _OtherCast, guess: Guess) -> CheckRecord | None:
    """None if the cast is not allowed, and the output is wrong even for the cast inputs."""
    as_given, as_cast = guess.record, guess.with_computation(cast.computation).record
    finding = _cast_finding(cast.inputs, cast.fmt, as_given.rel_error.l2, cast.is_allowed)
    if cast.is_allowed:
        record = replace(as_cast, findings=[finding, *as_cast.findings], has_cast_inputs=True)
        return _as_allowed(record, cast.cause_id, cast.fmt)
    if not has_no_fault(as_cast):
        return None
    record = replace(as_given, findings=[finding, *as_given.findings])
    headline = f"It is right only for inputs that are cast to {cast.fmt.name}."
    advice = "Turn TF32 off." if cast.fmt is TF32 else f"Keep {joined(list(cast.inputs))} wide."
    return failed_by(record, cast.cause_id, headline, advice)


def _cast_finding(
    inputs: Mapping[str, Tensor], fmt: Format, rel_l2: float, is_judged_as_cast: bool
) -> Finding:
    scalars = {name: t.values(0, 1) for name, t in inputs.items() if t.count == 1}
    changes = "".join(
        f" There {name} = {brief(value[0])} becomes {brief(round_array(value, fmt)[0], 9)}."
        for name, value in scalars.items()
    )
    also = ", so the figures below are for such inputs" if is_judged_as_cast else ""
    message = (
        f"The kernel seems to cast {joined(list(inputs))} to {fmt.name} first{also}.{changes}"
        f" Against the inputs as given, the relative L2 error is {rough(rel_l2)}."
    )
    return Finding(Id.CAST_INPUTS, sum(t.count for t in inputs.values()), message, rel_l2)


def _as_allowed(record: CheckRecord, cause_id: Id, fmt: Format) -> CheckRecord:
    if record.verdict in ("exact", "close"):
        record = replace(record, cause=Cause(cause_id, 1.0, f"The inputs are cast to {fmt.name}."))
    return as_usual(record, f"It is right for inputs that are cast to {fmt.name}, as allowed.")
