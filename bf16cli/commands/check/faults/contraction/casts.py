"""The mistakes of `casts` that still show under the noise of a matmul or an attention."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bf16cli.commands.check.faults.contraction.replays import (
    ContractionObservation,
    ContractionOutputSample,
    if_it_fits,
    misfit,
)
from bf16cli.commands.check.faults.fit import excess, fit
from bf16cli.commands.check.faults.generic.casts import factor_message, mode_message
from bf16cli.commands.check.faults.prediction import REMAINDER, Prediction
from bf16cli.formats.arrays import Array, spacing
from bf16cli.formats.elements import F32
from bf16cli.formats.rounding import Mode
from bf16cli.reference.matmul import Matmul


def should_not_truncate(sample: ContractionOutputSample) -> bool:
    # A sound tensor core's last step truncates to f32.
    return sample.fmt is not F32 and sample.reference.rounding.is_nearest


def half_a_step_smaller(sample: ContractionOutputSample) -> Array:
    """What a truncation comes to, under the noise of a long sum."""
    shifted: Array = sample.exact - np.sign(sample.exact) * spacing(sample.exact, sample.fmt) / 2
    return shifted


def truncation(observed: ContractionObservation) -> Iterator[Prediction]:
    if should_not_truncate(sample := observed.sample):
        message = mode_message(Mode.TRUNCATE, sample.fmt)
        yield from if_it_fits(observed, half_a_step_smaller(sample), message)


def _scaled(
    observed: ContractionObservation, what: str, unscaled: Array | float
) -> Iterator[Prediction]:
    sample = observed.sample
    scaled = sample.exact - unscaled

    def predict(factor: float) -> Array:
        return factor * scaled + unscaled

    ratios = (sample.got - unscaled) / scaled
    if not (is_finite := np.isfinite(ratios)).any():
        return
    factor = fit(predict, sample.got, sample.fmt, [float(np.median(ratios[is_finite]))])
    values = predict(factor)
    # Any output near zero is within the room of a tiny factor, so it must follow the results too.
    remaining, size = excess(sample.got, values, sample.fmt), np.abs(factor * scaled)
    if not factor or np.median(remaining[is_finite]) > REMAINDER * np.median(size[is_finite]):
        return
    # Where the room is wide, a factor just under 1 also fits a truncation.
    if misfit(sample, values) < misfit(sample, half_a_step_smaller(sample)):
        for prediction in if_it_fits(observed, values, factor_message(what, factor)):
            yield replace(prediction, is_fitted=True)


def scale_factor(observed: ContractionObservation) -> Iterator[Prediction]:
    reference_sample, contraction = (
        observed.reference_sample,
        observed.reference_sample.contraction,
    )
    if observed.fails_by_distance:
        yield from _scaled(observed, "output", 0.0)
        if isinstance(contraction, Matmul) and contraction.has_bias:
            yield from _scaled(observed, "product", contraction.bias_at(reference_sample.positions))
