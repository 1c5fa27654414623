"""Faults in the cast that stores a result."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bf16cli.commands.check.departures import is_gross
from bf16cli.commands.check.faults import thresholds
from bf16cli.commands.check.faults.model import Observation
from bf16cli.commands.check.faults.prediction import Prediction, predict_positions, predict_values
from bf16cli.commands.check.sample import Sample
from bf16cli.formats.arrays import Array, flush, is_exact
from bf16cli.formats.elements import BF16, F16, F32, Format
from bf16cli.formats.encoding import same_values
from bf16cli.formats.printing import brief
from bf16cli.formats.rounding import Mode
from bf16cli.reference import thresholds as reference_thresholds
from bf16cli.reference.base import ReferenceSample
from bf16cli.stats.sums import how_many, norm, ratio

FLUSH_MESSAGE = (
    "Subnormal values become 0, as in FTZ and DAZ modes. If that is meant, add `ftz=True`."
)
_MODE_MESSAGES = {
    Mode.TRUNCATE: "The cast drops the low bits, which shrinks every value a little.",
    Mode.NEAREST_AWAY: "Ties go away from zero, as when half a ULP is added before the shift.",
    Mode.UP: "The cast rounds toward +inf.",
    Mode.DOWN: "The cast rounds toward -inf.",
}


def mode_message(mode: Mode, fmt: Format) -> str:
    how = " (add 0x7FFF plus the lowest kept bit before the shift)" if fmt is BF16 else ""
    return f"{_MODE_MESSAGES[mode]} Round to nearest-even{how}."


def stored_in_mode(sample: Sample[ReferenceSample], unrounded: Array, mode: Mode) -> Prediction:
    """Predicts that the kernel computes `unrounded`, and casts it in the wrong rounding mode.

    Every bit-exact model of the last cast's mode uses this. They differ only in `unrounded`.
    """
    values = sample.stored(unrounded, replace(sample.reference.repeatable_rounding, mode=mode))
    return predict_values(sample, values, mode_message(mode, sample.fmt), sample.stored(unrounded))


def _unrounded_results(sample: Sample[ReferenceSample]) -> tuple[Array, Array]:
    """What an accurate kernel holds before its last cast, if it works in f32 and if in f64."""
    return sample.exact.astype(np.float32), sample.exact


def _in_mode(mode: Mode, sample: Sample[ReferenceSample]) -> Iterator[Prediction]:
    return (stored_in_mode(sample, unrounded, mode) for unrounded in _unrounded_results(sample))


def truncation(observed: Observation[ReferenceSample]) -> Iterator[Prediction]:
    return _in_mode(Mode.TRUNCATE, observed.sample)


def ties_away(observed: Observation[ReferenceSample]) -> Iterator[Prediction]:
    return _in_mode(Mode.NEAREST_AWAY, observed.sample)


def round_down(observed: Observation[ReferenceSample]) -> Iterator[Prediction]:
    return _in_mode(Mode.DOWN, observed.sample)


def round_up(observed: Observation[ReferenceSample]) -> Iterator[Prediction]:
    return _in_mode(Mode.UP, observed.sample)


def via_f32(observed: Observation[ReferenceSample]) -> Iterator[Prediction]:
    """The result is rounded to f32, and then again to the output's format."""
    sample, at = observed.sample, observed.to_explain
    message = "The value is rounded to f32 first, and so twice. To expect that, add `via_f32=True`."
    matches = same_values(sample.stored(sample.exact[at].astype(np.float32)), sample.got[at])
    if how_many(matches) > thresholds.MIN_SCREENED_SHARE * matches.size:
        rounded_twice = sample.stored(sample.exact.astype(np.float32))
        yield replace(predict_values(sample, rounded_twice, message), usual_in="PyTorch")


def has_wrong_zeros(observed: Observation[ReferenceSample]) -> bool:
    return bool((observed.sample.got[observed.to_explain] == 0).any())


def stored_with_flush(sample: Sample[ReferenceSample], unrounded: Array) -> Iterator[Prediction]:
    """Predicts that subnormal results are flushed to zero, after the rounding or before it."""
    stored = sample.stored(unrounded)
    for values in (flush(stored, sample.fmt), sample.stored(flush(unrounded, sample.fmt))):
        yield predict_values(sample, values, FLUSH_MESSAGE, stored)


def flush_to_zero(observed: Observation[ReferenceSample]) -> Iterator[Prediction]:
    if has_wrong_zeros(observed):
        for unrounded in _unrounded_results(observed.sample):
            yield from stored_with_flush(observed.sample, unrounded)


def saturation(observed: Observation[ReferenceSample]) -> Iterator[Prediction]:
    """The cast clips at the largest finite value. It may or may not clip an infinity too."""
    sample, fmt = observed.sample, observed.sample.fmt
    message = (
        f"The cast stops at {brief(fmt.max_value)} where the value overflows to"
        f' {fmt.overflow_name}. If that is meant, add `overflow="saturate"`.'
    )
    saturating = replace(sample.reference.repeatable_rounding, saturate=True)
    clipped = sample.stored(sample.exact, saturating)
    infinities_kept = np.where(np.isinf(sample.exact), sample.expected, clipped)
    for values in (clipped, infinities_kept):
        yield predict_values(sample, values, message)


def narrow_output(observed: Observation[ReferenceSample]) -> Iterator[Prediction]:
    """An f32 output has passed through a 16-bit format.

    This is decisive whatever the error bound, since only one f32 value in 8,192 is also one of f16.
    """
    sample = observed.sample
    if sample.fmt is not F32:
        return
    fmt = next((fmt for fmt in (BF16, F16) if is_exact(sample.got, fmt).all()), None)
    if fmt is None:
        return
    needs_more_bits = sample.is_distinct & ~is_exact(sample.expected, fmt)
    at = np.isfinite(sample.got + sample.exact)
    error = ratio(norm((sample.got - sample.exact)[at]), norm(sample.exact[at]))
    if how_many(needs_more_bits) < reference_thresholds.FEW_RESULTS or is_gross(error, fmt):
        return
    # A sum that cancels in f32 has few bits too, and then so has a framework's result.
    frameworks = sample.reference_sample.framework_results()
    is_usual = any(is_exact(values, fmt).all() for values in frameworks)
    if not is_usual and sample.output.is_exact_in(fmt):
        message = (
            f"The output is f32, but holds only {fmt.name} values, so it went through"
            f' {fmt.name}. If that is meant, add `dtype="{fmt.name}"`.'
        )
        everywhere = predict_positions(np.ones(sample.got.size, bool), message)
        yield replace(everywhere, is_decisive=True, is_on_average=True)
