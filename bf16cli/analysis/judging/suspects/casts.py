"""Mistakes in how a result is stored."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from bf16cli.analysis.judging.check import OpExcerpt
from bf16cli.analysis.judging.fit import fit
from bf16cli.analysis.judging.standard import Excerpt, Grade
from bf16cli.analysis.judging.suspects.prediction import REMAINDER, Case, Prediction, predicting
from bf16cli.engine.job import Ending
from bf16cli.formats.arrays import Array, flush
from bf16cli.formats.elements import BF16
from bf16cli.formats.printing import brief
from bf16cli.formats.rounding import Mode, Rounding
from bf16cli.measures.sums import norm

_TO_NEAREST = "Round to nearest-even"
_MODE_MESSAGES = {
    Mode.TRUNCATE: "The cast drops the low bits, which shrinks every value a little.",
    Mode.NEAREST_AWAY: "Ties go away from zero, as when half a step is added before the shift.",
    Mode.UP: "The cast rounds toward +inf.",
    Mode.DOWN: "The cast rounds toward -inf.",
}


def _before_the_store(case: Case[Excerpt]) -> Iterator[Array]:
    """What a sound kernel may hold just before it rounds."""
    sample, excerpt = case.sample, case.sample.excerpt
    yield from (sample.exact.astype(np.float32), sample.exact)
    if isinstance(excerpt, OpExcerpt) and (sample.grades > Grade.NOISE).any():
        yield excerpt.run(replace(excerpt.problem.fused, ending=Ending.RAW))


def other_mode(mode: Mode, case: Case[Excerpt]) -> Iterator[Prediction]:
    sample, excerpt = case.sample, case.sample.excerpt
    rounding = replace(sample.standard.sound_rounding, mode=mode)
    how = " (add 0x7FFF plus the lowest kept bit before the shift)" * (sample.fmt is BF16)
    message = f"{_MODE_MESSAGES[mode]} {_TO_NEAREST}{how}."
    for values in _before_the_store(case):
        yield predicting(sample, sample.stored(values, rounding), message, sample.stored(values))
    if isinstance(excerpt, OpExcerpt) and (sample.grades >= Grade.STRAY).any():
        for sound in excerpt.problem.sound_recipes():
            otherwise, everywhere = excerpt.run(sound), sound.under(rounding=rounding)
            for recipe in (
                sound.under(last_rounding=rounding),
                everywhere,
                replace(everywhere, input_rounding=rounding),
                replace(sound, input_rounding=rounding),
            ):
                yield predicting(sample, excerpt.run(recipe), message, otherwise)


def via_f32(case: Case[Excerpt]) -> Iterator[Prediction]:
    sample = case.sample
    message = "The value is rounded to f32 first, and so twice. To expect that, add `via_f32=True`."
    twice = predicting(sample, sample.stored(sample.exact.astype(np.float32)), message)
    yield replace(twice, usual_in="PyTorch")


def flush_to_zero(case: Case[Excerpt]) -> Iterator[Prediction]:
    sample, excerpt = case.sample, case.sample.excerpt
    message = (
        "Subnormal values become 0, as in FTZ and DAZ modes. If that is meant, add `ftz=True`."
    )
    for values in _before_the_store(case):
        stored = sample.stored(values)
        yield predicting(sample, flush(stored, sample.fmt), message, stored)
        yield predicting(sample, sample.stored(flush(values, sample.fmt)), message, stored)
    if isinstance(excerpt, OpExcerpt) and (sample.grades >= Grade.STRAY).any():
        values = excerpt.run(replace(excerpt.problem.fused, input_rounding=Rounding(ftz=True)))
        yield predicting(sample, values, message)
        yield predicting(sample, flush(values, sample.fmt), message)


def saturation(case: Case[Excerpt]) -> Iterator[Prediction]:
    sample, fmt = case.sample, case.sample.fmt
    message = (
        f"The cast stops at {brief(fmt.max_value)} where the value overflows to"
        f' {fmt.overflow_name}. If that is meant, add `overflow="saturate"`.'
    )
    clipped = sample.stored(sample.exact, replace(sample.standard.sound_rounding, saturate=True))
    for values in (clipped, np.where(np.isinf(sample.exact), sample.expected, clipped)):
        yield predicting(sample, values, message)


def scale_factor(case: Case[Excerpt]) -> Iterator[Prediction]:
    sample = case.sample
    ratios = sample.got / sample.exact
    usable = np.flatnonzero(np.isfinite(ratios) & (ratios != 0) & sample.is_witness)
    if not usable.size or not (sample.grades > Grade.FLUSHED).any():
        return
    usable = usable[:: 1 + usable.size // 4096]
    guess = float(np.median(ratios[usable]))
    # The factor may come before the result is rounded, or after. But one that is applied after,
    # and moves each value one step, cannot be told from any other way to be one step off.
    for values in (sample.exact, sample.expected.astype(np.float64))[: 1 + sample.far.any()]:
        factor = fit(partial(np.multiply, values[usable]), sample.got[usable], sample.fmt, [guess])
        parts = round(1 / factor) if factor else 0
        fraction = f" (1/{parts})" * (abs(parts) > 2 and abs(parts * factor - 1) < 1e-3)
        message = (
            f"The output is {brief(factor)}{fraction} times the expected one. Look for a scale that"
            " is missing, wrong or applied twice."
        )
        if factor not in (0, 1):
            prediction = predicting(sample, sample.stored(factor * values), message)
            yield replace(
                prediction, fits=prediction.fits | _sound_without(case, factor), is_fitted=True
            )


def _sound_without(case: Case[Excerpt], factor: float) -> Array | bool:
    """Where a kernel with noise of its own would pass, if the factor is most of its error."""
    sample, undone = case.sample, case.sample.got / factor
    errors, rest = sample.got - sample.exact, sample.got - factor * sample.exact
    if norm(rest[np.isfinite(errors)]) > REMAINDER * norm(errors[np.isfinite(errors)]):
        return False
    return sample.excerpt.grades(sample.stored(undone)) < Grade.STRAY
