"""The mistakes that kernels make. Each suspect is a function that predicts the output."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from bf16cli.analysis.judging.scene import Scene, stores_midway
from bf16cli.errors import InputError
from bf16cli.formats.arrays import Array, flush
from bf16cli.formats.rounding import Mode, Rounding
from bf16cli.ops import catalogue
from bf16cli.ops.call import bind
from bf16cli.ops.op import Compute, Family


@dataclass(frozen=True)
class Prediction:
    values: Array
    # What the same kernel would give without the mistake.
    otherwise: Array
    message: str
    # The framework whose usual behaviour this is, if it is one's.
    usual_in: str | None = None


def _other_mode(scene: Scene, mode: Mode, message: str) -> Iterator[Prediction]:
    rounding, problem = replace(scene.sound_rounding, mode=mode), scene.problem
    for values, stored in scene.before_the_store:
        yield Prediction(scene.stored(values, rounding), stored, message)
    if problem:
        for sound in (scene.fused, problem.recipe(Compute.STEPWISE)):
            faulty = sound.under(rounding=rounding)
            for recipe in (
                faulty,
                replace(faulty, input_rounding=rounding),
                replace(sound, input_rounding=rounding),
            ):
                yield Prediction(scene.run(recipe), scene.run(sound), message)


def truncation(scene: Scene) -> Iterator[Prediction]:
    message = (
        "The cast drops the low bits, which shrinks every value a little. Round to nearest-even"
        " (for bf16, add 0x7FFF plus the lowest kept bit before the shift)."
    )
    return _other_mode(scene, Mode.TRUNCATE, message)


def ties_away(scene: Scene) -> Iterator[Prediction]:
    message = (
        "Ties go away from zero, as when 0x8000 is added before the shift."
        " Send them to even: add 0x7FFF plus the lowest kept bit."
    )
    return _other_mode(scene, Mode.NEAREST_AWAY, message)


def flush_to_zero(scene: Scene) -> Iterator[Prediction]:
    fmt = scene.fmt
    message = "Subnormal values become 0, as FTZ and DAZ modes make them. Meant? Add `ftz=True`."
    for values, stored in scene.before_the_store:
        yield Prediction(flush(stored, fmt), stored, message)
        yield Prediction(scene.stored(flush(values, fmt)), stored, message)
    if scene.problem:
        for recipe in (scene.problem.recipe(Compute.IDEAL), scene.fused):
            inputs_flushed = scene.run(replace(recipe, input_rounding=Rounding(ftz=True)))
            yield Prediction(inputs_flushed, scene.run(recipe), message)
            yield Prediction(flush(inputs_flushed, fmt), scene.run(recipe), message)


def via_f32(scene: Scene) -> Iterator[Prediction]:
    message = "The value is rounded to f32 first, and so twice, as in PyTorch. Add `via_f32=True`."
    (_, twice), *others = scene.before_the_store
    for values, once in others:
        if values.dtype == np.float64:
            yield Prediction(twice, once, message)


def stepwise(scene: Scene) -> Iterator[Prediction]:
    problem, call = scene.problem, scene.problem and scene.problem.call
    if call is None:
        return
    sound = scene.run(scene.fused)
    is_usual = call.op.family is Family.LOSS or call.forms.partly_rounded
    advice = (
        "Judge against that with `compute=stepwise`."
        if is_usual
        else "Compute in f32 and round once."
    )
    message = f"Intermediate results are rounded to {problem.fmt.name}."
    usual = scene.run(problem.recipe(Compute.STEPWISE))
    yield Prediction(usual, sound, f"{message} {advice}", "PyTorch" if is_usual else None)
    for form in scene.forms:
        if stores_midway(form):
            from_y = "The gradient is taken from the stored result. Use `from_output=True`."
            yield Prediction(scene.run(form), sound, from_y, "PyTorch")
        for literals in ({}, {"wide_factors": True}, {"wide_literals": True}):
            values = scene.run(form.under(compute=Compute.STEPWISE, **literals))
            otherwise = sound if stores_midway(form) else scene.run(form)
            yield Prediction(values, otherwise, f"{message} Compute in f32 and round once.")


def bf16_accumulator(scene: Scene) -> Iterator[Prediction]:
    problem = scene.problem
    if not problem or not problem.rows:
        return
    message = f"Every partial sum is rounded to {problem.fmt.name}. Accumulate in f32."
    for compute in (Compute.FUSED, Compute.STEPWISE):
        sound = problem.recipe(compute)
        yield Prediction(scene.run(sound.under(accumulator=problem.fmt)), scene.run(sound), message)


def other_op(scene: Scene) -> Iterator[Prediction]:
    problem, call = scene.problem, scene.problem and scene.problem.call
    if call is None:
        return
    for name in (n for group in catalogue.LOOKALIKES if call.op.name in group for n in group):
        try:
            other = bind(
                name, len(call.op.inputs), problem.fmt, replace(call.variant, parameters={})
            )
        except InputError:
            continue
        if (other.op.name, other.parameters) == (call.op.name, call.parameters):
            continue
        message = (
            f"The kernel computes {name}, not {call.op.name}. Check it as {name}, or change it."
        )
        for recipe, form in (
            (scene.fused, other.formula.root),
            (problem.recipe(Compute.IDEAL), other.accurate),
        ):
            changed = replace(recipe, root=form, parameters=tuple(other.parameters.items()))
            yield Prediction(scene.run(changed), scene.run(recipe), message)


# Simplest first: of two that explain equally much, the earlier one is named.
SUSPECTS: dict[str, Callable[[Scene], Iterator[Prediction]]] = {
    "via-f32": via_f32,
    "truncation": truncation,
    "ties-away": ties_away,
    "flush-to-zero": flush_to_zero,
    "bf16-accumulator": bf16_accumulator,
    "stepwise": stepwise,
    "other-op": other_op,
}
