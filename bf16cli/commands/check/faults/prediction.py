"""What a suspect is given, and what it answers."""

import numpy as np

from bf16cli.commands.check.sample import Sample
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array
from bf16cli.formats.encoding import same_values
from bf16cli.reference.base import ReferenceSample
from bf16cli.stats.sums import how_many

# A gross error is accounted for when at most this share of it remains. The rest is the kernel's
# own rounding, which a replay need not know.
REMAINDER = 1 / 8


@fast_dataclass
class Prediction:
    """Each array has a bool for each element of the sample."""

    message: str
    # The output is as predicted, to the bit.
    exact: Array
    # It is as predicted, or nearly so.
    fits: Array
    # The mistake would change the result.
    shows: Array
    # Whether a value was fitted to the output. That matches much by chance.
    is_fitted: bool = False
    # Whether it predicts only the mean error, and so yields to any mistake that predicts values.
    is_on_average: bool = False
    # How many results are right where the mistake would put them far off.
    refutations: int = 0
    # The framework whose usual behaviour this is.
    usual_in: str | None = None
    # What the output is, if that places the failures better than their indexes.
    where: str | None = None
    # It fits so much better than the reference that the output is wrong, whatever is allowed.
    is_decisive: bool = False


def error_of(sample: Sample[ReferenceSample]) -> Array:
    """The error to be explained. It is capped, so that its REMAINDER is no more than noise."""
    error: Array = np.minimum(
        np.abs(sample.got - sample.exact), sample.reference_sample.noise / REMAINDER
    )
    return error


def nearly_equal(first: Array, second: Array, error: Array) -> Array:
    """Whether they differ by little, beside both the error to be explained and their own size."""
    near: Array = np.abs(first - second) <= REMAINDER * np.minimum(np.abs(error), np.abs(second))
    return near & np.isfinite(second)


def predicting(
    sample: Sample[ReferenceSample], values: Array, message: str, otherwise: Array | None = None
) -> Prediction:
    """That the output holds `values`.

    `otherwise` is what the same kernel gives without the mistake, if not the expected values.
    """
    exact = same_values(values, sample.got)
    shows = ~same_values(values, sample.expected if otherwise is None else otherwise)
    nearly = sample.far & nearly_equal(sample.got, values, error_of(sample))
    refutations = how_many(shows & sample.is_distinct & ~sample.differs & sample.is_far(values))
    return Prediction(message, exact, exact | nearly, shows, refutations=refutations)


def loosely(fits: Array, shows: Array, message: str) -> Prediction:
    """For a mistake that gives a range of values, and none to the bit."""
    return Prediction(message, np.zeros_like(fits), fits, shows)


def marking(marked: Array, message: str) -> Prediction:
    """For a mistake that says which elements are wrong, but not what they hold."""
    return loosely(marked, np.zeros_like(marked), message)
