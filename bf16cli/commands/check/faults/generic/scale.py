"""The fault of a missing or wrong factor on the whole output."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from bf16cli.commands.check.faults import thresholds
from bf16cli.commands.check.faults.fit import fit
from bf16cli.commands.check.faults.model import Observation
from bf16cli.commands.check.faults.prediction import Prediction, predict_values
from bf16cli.commands.check.sample import Sample
from bf16cli.formats.arrays import Array
from bf16cli.formats.printing import brief
from bf16cli.reference.base import ErrorClass, ReferenceSample
from bf16cli.stats.sums import norm

# A factor is fitted to at most this many elements.
_MAX_FITTED = 4096


def scale_factor(observed: Observation[ReferenceSample]) -> Iterator[Prediction]:
    sample = observed.sample
    ratios = sample.got / sample.exact
    usable = np.flatnonzero(np.isfinite(ratios) & (ratios != 0) & sample.is_distinct)
    if not usable.size or not observed.has_error_above(ErrorClass.FLUSHED):
        return
    usable = usable[:: 1 + usable.size // _MAX_FITTED]
    guess = float(np.median(ratios[usable]))
    # The factor may be applied before the result is rounded, or after. The second is tried only
    # for large errors, since a small factor would then fit any output that is always one ULP off.
    before, after = sample.exact, sample.expected.astype(np.float64)
    for values in (before, after) if sample.far.any() else (before,):
        factor = fit(partial(np.multiply, values[usable]), sample.got[usable], sample.fmt, [guess])
        if factor not in (0, 1):
            message = factor_message("output", factor)
            scaled = predict_values(sample, sample.stored(factor * values), message)
            fits = scaled.fits | _correct_without(sample, factor)
            yield replace(scaled, fits=fits, is_fitted=True)


def _correct_without(sample: Sample[ReferenceSample], factor: float) -> Array | bool:
    """Where the output passes once it is divided by the factor, if that is most of its error."""
    errors, residuals = sample.got - sample.exact, sample.got - factor * sample.exact
    is_finite = np.isfinite(errors)
    if norm(residuals[is_finite]) > thresholds.MAX_RESIDUAL * norm(errors[is_finite]):
        return False
    unscaled = sample.stored(sample.got / factor)
    return sample.classes_of(unscaled, np.ones(unscaled.size, bool)) < ErrorClass.ONE_ULP_OUTSIDE


def factor_message(what: str, factor: float) -> str:
    # A factor that is 1/n to three digits is also shown so, since n is often a count or a width.
    divisor = round(1 / factor)
    is_fraction = 2 < abs(divisor) < 2**31 and abs(divisor * factor - 1) < 1e-3
    fraction = f" (1/{divisor})" if is_fraction else ""
    return (
        f"The {what} is {brief(factor)}{fraction} times the expected one. Look for a scale that is"
        " missing, wrong or applied twice."
    )
