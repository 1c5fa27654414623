"""Mistakes in how a result is stored, which any output can have."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from bf16cli.commands.check.departures import is_gross
from bf16cli.commands.check.faults.fit import fit
from bf16cli.commands.check.faults.model import Observation
from bf16cli.commands.check.faults.prediction import (
    REMAINDER,
    Prediction,
    marking,
    predicting,
)
from bf16cli.commands.check.sample import Sample
from bf16cli.formats.arrays import Array, flush, is_exact
from bf16cli.formats.elements import BF16, F16, F32, Format
from bf16cli.formats.encoding import same_values
from bf16cli.formats.printing import brief
from bf16cli.formats.rounding import Mode
from bf16cli.reference.base import FEW_RESULTS, ErrorClass, ReferenceSample
from bf16cli.stats.sums import how_many, norm, ratio

FLUSHED = "Subnormal values become 0, as in FTZ and DAZ modes. If that is meant, add `ftz=True`."
_MODE_MESSAGES = {
    Mode.TRUNCATE: "The cast drops the low bits, which shrinks every value a little.",
    Mode.NEAREST_AWAY: "Ties go away from zero, as when half a step is added before the shift.",
    Mode.UP: "The cast rounds toward +inf.",
    Mode.DOWN: "The cast rounds toward -inf.",
}
# A factor is fitted to at most so many elements.
_FITTED = 4096


def mode_message(mode: Mode, fmt: Format) -> str:
    how = " (add 0x7FFF plus the lowest kept bit before the shift)" if fmt is BF16 else ""
    return f"{_MODE_MESSAGES[mode]} Round to nearest-even{how}."


def stored_in_mode(sample: Sample[ReferenceSample], held: Array, mode: Mode) -> Prediction:
    """`held` is what the kernel holds just before it rounds."""
    values = sample.stored(held, replace(sample.reference.repeatable_rounding, mode=mode))
    return predicting(sample, values, mode_message(mode, sample.fmt), sample.stored(held))


def _other_mode(mode: Mode, observed: Observation[ReferenceSample]) -> Iterator[Prediction]:
    for held in (observed.sample.exact.astype(np.float32), observed.sample.exact):
        yield stored_in_mode(observed.sample, held, mode)


truncation = partial(_other_mode, Mode.TRUNCATE)
ties_away = partial(_other_mode, Mode.NEAREST_AWAY)
round_down = partial(_other_mode, Mode.DOWN)
round_up = partial(_other_mode, Mode.UP)


def via_f32(observed: Observation[ReferenceSample]) -> Iterator[Prediction]:
    sample = observed.sample
    message = "The value is rounded to f32 first, and so twice. To expect that, add `via_f32=True`."
    blamed_twice = sample.stored(sample.exact[observed.to_explain].astype(np.float32))
    if 2 * how_many(same_values(blamed_twice, sample.got[observed.to_explain])) > blamed_twice.size:
        twice = sample.stored(sample.exact.astype(np.float32))
        yield replace(predicting(sample, twice, message), usual_in="PyTorch")


def has_wrong_zeros(observed: Observation[ReferenceSample]) -> bool:
    return bool((observed.sample.got[observed.to_explain] == 0).any())


def stored_with_flush(sample: Sample[ReferenceSample], held: Array) -> Iterator[Prediction]:
    """The flush may come after the rounding, or before it."""
    stored = sample.stored(held)
    for values in (flush(stored, sample.fmt), sample.stored(flush(held, sample.fmt))):
        yield predicting(sample, values, FLUSHED, stored)


def flush_to_zero(observed: Observation[ReferenceSample]) -> Iterator[Prediction]:
    if has_wrong_zeros(observed):
        for held in (observed.sample.exact.astype(np.float32), observed.sample.exact):
            yield from stored_with_flush(observed.sample, held)


def saturation(observed: Observation[ReferenceSample]) -> Iterator[Prediction]:
    sample, fmt = observed.sample, observed.sample.fmt
    message = (
        f"The cast stops at {brief(fmt.max_value)} where the value overflows to"
        f' {fmt.overflow_name}. If that is meant, add `overflow="saturate"`.'
    )
    clipped = sample.stored(
        sample.exact, replace(sample.reference.repeatable_rounding, saturate=True)
    )
    infinities_kept = np.where(np.isinf(sample.exact), sample.expected, clipped)
    for values in (clipped, infinities_kept):
        yield predicting(sample, values, message)


def narrow_output(observed: Observation[ReferenceSample]) -> Iterator[Prediction]:
    """An f32 value is one of f16 by chance once in 8,192 times, whatever the allowance is."""
    sample = observed.sample
    for fmt in (BF16, F16) if sample.fmt is F32 else ():
        if not is_exact(sample.got, fmt).all():
            continue
        shows = sample.is_distinct & ~is_exact(sample.expected, fmt)
        at = np.isfinite(sample.got + sample.exact)
        error = ratio(norm((sample.got - sample.exact)[at]), norm(sample.exact[at]))
        if how_many(shows) < FEW_RESULTS or is_gross(error, fmt):
            return
        # A sum that cancels in f32 has few bits too.
        is_usual = any(is_exact(v, fmt).all() for v in sample.reference_sample.framework_results())
        if not is_usual and sample.output.is_exact_in(fmt):
            message = (
                f"The output is f32, but holds only {fmt.name} values, so it went through"
                f' {fmt.name}. If that is meant, add `dtype="{fmt.name}"`.'
            )
            found = marking(np.ones(sample.got.size, bool), message)
            yield replace(found, is_decisive=True, is_on_average=True)
        return


def factor_message(what: str, factor: float) -> str:
    divisor = round(1 / factor)
    is_fraction = 2 < abs(divisor) < 2**31 and abs(divisor * factor - 1) < 1e-3
    fraction = f" (1/{divisor})" if is_fraction else ""
    return (
        f"The {what} is {brief(factor)}{fraction} times the expected one. Look for a scale that is"
        " missing, wrong or applied twice."
    )


def _sound_without(sample: Sample[ReferenceSample], factor: float) -> Array | bool:
    """Where the output passes once the factor is undone, if the factor is most of its error."""
    errors, rest = sample.got - sample.exact, sample.got - factor * sample.exact
    is_finite = np.isfinite(errors)
    if norm(rest[is_finite]) > REMAINDER * norm(errors[is_finite]):
        return False
    return (
        sample.reference_sample.error_classes(sample.stored(sample.got / factor))
        < ErrorClass.ONE_STEP_OUTSIDE
    )


def scale_factor(observed: Observation[ReferenceSample]) -> Iterator[Prediction]:
    sample = observed.sample
    ratios = sample.got / sample.exact
    usable = np.flatnonzero(np.isfinite(ratios) & (ratios != 0) & sample.is_distinct)
    if not usable.size or not observed.has_error_above(ErrorClass.FLUSHED):
        return
    usable = usable[:: 1 + usable.size // _FITTED]
    guess = float(np.median(ratios[usable]))
    # The factor may come before the result is rounded, or after. But one that comes after, and
    # moves each value one step, cannot be told from any other way to be one step off.
    before, after = sample.exact, sample.expected.astype(np.float64)
    for values in (before, after) if sample.far.any() else (before,):
        factor = fit(partial(np.multiply, values[usable]), sample.got[usable], sample.fmt, [guess])
        if factor not in (0, 1):
            message = factor_message("output", factor)
            found = predicting(sample, sample.stored(factor * values), message)
            yield replace(found, fits=found.fits | _sound_without(sample, factor), is_fitted=True)
