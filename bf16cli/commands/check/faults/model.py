"""A fault model, and the observation that it is asked to explain."""

from collections.abc import Callable, Iterable
from dataclasses import field
from typing import Any, Generic, TypeVar

from bf16cli.commands.check.faults.prediction import Prediction
from bf16cli.commands.check.index_patterns import IndexPattern
from bf16cli.commands.check.sample import AnyReferenceSample, Sample
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array
from bf16cli.reference.base import ErrorClass, ReferenceSample
from bf16cli.report.ids import Id

_Result = TypeVar("_Result")


@fast_dataclass
class Observation(Generic[AnyReferenceSample]):
    """A sample of the output, and what is known of its errors."""

    sample: Sample[AnyReferenceSample]
    # A mask of the sampled elements whose errors a cause must explain.
    to_explain: Array
    # The rows, columns or lanes in which the failures lie, if they form a pattern.
    pattern: IndexPattern | None
    # Whether the errors go one way.
    has_bias: bool
    _cache: dict[object, Any] = field(default_factory=dict)

    @property
    def reference_sample(self) -> AnyReferenceSample:
        return self.sample.reference_sample

    def at(self, places: Array) -> "Observation[ReferenceSample]":
        """A part of it."""
        part, to_explain = self.sample.at(places), self.to_explain[places]
        return Observation(part, to_explain, self.pattern, self.has_bias)

    def cached(self, compute: Callable[["Observation[AnyReferenceSample]"], _Result]) -> _Result:
        """Returns `compute(self)`, which is computed once however many fault models ask for it."""
        if compute not in self._cache:
            self._cache[compute] = compute(self)
        result: _Result = self._cache[compute]
        return result

    def has_error_above(self, error_class: ErrorClass) -> bool:
        """Whether some element's error is of a worse class than this one."""
        return bool(self.sample.error_classes.max() > error_class)

    @property
    def exceeds_bound(self) -> bool:
        """Whether some element is outside its error bound, if only by one ULP."""
        return self.has_error_above(ErrorClass.ROUNDED_STEPS)

    @property
    def fails_by_distance(self) -> bool:
        """Whether some element is so far outside its error bound that it alone fails the output."""
        return self.has_error_above(ErrorClass.ONE_ULP_OUTSIDE)


@fast_dataclass(eq=False)
class FaultModel(Generic[AnyReferenceSample]):
    """One row of a table of fault models."""

    # The cause that is reported if a prediction matches the output.
    id: Id
    # Gives a prediction for each variant of the fault, and none if the fault cannot be present.
    predict: Callable[[Observation[AnyReferenceSample]], Iterable[Prediction]]
    # The type of reference sample that `predict` needs.
    applies_to: type[AnyReferenceSample]
    # Whether a close match fails an output even if every element is within its error bound.
    can_be_decisive: bool = True
    # Whether it is tried even if every error is small enough to be the noise of f32 arithmetic.
    is_tried_within_noise: bool = False
    # Whether a part of the sample can rule it out. Not so if it looks at the errors as a whole.
    can_be_screened: bool = True
    # Whether it is tried after the other models of the same cause. By default a generic model is
    # tried before those of a particular kind of reference.
    is_fallback: bool = False
