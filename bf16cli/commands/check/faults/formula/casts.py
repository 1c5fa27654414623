"""Wrong rounding modes and flushed subnormals, in a kernel whose operations can be replayed.

The generic models cast the reference. These cast what f32 arithmetic gives, which can differ in
the last bit, and also try the fault in the casts of inputs and of intermediate results.
"""

from collections.abc import Iterator
from dataclasses import replace

from bf16cli.commands.check.faults.formula.replay import FormulaObservation
from bf16cli.commands.check.faults.generic import casts
from bf16cli.commands.check.faults.prediction import Prediction, predict_values
from bf16cli.formats.arrays import Array, flush
from bf16cli.formats.rounding import Mode, Rounding
from bf16cli.reference.base import ErrorClass
from bf16cli.reference.formula.loop import Ending, Evaluation


def truncation(observed: FormulaObservation) -> Iterator[Prediction]:
    return _in_mode(Mode.TRUNCATE, observed)


def ties_away(observed: FormulaObservation) -> Iterator[Prediction]:
    return _in_mode(Mode.NEAREST_AWAY, observed)


def round_down(observed: FormulaObservation) -> Iterator[Prediction]:
    return _in_mode(Mode.DOWN, observed)


def round_up(observed: FormulaObservation) -> Iterator[Prediction]:
    return _in_mode(Mode.UP, observed)


def flush_to_zero(observed: FormulaObservation) -> Iterator[Prediction]:
    """Subnormal values become zero in the result, in the inputs, or in both."""
    sample, reference_sample = observed.sample, observed.reference_sample
    if observed.has_error_above(ErrorClass.NOISE) and casts.has_wrong_zeros(observed):
        yield from casts.stored_with_flush(sample, observed.cached(_unrounded_in_f32))
    if observed.exceeds_bound:
        fused = reference_sample.bound_call.fused
        values = reference_sample.run(replace(fused, input_rounding=Rounding(ftz=True)))
        yield predict_values(sample, values, casts.FLUSH_MESSAGE)
        yield predict_values(sample, flush(values, sample.fmt), casts.FLUSH_MESSAGE)


def _in_mode(mode: Mode, observed: FormulaObservation) -> Iterator[Prediction]:
    """The mode is used in the last cast, in every operation, or in the casts of the inputs."""
    sample = observed.sample
    yield casts.stored_in_mode(sample, observed.cached(_unrounded_in_f32), mode)
    if not observed.exceeds_bound:
        return
    rounding = replace(sample.reference.repeatable_rounding, mode=mode)
    message = casts.mode_message(mode, sample.fmt)
    for correct, correct_values in observed.cached(_correct_kernels):
        throughout = correct.under(rounding=rounding)
        faulty = [correct.under(last_rounding=rounding), throughout]
        if observed.cached(_inputs_need_rounding):
            faulty += [replace(rest, input_rounding=rounding) for rest in (throughout, correct)]
        for evaluation in faulty:
            values = sample.reference_sample.run(evaluation)
            yield predict_values(sample, values, message, correct_values)


def _unrounded_in_f32(observed: FormulaObservation) -> Array:
    """What the usual formula gives in f32, before its last cast."""
    reference_sample = observed.reference_sample
    return reference_sample.run(replace(reference_sample.bound_call.fused, ending=Ending.RAW))


def _correct_kernels(observed: FormulaObservation) -> list[tuple[Evaluation, Array]]:
    """The ways in which frameworks evaluate the op, each with its results."""
    bound_call = observed.reference_sample.bound_call
    # An output of one number would match one of the many variants by chance.
    is_one_number = bound_call.call.ends_reduced
    evaluations = [bound_call.fused] if is_one_number else bound_call.framework_evaluations()
    return [(evaluation, observed.reference_sample.run(evaluation)) for evaluation in evaluations]


def _inputs_need_rounding(observed: FormulaObservation) -> bool:
    bound_call = observed.reference_sample.bound_call
    tensors = (bound_call.loop.tensors[i.name] for i in bound_call.loop.signature if i.is_cast)
    return not all(tensor.is_exact_in(bound_call.fmt) for tensor in tensors)
