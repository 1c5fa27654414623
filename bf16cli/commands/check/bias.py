"""A mean error that chance cannot explain, among errors that each lie inside the allowance."""

import math
from collections.abc import Iterator

import numpy as np

from bf16cli.commands.check.sample import Sample
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array, spacing
from bf16cli.reference.base import FEW_RESULTS, ErrorClass, ReferenceSample
from bf16cli.stats.sums import how_many, norm

# A mean is this many standard errors off by chance once in 15,000 outputs.
_SIGMAS = 4
# Beyond this many units an error is judged by itself, and must not decide the mean too.
_CLIPPED = 4
# The roundings that a row shares move all of it by up to about one step. Over many rows that
# averages out, as one over the root of their count.
_SHARED_STEPS = 1
# Fewer rows tell little of how their mean errors vary.
_FEWEST_ROWS = 8
# A kernel may have this many times the bias of the frameworks' own, since it rounds other steps.
_TIMES_THE_FRAMEWORKS = 1.5
# Where the frameworks err by more than a step, a unit is this many times the excess. Roundings that
# a whole output shares can be a third of such noise, as in JAX's gradient of cross_entropy.
_TIMES_THE_NOISE = 3
# A step is taken as no finer than this share of a value. Sound f32 sums and functions have biases
# of a few ULP, and a tenth of this is 3e-6.
_FINEST_STEP = 2.0**-15
# A row stands out if its mean error is this many times the median row's. Of 1,000 normal values the
# largest is about 5 times their median size.
_TIMES_THE_MEDIAN = 12


@fast_dataclass
class Bias:
    # As in "toward zero".
    direction: str
    # Of the errors, those that go that way.
    share: float
    # The sampled elements whose mean error it is, where it is not those outside the allowance.
    among: Array | None = None
    is_in_some_rows: bool = False


def directions(exact: Array) -> list[tuple[str, Array]]:
    """The two ways that a factor moves the values, and then the two of an offset."""
    outward, up = np.sign(exact), np.ones_like(exact)
    return [("toward zero", -outward), ("away from zero", outward), ("down", -up), ("up", up)]


class _Errors:
    """The errors of a fair sample, each in units of what a sound kernel errs there."""

    def __init__(self, sample: Sample[ReferenceSample], sound: list[Array]) -> None:
        """`sound` holds the results of kernels that are known to be right."""
        error_classes, self._sample = sample.error_classes, sample
        self.at = sample.is_random & sample.is_distinct & (error_classes < ErrorClass.OUTSIDE)
        self.at &= np.isfinite(sample.got + sample.expected + sample.exact)
        self.exact, self._expected = sample.exact[self.at], sample.expected[self.at]
        # What a kink, f32's range or a flush does is no rounding, and has a direction of its own.
        self._counts = (
            (error_classes < ErrorClass.CONVENTION) | (error_classes > ErrorClass.FLUSHED)
        )[self.at]
        units = sample.reference_sample.bias_units(sample.fmt)[self.at]
        step = spacing(self.exact, sample.fmt)
        for values in sound:
            noise = np.abs(values[self.at] - self.exact) - step
            units = np.fmax(units, _TIMES_THE_NOISE * noise)
        # Where the noise is many steps, an element says little of a bias of half a step.
        self.weights = step / units
        self._units = units * max(1, _FINEST_STEP / sample.fmt.epsilon)
        self.rows = np.unique(sample.reference_sample.rows[self.at], return_inverse=True)[1]

    def of(self, values: Array) -> Array:
        errors = np.nan_to_num((values[self.at] - self._expected) / self._units)
        clipped: Array = errors.clip(-_CLIPPED, _CLIPPED) * self._counts
        return clipped

    def mean(self, errors: Array) -> float:
        return float(errors @ self.weights / self.weights.sum())

    def by_chance(self, errors: Array) -> float:
        """How far the mean of a sound kernel's errors may lie from 0."""
        total, deviations = self.weights.sum(), (errors - self.mean(errors)) * self.weights
        row_weights = np.bincount(self.rows, self.weights)
        spread = _SIGMAS * norm(deviations)
        if row_weights.sum() ** 2 < _FEWEST_ROWS * norm(row_weights) ** 2:
            return float((spread + _SHARED_STEPS * norm(row_weights)) / total)
        return float(max(spread, _SIGMAS * norm(np.bincount(self.rows, deviations))) / total)

    def outlying_rows(self, errors: Array) -> Array:
        """Which elements lie in the rows whose mean error is far above the other rows'."""
        row_weights = np.bincount(self.rows, self.weights)
        means = np.bincount(self.rows, errors * self.weights) / row_weights
        deviations = np.square((errors - means[self.rows]) * self.weights)
        doubt = _SIGMAS * np.sqrt(np.bincount(self.rows, deviations)) / row_weights
        limit = max(_SHARED_STEPS, _TIMES_THE_MEDIAN * float(np.median(np.abs(means))))
        is_long = row_weights >= _FEWEST_ROWS
        is_outlying = is_long & (means - doubt > limit)
        # One row of a gradient may cancel far more than the others.
        is_sure = row_weights.size >= _FEWEST_ROWS and how_many(is_outlying) > 1
        outlying: Array = is_outlying[self.rows] & is_sure
        return outlying


def _leans(sample: Sample[ReferenceSample], sound: list[Array]) -> Iterator[Bias]:
    errors = _Errors(sample, sound)
    if errors.weights.size < FEW_RESULTS:
        return
    own, others = errors.of(sample.got), [errors.of(values) for values in (sample.exact, *sound)]
    for number, (direction, signs) in enumerate(directions(errors.exact)):
        along = own * signs
        usual = _TIMES_THE_FRAMEWORKS * max(abs(errors.mean(other * signs)) for other in others)
        share = how_many(along > 0) / max(1, how_many(along))
        if errors.mean(along) > usual + sample.reference.most_bias + errors.by_chance(along):
            yield Bias(direction, share, sample.differs)
        # A row may share an offset for many reasons, such as its rounded mean. A factor has few.
        elif number < 2 and (is_outlying := errors.outlying_rows(along)).any():
            rows = sample.reference_sample.rows
            yield Bias(
                direction, 0, sample.differs & np.isin(rows, rows[errors.at][is_outlying]), True
            )


def mean_lean(sample: Sample[ReferenceSample]) -> Bias | None:
    """The way that the errors go on average, if no sound kernel's do so as much."""
    most_bias, differing = sample.reference.most_bias, sample.differs[sample.is_random].mean()
    # Errors of one step move the mean by no more than their share.
    if most_bias == math.inf or (2 * differing < most_bias and not sample.far.any()):
        return None
    # To replay the frameworks takes time, and can only excuse a bias.
    if not any(_leans(sample, [])):
        return None
    leans = _leans(sample, list(sample.reference_sample.biased_framework_results()))
    return max(leans, key=lambda lean: lean.share, default=None)
