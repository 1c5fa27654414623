"""Tests whether the errors go one way, by more than chance explains.

`one_sided_bias` counts the errors that lie outside the error bound. `mean_bias` averages those
inside it, of the whole output and of each row.
"""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from bf16cli.commands.check import thresholds
from bf16cli.commands.check.record import Direction
from bf16cli.commands.check.rms_ratio import errors_beside_baseline
from bf16cli.commands.check.sample import Sample
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array, spacing
from bf16cli.reference import thresholds as reference_thresholds
from bf16cli.reference.base import ErrorClass, ReferenceSample
from bf16cli.stats.positions import distinct_with_places
from bf16cli.stats.sums import how_many, norm, ratio


@fast_dataclass
class Bias:
    direction: Direction
    # The share of the errors that go that way.
    share: float
    # A mask of the sampled elements that have it. None means those outside the error bound.
    among: Array | None = None
    is_in_some_rows: bool = False


def directions(exact: Array) -> list[tuple[Direction, Array]]:
    """Each direction, with the sign that an error in that direction has at each reference."""
    outward, up = np.sign(exact), np.ones_like(exact)
    return [
        (Direction.TOWARD_ZERO, -outward),
        (Direction.AWAY_FROM_ZERO, outward),
        (Direction.DOWN, -up),
        (Direction.UP, up),
    ]


def _clearest(biases: Iterable[Bias]) -> Bias | None:
    return max(biases, key=lambda bias: bias.share, default=None)


def one_sided_bias(sample: Sample[ReferenceSample], accepted: ErrorClass) -> Bias | None:
    """The way that the errors of a worse class than `accepted` go, if they go one way."""
    if (baseline := sample.reference_sample.baseline) is not None:
        return _clearest(_biases_beyond_baseline(sample, baseline))
    if not sample.reference.bound.excuses_one_sided_errors:
        accepted = ErrorClass.FLUSHED
    if not sample.has_enough_errors_above(accepted):
        return None
    return _clearest(_one_sided_biases(sample, accepted))


def _one_sided_biases(sample: Sample[ReferenceSample], accepted: ErrorClass) -> Iterator[Bias]:
    usable = sample.is_distinct & np.isfinite(sample.got) & np.isfinite(sample.expected)
    outside = usable & (sample.error_classes > accepted)
    if how_many(outside) < thresholds.MIN_SAMPLES:
        return
    # An error bound may be wider on one side, which leaves only the other side's errors outside it.
    # So the errors inside it must go that way too, unless f32 arithmetic accounts for them.
    beyond_f32 = usable & (sample.error_classes > ErrorClass.FLUSHED)
    least_surplus = thresholds.SIGMAS * math.sqrt(how_many(beyond_f32))
    # A part that was left at zero must not give the rest a bias.
    is_unwritten = (sample.error_classes >= ErrorClass.OUTSIDE) & (sample.got == 0)
    averaged = usable & sample.is_random & sample.is_rounding_error & ~is_unwritten
    count = max(1, how_many(averaged))
    standard_error = thresholds.ERROR_DEVIATION_ULP / math.sqrt(count)
    ulps = ((sample.got - sample.exact) / spacing(sample.exact, sample.fmt)).clip(-1, 1)
    upward = np.sign(sample.got - sample.expected)
    for direction, signs in directions(sample.exact):
        along = upward * signs
        share = how_many(along[outside] > 0) / how_many(outside)
        mean = float((ulps * signs)[averaged].sum()) / count
        is_large = mean > thresholds.MIN_BIAS_ULP + thresholds.SIGMAS * standard_error
        least_share = thresholds.MAJORITY_SHARE if is_large else thresholds.ONE_SIDED_SHARE
        is_significant = float(along[beyond_f32].sum()) >= least_surplus
        if share >= least_share and is_significant and not _fits_stochastic_rounding(sample, signs):
            yield Bias(direction, share)


def _fits_stochastic_rounding(sample: Sample[ReferenceSample], signs: Array) -> bool:
    """Whether stochastic rounding would err so, as where all references lie just under a value."""
    usable = sample.is_random & np.isfinite(sample.got - sample.expected)
    # It leaves the expected value with a chance equal to the reference's distance from that.
    chances = ((sample.exact - sample.expected) * signs / spacing(sample.exact, sample.fmt))[usable]
    along, against = float(chances.clip(0).sum()), -float(chances.clip(max=0).sum())
    most_mismatches = along + against + thresholds.SIGMAS * math.sqrt(along)
    is_one_sided = along > thresholds.STOCHASTIC_ODDS * against
    return is_one_sided and how_many(usable & sample.differs) <= most_mismatches


def _biases_beyond_baseline(sample: Sample[ReferenceSample], baseline: Array) -> Iterator[Bias]:
    """A mean error that exceeds the baseline's by the baseline's whole rms error.

    Truncation's does so by 1.7 times: half a ULP, where rounding has an rms of 0.29.
    """
    exact, errors, trusted = errors_beside_baseline(sample, baseline)
    for direction, signs in directions(exact):
        if errors @ signs - abs(trusted @ signs) > exact.size + thresholds.SIGMAS * norm(errors):
            share = float((errors * signs > 0).mean())
            if share > thresholds.SHARE_BESIDE_BASELINE:
                yield Bias(direction, share)


