"""The rule of evidence that every prediction must meet. A wrong cause is worse than none."""

from functools import cached_property

import numpy as np

from bf16cli.commands.check import thresholds as check_thresholds
from bf16cli.commands.check.faults import thresholds
from bf16cli.commands.check.faults.prediction import Prediction
from bf16cli.commands.check.sample import Sample
from bf16cli.formats.arrays import Array, spacing
from bf16cli.reference.base import ErrorClass, ReferenceSample
from bf16cli.stats.sums import how_many, ratio


class Evidence:
    """How well a prediction agrees with the output.

    Only distinct samples count, since elements with the same inputs are right or wrong together.
    """

    def __init__(
        self, sample: Sample[ReferenceSample], to_explain: Array, prediction: Prediction
    ) -> None:
        self.sample, self.prediction = sample, prediction
        self._to_explain: Array = to_explain & sample.is_distinct
        self._affected: Array = prediction.affected & sample.is_distinct

    def is_convincing(self) -> bool:
        """Whether the fault may be named as the cause."""
        prediction = self.prediction
        if prediction.counterexamples > (1 - thresholds.NEARLY_ALL) * how_many(self._affected):
            return False
        if not prediction.affected.any():
            # It gives only positions. A prediction of values that changes nothing does not count.
            return self._share_explained >= thresholds.NEARLY_ALL and not prediction.matches.any()
        needed = thresholds.NEARLY_ALL if prediction.is_fitted else thresholds.MIN_EXPLAINED
        return (
            self._share_explained >= needed
            and ratio(how_many(self._tested & prediction.fits), how_many(self._tested)) >= needed
            and self._chance_of(self._predicted_errors & self._to_explain) <= thresholds.MAX_CHANCE
        )

    def is_plausible(self) -> bool:
        """For a part of the sample: whether the fault may be convincing on the whole of it."""
        least, fitting = thresholds.MIN_SCREENED_SHARE, self._tested & self.prediction.fits
        return self._share_explained >= least and how_many(fitting) >= least * how_many(
            self._tested
        )

    def is_decisive(self) -> bool:
        """Whether it predicts so many errors bit for bit that the kernel must have the fault."""
        sample, prediction = self.sample, self.prediction
        # A correct kernel's rounded constant acts as a factor or a parameter that is slightly off.
        accepted = ErrorClass.ROUNDED_CONSTANT if prediction.is_fitted else ErrorClass.FLUSHED
        matched = self._predicted_errors & prediction.matches & (sample.error_classes > accepted)
        return (
            self._are_enough(matched)
            and how_many(self._affected & prediction.matches)
            >= thresholds.NEARLY_ALL * how_many(self._tested)
            and self._share_explained >= thresholds.NEARLY_ALL
            and not self._a_framework_gives(matched)
        )

    @cached_property
    def _share_explained(self) -> float:
        return ratio(how_many(self._to_explain & self.prediction.fits), how_many(self._to_explain))

    @cached_property
    def _tested(self) -> Array:
        """Where the prediction must be right. It need not match the errors of f32 itself."""
        classes = self.sample.error_classes
        has_f32_error = (classes > ErrorClass.EXPECTED) & (classes <= ErrorClass.FLUSHED)
        return np.logical_and(self._affected, self.prediction.fits | ~has_f32_error)

    @cached_property
    def _predicted_errors(self) -> Array:
        return np.logical_and(self._affected, self.prediction.fits & self.sample.differs)

    def _chance_of(self, predicted: Array) -> float:
        """The probability that errors with another cause would fit at all of these elements."""
        sample, prediction = self.sample, self.prediction
        if prediction.is_fitted and how_many(predicted) < thresholds.MIN_FITTED_MATCHES:
            return 1.0
        # An error of one ULP fits if it falls on an affected element, and goes the right way.
        one_ulp_chance = how_many(prediction.affected) / (2 * prediction.affected.size)
        # An error of up to n ULP has 2n values to choose from. A predicted NaN is never chance.
        far = predicted & sample.far
        got, exact = (values[far & prediction.matches] for values in (sample.got, sample.exact))
        match_chances = spacing(exact, sample.fmt) / np.abs(got - exact) / 2
        return float(
            one_ulp_chance ** how_many(predicted & ~far)
            * np.nan_to_num(match_chances).clip(max=1).prod()
            * thresholds.NEAR_MATCH_CHANCE ** how_many(far & ~prediction.matches)
        )

    def _are_enough(self, matched: Array) -> bool:
        """Whether these errors, each predicted bit for bit, are enough to rule out chance."""
        sample, prediction = self.sample, self.prediction
        are_many = how_many(matched) >= check_thresholds.MIN_SAMPLES
        if prediction.is_fitted:
            # In a reduction, a run of the sample is a row.
            rows = (
                sample.reference_sample.positions[matched] // sample.reference.sampling.run_length
            )
            return are_many and np.unique(rows).size >= thresholds.MIN_FITTED_ROWS
        # In a small output fewer will do, if the prediction matches every element.
        return are_many or (
            bool(prediction.matches.all())
            and self._chance_of(matched & ~sample.far) <= thresholds.MAX_DECISIVE_CHANCE
        )

    def _a_framework_gives(self, matched: Array) -> bool:
        """On some data, such as tiny inputs, a framework's own rounding looks like a fault."""
        needed = thresholds.NEARLY_ALL * how_many(matched)
        return any(
            how_many(matched & (values == self.sample.got)) >= needed
            for values in self.sample.reference_sample.framework_results()
        )
