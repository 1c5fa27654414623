"""What a suspect is given, and what it answers."""

from dataclasses import dataclass
from typing import Generic

import numpy as np

from bf16cli.analysis.judging.sample import Part, Sample
from bf16cli.analysis.judging.standard import Excerpt
from bf16cli.analysis.judging.where import Structure
from bf16cli.formats.arrays import Array
from bf16cli.formats.encoding import same_values
from bf16cli.measures.sums import how_many

# A gross error is accounted for when at most this share of it remains. The rest is the kernel's
# own rounding, which a replay need not know.
REMAINDER = 1 / 8


@dataclass(frozen=True)
class Case(Generic[Part]):
    sample: Sample[Part]
    # The elements that call for an explanation.
    blamed: Array
    structure: Structure | None


@dataclass(frozen=True)
class Prediction:
    message: str
    # Where the output is as predicted, to the bit; and where it is so or nearly so.
    exact: Array
    fits: Array
    # Where the mistake would show.
    shows: Array
    # A fitted value can match much by chance, so it must match nearly all.
    is_fitted: bool = False
    # How many results are right where the mistake would put them far off.
    refutations: int = 0
    # The framework whose usual behaviour this is.
    usual_in: str | None = None
    # What the output is, if that places the failures better than their indexes.
    where: str | None = None
    # It fits so much better than the reference that the output is wrong, whatever is allowed.
    is_proof: bool = False


def error_of(sample: Sample[Excerpt]) -> Array:
    """The error to be explained, capped so that no more than the noise may remain of it."""
    error: Array = np.minimum(np.abs(sample.got - sample.exact), sample.excerpt.noise / REMAINDER)
    return error


def nearly_equal(first: Array, second: Array, error: Array) -> Array:
    """Whether they differ by little, beside both the error to be explained and their own size."""
    near: Array = np.abs(first - second) <= REMAINDER * np.minimum(np.abs(error), np.abs(second))
    return near & np.isfinite(second)


def predicting(
    sample: Sample[Excerpt], values: Array, message: str, otherwise: Array | None = None
) -> Prediction:
    """`otherwise` is what the same kernel gives without the mistake, if not the expected values."""
    exact = same_values(values, sample.got)
    shows = ~same_values(values, sample.expected if otherwise is None else otherwise)
    nearly = sample.far & nearly_equal(sample.got, values, error_of(sample))
    refutations = how_many(shows & sample.is_witness & ~sample.differs & sample.is_far(values))
    return Prediction(message, exact, exact | nearly, shows, refutations=refutations)


def marking(marked: Array, message: str) -> Prediction:
    """For a mistake that says which elements are wrong, but not what they hold."""
    return Prediction(message, np.zeros(marked.size, bool), marked, np.zeros(marked.size, bool))
