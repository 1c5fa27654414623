"""Mistakes that say which elements are wrong, but not what they hold."""

from collections.abc import Iterator

import numpy as np

from bf16cli.commands.check import thresholds
from bf16cli.commands.check.bias import directions
from bf16cli.commands.check.faults.model import Observation
from bf16cli.commands.check.faults.prediction import Prediction, marking
from bf16cli.commands.check.sample import Sample
from bf16cli.formats.arrays import Array
from bf16cli.reference.base import ErrorClass, ReferenceSample
from bf16cli.stats.sums import how_many

AT_SPECIAL_VALUES = (
    "It is wrong only where an input or the result is NaN, infinite or masked. Look for inf - inf"
    " or 0*inf, and for a min, max or comparison that drops a NaN."
)
# Errors of up to this many epsilons, four roundings, are noise unless they go one way.
_NOISE_EPSILONS = 2
_ONE_SIDED = 0.95


def special_values(observed: Observation[ReferenceSample]) -> Iterator[Prediction]:
    yield marking(~np.isfinite(observed.sample.exact), AT_SPECIAL_VALUES)


def _is_sorted(values: Array) -> bool:
    rises = np.sign(np.diff(values))
    return bool(rises.size > 8 and abs(np.nansum(rises)) > 0.9 * rises.size)


def _is_plain_noise(sample: Sample[ReferenceSample], blamed: Array, inside: Array) -> bool:
    """Whether the part may only have been computed in another order, as a cached step is."""
    errors, sizes = (sample.got - sample.exact)[blamed], np.abs(sample.exact)
    typical = np.median(sizes[inside | blamed])
    share = np.median(np.abs(errors) / np.maximum(sizes[blamed], typical))
    if share < sample.reference.most_noise:
        return True
    return share < _NOISE_EPSILONS * sample.fmt.epsilon and not any(
        how_many(errors * signs > 0) >= max(thresholds.MIN_SAMPLES, _ONE_SIDED * errors.size)
        for _, signs in directions(sample.exact[blamed])
    )


def region(observed: Observation[ReferenceSample]) -> Iterator[Prediction]:
    sample, reference_sample, pattern = (
        observed.sample,
        observed.reference_sample,
        observed.pattern,
    )
    if pattern is None:
        return
    # On sorted inputs, a range of indexes may only be a range of values. A tail or a lane is not.
    if (
        _is_sorted(reference_sample.first_input[observed.to_explain])
        and not pattern.is_tail_or_lanes
    ):
        return
    inside = pattern.holds(sample.reference.order.flat(reference_sample.positions))
    if _is_plain_noise(sample, observed.to_explain, inside):
        return
    # It is no region if a quarter as many errors of the same size lie outside it, or its worst.
    errors = np.nan_to_num(np.abs(sample.got - sample.exact), nan=np.inf)
    is_as_wrong = (errors >= np.median(errors[observed.to_explain])) & (
        sample.error_classes > ErrorClass.FLUSHED
    )
    stands_out = 4 * how_many(is_as_wrong & ~inside) < how_many(observed.to_explain)
    stands_out &= (
        errors[is_as_wrong & ~inside].max(initial=0) < errors[observed.to_explain].max() / 2
    )
    # Nor is it one if the rest is only right because it is zero, as ignored rows are.
    if stands_out and (~inside & (sample.expected != 0)).any():
        is_rest_right = not (~inside & (sample.error_classes > ErrorClass.ROUNDED_STEPS)).any()
        rest = "right" if is_rest_right else "less wrong"
        message = f"The rest is {rest}, so check the bounds, masks and offsets of that part."
        yield marking(inside, message)