def mean_bias(sample: Sample[ReferenceSample]) -> Bias | None:
    """The way that the errors go on average, if no correct kernel's do so as much."""
    max_bias, differing = sample.reference.bound.max_bias, sample.differs[sample.is_random].mean()
    # Errors of one ULP move the mean by their share, or by twice that at a power of two.
    if max_bias == math.inf or (2 * differing < max_bias and not sample.far.any()):
        return None
    # To replay the frameworks takes time, and can only excuse a bias.
    if not any(_mean_biases(sample, [])):
        return None
    return _clearest(_mean_biases(sample, list(sample.reference_sample.biased_framework_results())))


def _mean_biases(sample: Sample[ReferenceSample], frameworks: list[Array]) -> Iterator[Bias]:
    """`frameworks` holds the results of kernels that are known to be correct."""
    scale = _ErrorScale(sample, frameworks)
    if scale.weights.size < reference_thresholds.FEW_RESULTS:
        return
    errors = scale.errors_of(sample.got)
    correct = [scale.errors_of(values) for values in (sample.exact, *frameworks)]
    for direction, signs in directions(sample.exact[scale.mask]):
        along = errors * signs
        their_bias = max(abs(scale.mean(theirs * signs)) for theirs in correct)
        allowed = thresholds.MAX_FRAMEWORK_BIAS_RATIO * their_bias + sample.reference.bound.max_bias
        if scale.mean(along) > allowed + scale.mean_by_chance(along):
            yield Bias(direction, ratio(how_many(along > 0), how_many(along)), sample.differs)
        # A row may share an offset for many reasons, such as its rounded mean. A factor has few.
        elif direction.is_by_a_factor and (outlying := scale.in_outlying_rows(along)).any():
            rows = sample.reference_sample.rows
            among = sample.differs & np.isin(rows, rows[scale.mask][outlying])
            yield Bias(direction, 0, among, is_in_some_rows=True)


class _ErrorScale:
    """Measures errors in units of what a correct kernel errs at each element, and averages them."""

    def __init__(self, sample: Sample[ReferenceSample], frameworks: list[Array]) -> None:
        # The elements that are averaged: a fair sample, without those that fail by distance.
        mask = sample.is_random & sample.is_distinct & (sample.error_classes < ErrorClass.OUTSIDE)
        mask &= np.isfinite(sample.got + sample.expected + sample.exact)
        self.mask, self._expected, exact = mask, sample.expected[mask], sample.exact[mask]
        is_as_baseline = sample.error_classes == ErrorClass.AS_BASELINE
        # The errors that enter a mean. Those with a source other than rounding count as 0.
        self._is_counted = (sample.is_rounding_error | is_as_baseline)[mask]
        ulp = spacing(exact, sample.fmt)
        units = sample.reference_sample.bias_units(sample.fmt)[mask]
        for values in frameworks:
            noise = np.abs(values[mask] - exact) - ulp
            units = np.fmax(units, thresholds.UNITS_PER_FRAMEWORK_NOISE * noise)
        # Where the noise is many ULP, an element says little about a bias of half a ULP.
        self.weights = ulp / units
        self._units = units * max(1, thresholds.FINEST_ULP / sample.fmt.epsilon)
        self._rows = distinct_with_places(sample.reference_sample.rows[mask])[1]
        self._row_weights = self._sum_by_row(self.weights)

    def _sum_by_row(self, values: Array) -> Array:
        return np.bincount(self._rows, values)

    def errors_of(self, values: Array) -> Array:
        errors = np.nan_to_num((values[self.mask] - self._expected) / self._units)
        most = thresholds.MEAN_CLIP_UNITS
        clipped: Array = errors.clip(-most, most) * self._is_counted
        return clipped

    def mean(self, errors: Array) -> float:
        return float(errors @ self.weights / self.weights.sum())

    def mean_by_chance(self, errors: Array) -> float:
        """How far from 0 the mean of a correct kernel's errors may lie.

        The elements of a row share some roundings, so their errors are not independent.
        """
        total, deviations = self.weights.sum(), (errors - self.mean(errors)) * self.weights
        of_elements = thresholds.MEAN_SIGMAS * norm(deviations)
        if self._row_weights.sum() ** 2 < thresholds.MIN_ROWS * norm(self._row_weights) ** 2:
            # So few rows cannot show how much their means vary, so assume the most.
            of_rows = thresholds.SHARED_ROW_ULP * norm(self._row_weights)
            return float((of_elements + of_rows) / total)
        of_rows = thresholds.MEAN_SIGMAS * norm(self._sum_by_row(deviations))
        return float(max(of_elements, of_rows) / total)

    def in_outlying_rows(self, errors: Array) -> Array:
        """A mask of the elements in rows whose mean error is far above that of the other rows."""
        weights = self._row_weights
        means = self._sum_by_row(errors * self.weights) / weights
        squares = np.square((errors - means[self._rows]) * self.weights)
        by_chance = thresholds.MEAN_SIGMAS * np.sqrt(self._sum_by_row(squares)) / weights
        typical = float(np.median(np.abs(means)))
        limit = max(thresholds.SHARED_ROW_ULP, thresholds.OUTLYING_ROW_RATIO * typical)
        is_outlying = (weights >= thresholds.MIN_ROW_LENGTH) & (means - by_chance > limit)
        is_enough = how_many(is_outlying) >= thresholds.MIN_OUTLYING_ROWS
        mask: Array = is_outlying[self._rows] & (is_enough and weights.size >= thresholds.MIN_ROWS)
        return mask
