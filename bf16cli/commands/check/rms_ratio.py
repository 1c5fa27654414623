"""Tests whether errors that are each small are too large together, by their rms."""

import math

import numpy as np

from bf16cli.commands.check import thresholds
from bf16cli.commands.check.sample import Sample
from bf16cli.formats.arrays import Array, spacing
from bf16cli.reference.base import ErrorClass, ReferenceSample
from bf16cli.stats.sums import how_many, norm


def has_excess_rms(sample: Sample[ReferenceSample], accepted: ErrorClass) -> bool:
    """Whether the rms error is more than any correct kernel's, or than the baseline allows.

    Errors up to the class `accepted` are inside the error bound.
    """
    if (baseline := sample.reference_sample.baseline) is not None:
        _, errors, _ = errors_beside_baseline(sample, baseline)
        baseline_norm = math.sqrt(max(1, errors.size))
        return norm(errors) > thresholds.MAX_BASELINE_RATIO * (baseline_norm + thresholds.SIGMAS)
    if not sample.has_enough_errors_above(accepted):
        return False
    usable = sample.is_distinct & sample.is_random & np.isfinite(sample.got - sample.exact)
    if how_many(usable & (sample.error_classes > accepted)) < thresholds.MIN_SAMPLES:
        return False
    usable &= sample.is_rounding_error
    exact, units = sample.exact[usable], sample.reference_sample.error_units(sample.fmt)[usable]
    most = thresholds.RMS_CLIP_UNITS
    errors = ((sample.got[usable] - exact) / units).clip(-most, most)
    rms_ratio = norm(errors) / _rounding_norm(sample, exact, units)
    # The rms of a few errors varies more by chance.
    return rms_ratio > thresholds.MAX_RMS_RATIO * (1 + 1 / math.sqrt(errors.size))


def errors_beside_baseline(
    sample: Sample[ReferenceSample], baseline: Array
) -> tuple[Array, Array, Array]:
    """The references, the output's errors and the baseline's, in units of the baseline's rms."""
    is_finite = np.isfinite(sample.got + sample.exact + baseline)
    usable = sample.is_distinct & sample.is_random & is_finite
    exact, units = sample.exact[usable], sample.reference_sample.bias_units(sample.fmt)[usable]
    errors, trusted = ((values[usable] - exact) / units for values in (sample.got, baseline))
    # A baseline counts as no better than correct rounding.
    rms = max(norm(trusted), _rounding_norm(sample, exact, units)) / math.sqrt(max(1, exact.size))
    return exact, errors / rms, trusted / rms


def _rounding_norm(sample: Sample[ReferenceSample], exact: Array, units: Array) -> float:
    """The L2 error to expect of rounding to nearest, whose variance is a twelfth of a ULP's."""
    return norm(spacing(exact, sample.fmt) / units) / math.sqrt(12)
