"""The mistakes of `casts`, in a kernel whose own steps are known and can be replayed."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from bf16cli.commands.check.faults.generic import casts
from bf16cli.commands.check.faults.model import Observation
from bf16cli.commands.check.faults.prediction import Prediction, predicting
from bf16cli.formats.arrays import Array, flush
from bf16cli.formats.rounding import Mode, Rounding
from bf16cli.reference.base import ErrorClass
from bf16cli.reference.formula.loop import Ending, Evaluation
from bf16cli.reference.formula.reference import FormulaSample


def _held_in_f32(observed: Observation[FormulaSample]) -> Array:
    """What the usual formula gives just before it rounds."""
    reference_sample = observed.reference_sample
    return reference_sample.run(replace(reference_sample.bound_call.fused, ending=Ending.RAW))


def _sound_kernels(observed: Observation[FormulaSample]) -> list[tuple[Evaluation, Array]]:
    reference_sample, bound_call = (
        observed.reference_sample,
        observed.reference_sample.bound_call,
    )
    # One number would match one of the many variations by luck.
    evaluations = (
        [bound_call.fused] if bound_call.call.ends_reduced else bound_call.framework_evaluations()
    )
    return [(evaluation, reference_sample.run(evaluation)) for evaluation in evaluations]


def _casts_its_inputs(observed: Observation[FormulaSample]) -> bool:
    bound_call = observed.reference_sample.bound_call
    tensors = (bound_call.loop.tensors[i.name] for i in bound_call.loop.signature if i.is_cast)
    return not all(tensor.is_exact_in(bound_call.fmt) for tensor in tensors)


def _other_mode(mode: Mode, observed: Observation[FormulaSample]) -> Iterator[Prediction]:
    sample = observed.sample
    yield casts.stored_in_mode(sample, observed.cached(_held_in_f32), mode)
    if not observed.exceeds_bound:
        return
    rounding = replace(sample.reference.repeatable_rounding, mode=mode)
    message = casts.mode_message(mode, sample.fmt)
    for sound, sound_values in observed.cached(_sound_kernels):
        in_every_step = sound.under(rounding=rounding)
        evaluations = [sound.under(last_rounding=rounding), in_every_step]
        if observed.cached(_casts_its_inputs):
            evaluations += [
                replace(steps, input_rounding=rounding) for steps in (in_every_step, sound)
            ]
        for evaluation in evaluations:
            yield predicting(sample, sample.reference_sample.run(evaluation), message, sound_values)


truncation = partial(_other_mode, Mode.TRUNCATE)
ties_away = partial(_other_mode, Mode.NEAREST_AWAY)
round_down = partial(_other_mode, Mode.DOWN)
round_up = partial(_other_mode, Mode.UP)


def flush_to_zero(observed: Observation[FormulaSample]) -> Iterator[Prediction]:
    sample, reference_sample = observed.sample, observed.reference_sample
    if observed.has_error_above(ErrorClass.NOISE) and casts.has_wrong_zeros(observed):
        yield from casts.stored_with_flush(sample, observed.cached(_held_in_f32))
    if observed.exceeds_bound:
        of_flushed_inputs = replace(
            reference_sample.bound_call.fused, input_rounding=Rounding(ftz=True)
        )
        values = reference_sample.run(of_flushed_inputs)
        yield predicting(sample, values, casts.FLUSHED)
        yield predicting(sample, flush(values, sample.fmt), casts.FLUSHED)
