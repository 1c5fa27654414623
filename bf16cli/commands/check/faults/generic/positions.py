"""Faults that say which elements are wrong, but not what they hold."""

from collections.abc import Iterator

import numpy as np

from bf16cli.commands.check import thresholds as check_thresholds
from bf16cli.commands.check.bias import directions
from bf16cli.commands.check.faults import thresholds
from bf16cli.commands.check.faults.model import Observation
from bf16cli.commands.check.faults.prediction import Prediction, predict_positions
from bf16cli.commands.check.sample import Sample
from bf16cli.formats.arrays import Array
from bf16cli.reference.base import ErrorClass, ReferenceSample
from bf16cli.stats.sums import how_many

SPECIAL_VALUES_MESSAGE = (
    "It is wrong only where an input or the result is NaN, infinite or masked. Look for inf - inf"
    " or 0*inf, and for a min, max or comparison that drops a NaN."
)


def special_values(observed: Observation[ReferenceSample]) -> Iterator[Prediction]:
    """The output is wrong only where the reference is NaN or infinite."""
    yield predict_positions(~np.isfinite(observed.sample.exact), SPECIAL_VALUES_MESSAGE)


def region(observed: Observation[ReferenceSample]) -> Iterator[Prediction]:
    """The output is wrong in one part, such as a tile, the end of each row, or some lanes."""
    sample, pattern, at = observed.sample, observed.pattern, observed.to_explain
    if pattern is None:
        return
    # On sorted inputs, a range of indexes may only be a range of values. A tail or a lane is not.
    if is_sorted(sample.reference_sample.first_input[at]) and not pattern.is_tail_or_lanes:
        return
    inside = pattern.holds(sample.reference.order.flat(sample.reference_sample.positions))
    if _is_only_noisy(sample, at, inside) or not stands_out(sample, at, inside):
        return
    # The rest says nothing if it is right only because it is zero, as ignored rows are.
    if (~inside & (sample.expected != 0)).any():
        is_rest_right = not (~inside & (sample.error_classes > ErrorClass.ROUNDED_STEPS)).any()
        rest = "right" if is_rest_right else "less wrong"
        message = f"The rest is {rest}, so check the bounds, masks and offsets of that part."
        yield predict_positions(inside, message)


def is_sorted(values: Array) -> bool:
    """Whether the values rise, or fall, nearly throughout."""
    if values.size < thresholds.MIN_SORTED_COUNT:
        return False
    rises = np.sign(np.diff(values))
    return bool(abs(np.nansum(rises)) > thresholds.MIN_SORTED_SHARE * rises.size)


def _is_only_noisy(sample: Sample[ReferenceSample], to_explain: Array, inside: Array) -> bool:
    """Whether the part may just have been summed in another order, as a cached token is."""
    errors, sizes = (sample.got - sample.exact)[to_explain], np.abs(sample.exact)
    typical_size = np.median(sizes[inside | to_explain])
    relative_error = np.median(np.abs(errors) / np.maximum(sizes[to_explain], typical_size))
    if relative_error < sample.reference.bound.min_region_error:
        return True
    is_small = relative_error < thresholds.REGION_NOISE_EPSILONS * sample.fmt.epsilon
    one_sided = max(check_thresholds.MIN_SAMPLES, thresholds.REGION_ONE_SIDED * errors.size)
    return is_small and not any(
        how_many(errors * signs > 0) >= one_sided
        for _, signs in directions(sample.exact[to_explain])
    )


def stands_out(sample: Sample[ReferenceSample], to_explain: Array, inside: Array) -> bool:
    """Whether the errors outside the part are clearly fewer and smaller than those in it."""
    errors = np.nan_to_num(np.abs(sample.got - sample.exact), nan=np.inf)
    own = errors[to_explain]
    is_as_wrong = (errors >= np.median(own)) & (sample.error_classes > ErrorClass.FLUSHED)
    others = errors[is_as_wrong & ~inside]
    return bool(
        others.size < thresholds.MAX_COUNT_OUTSIDE_REGION * own.size
        and others.max(initial=0) < thresholds.MAX_ERROR_OUTSIDE_REGION * own.max()
    )
