"""Tests whether an output shows the noise of rounded intermediate results or constants.

Such rounding causes small errors all over the output, and a few large ones where terms cancel. If
the rest of the output is exact, it is no excuse for a large error.
"""

import numpy as np

from bf16cli.commands.check import thresholds
from bf16cli.commands.check.sample import Sample
from bf16cli.formats.arrays import Array, spacing
from bf16cli.reference import thresholds as reference_thresholds
from bf16cli.reference.base import ErrorClass, ReferenceSample
from bf16cli.stats.sums import how_many, norm


def shows_rounding(sample: Sample[ReferenceSample]) -> bool:
    if not sample.reference.bound.needs_visible_rounding:
        return True
    if sample.reference.order.count < reference_thresholds.FEW_RESULTS:
        return _errs_like_a_framework(sample)
    has_few_peaks = _dominant_results(sample) < thresholds.MIN_DOMINANT_RESULTS
    if has_few_peaks and not _errs_like_a_framework(sample):
        return False
    # An element has "moved" if only such rounding explains its error.
    near = sample.is_distinct & sample.is_random & ~sample.far & np.isfinite(sample.expected)
    moved = how_many(near & (sample.error_classes > ErrorClass.FLUSHED))
    # The second test would do alone, but it computes more error bounds.
    return _is_enough(moved, how_many(near)) or _is_enough(moved, _count_movable(sample, near))


def _is_enough(moved: int, movable: int) -> bool:
    """Whether rounding shows in enough elements, or else could show in too few to tell."""
    return movable < thresholds.MIN_MOVABLE or moved > thresholds.MIN_MOVED_SHARE * movable


def _count_movable(sample: Sample[ReferenceSample], mask: Array) -> int:
    """How many of those elements rounding could move by two ULP, and so would be seen to move."""
    expected, two_ulp = sample.expected, 2 * spacing(sample.expected, sample.fmt)
    above, below = (
        sample.classes_of(sample.stored(expected + by), mask) for by in (two_ulp, -two_ulp)
    )
    least = np.minimum(above, below)
    return how_many((least > ErrorClass.FLUSHED) & (least < ErrorClass.ONE_ULP_OUTSIDE))


def _dominant_results(sample: Sample[ReferenceSample]) -> float:
    """About how many results make up the output's norm. A peaked softmax has one in each row."""
    finite = sample.exact[np.isfinite(sample.exact)]
    shares = np.square(finite / (norm(finite) or 1))
    return 1 / (float(shares @ shares) or 1)


def _errs_like_a_framework(sample: Sample[ReferenceSample]) -> bool:
    """A few results cannot show noise, so a large error must be the one that a framework makes."""
    finite = np.isfinite(sample.got + sample.exact)
    got, exact = sample.got[finite], sample.exact[finite]
    error, ulp = norm(got - exact), norm(spacing(got, sample.fmt))
    if error <= reference_thresholds.EPSILONS_OF_FEW * sample.fmt.epsilon * norm(exact):
        return True
    if error <= thresholds.MAX_ULP_OF_FEW * ulp:
        return True
    slack = max(ulp, thresholds.MAX_UNREPLAYED_SHARE * error)
    replays = sample.reference_sample.framework_results()
    return any(norm(got - replay[finite]) <= slack for replay in replays)
