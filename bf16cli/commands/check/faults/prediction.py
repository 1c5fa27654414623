"""What a fault model says of the output, and the three usual ways to say it."""

import numpy as np

from bf16cli.commands.check.faults import thresholds
from bf16cli.commands.check.sample import Sample
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array
from bf16cli.formats.encoding import same_values
from bf16cli.reference.base import ReferenceSample
from bf16cli.stats.sums import how_many


@fast_dataclass
class Prediction:
    """One variant of a fault, compared with the output. Each array is a mask of the sample."""

    # What is wrong with the kernel, and what to change.
    message: str
    # Where the output equals the prediction. That means bit for bit, except under the noise of a
    # matmul or an attention, where it means that the prediction accounts for the error.
    matches: Array
    # Where the output equals the prediction or lies near it.
    fits: Array
    # Where the fault would change the result.
    affected: Array
    # Whether a value was fitted to the output. Such a prediction matches more by chance.
    is_fitted: bool = False
    # Whether it predicts only the mean error. Any prediction of the values themselves replaces it.
    is_on_average: bool = False
    # The number of results that are right although the fault would put them far off.
    counterexamples: int = 0
    # The framework that usually behaves in this way.
    usual_in: str | None = None
    # A description of the whole output, if that says more than the indexes of its failures.
    where: str | None = None
    # Whether the model has found the match decisive by a test of its own.
    is_decisive: bool = False


def predict_values(
    sample: Sample[ReferenceSample], values: Array, message: str, without_fault: Array | None = None
) -> Prediction:
    """Predicts that the output holds `values`.

    `without_fault` is what the same kernel would otherwise give, if not the expected values.
    """
    matches = same_values(values, sample.got)
    affected = ~same_values(values, sample.expected if without_fault is None else without_fault)
    is_near = sample.far & nearly_equal(sample.got, values, error_to_explain(sample))
    is_counterexample = affected & sample.is_distinct & ~sample.differs & sample.is_far(values)
    return Prediction(
        message, matches, matches | is_near, affected, counterexamples=how_many(is_counterexample)
    )


def predict_range(fits: Array, affected: Array, message: str) -> Prediction:
    """For a fault that gives each result a range of values. `fits` is where the output is in it."""
    return Prediction(message, np.zeros_like(fits), fits, affected)


def predict_positions(is_wrong: Array, message: str) -> Prediction:
    """For a fault that says which elements are wrong, but not what they hold."""
    return predict_range(is_wrong, np.zeros_like(is_wrong), message)


def error_to_explain(sample: Sample[ReferenceSample]) -> Array:
    """Each element's error, for `nearly_equal`.

    A prediction may miss by a share of the error. The cap keeps it from missing a huge error by
    more than the noise of a replay.
    """
    cap = sample.reference_sample.replay_noise / thresholds.MAX_RESIDUAL
    error: Array = np.minimum(np.abs(sample.got - sample.exact), cap)
    return error


def nearly_equal(first: Array, second: Array, error: Array) -> Array:
    """Where their difference is small beside both the error to explain and their own size."""
    tolerance = thresholds.MAX_RESIDUAL * np.minimum(np.abs(error), np.abs(second))
    is_near: Array = np.abs(first - second) <= tolerance
    return is_near & np.isfinite(second)
