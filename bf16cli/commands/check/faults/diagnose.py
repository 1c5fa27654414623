"""Weighs the suspects against the output. A wrong cause is worse than none."""

import math
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np

from bf16cli.commands.check import thresholds
from bf16cli.commands.check.faults.model import FaultModel, Observation
from bf16cli.commands.check.faults.prediction import Prediction
from bf16cli.commands.check.record import Cause
from bf16cli.commands.check.sample import Sample
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array, spacing
from bf16cli.reference.base import ErrorClass, ReferenceSample
from bf16cli.stats.sums import how_many, ratio

# A suspect must account for this share of the blamed elements, and be right this often where its
# mistake would show. The second share is for a fitted value, which matches more by chance: of an
# output that is always one step low, truncation matches half, and the best factor 82%.
_MOST, _NEARLY_ALL = 0.75, 0.97
# A suspect is named only if luck would match as well less often than this.
_MAX_LUCK = 0.01
# And it fails an output only if less often than this. That takes 8 of 16 values, for truncation.
_PROOF_LUCK = 2e-5
# The chance that an unrelated gross error matches a prediction to the bit, and nearly.
_EXACT_BY_LUCK, _NEAR_BY_LUCK = 0.005, 0.2
# A fitted value matches a few elements whatever they are. It also matches a row or two, since a
# rounded total is a factor for its row.
_LEAST_FITTED_HITS, _LEAST_FITTED_ROWS = 4, 3


@fast_dataclass
class Diagnosis:
    prediction: Prediction
    cause: Cause
    # It fits so well that the output is wrong, even if each element is within the allowance.
    is_decisive: bool


def _luck(sample: Sample[ReferenceSample], prediction: Prediction, hits: Array) -> float:
    """The chance that errors which have another cause match this well."""
    if prediction.is_fitted and how_many(hits) < _LEAST_FITTED_HITS:
        return 1.0
    # An error of one step matches if it falls where the mistake shows, and goes its way.
    one_step_by_luck = how_many(prediction.shows) / (2 * prediction.shows.size)
    gross = hits & sample.far
    # An error of a few steps has few values to choose from.
    got, exact = (values[gross & prediction.exact] for values in (sample.got, sample.exact))
    exact_by_luck = np.fmax(spacing(exact, sample.fmt) / np.abs(got - exact) / 2, _EXACT_BY_LUCK)
    return float(
        one_step_by_luck ** how_many(hits & ~gross)
        * exact_by_luck.clip(max=1).prod()
        * _NEAR_BY_LUCK ** how_many(gross & ~prediction.exact)
    )


@fast_dataclass
class _Evidence:
    """A prediction beside the output. Elements that pose the same problem count once."""

    observed: Observation[ReferenceSample]
    prediction: Prediction

    @cached_property
    def _blamed(self) -> Array:
        return np.logical_and(self.observed.to_explain, self.observed.sample.is_distinct)

    @cached_property
    def _covered(self) -> float:
        """The share of the blamed elements that it accounts for."""
        return ratio(how_many(self._blamed & self.prediction.fits), how_many(self._blamed))

    @cached_property
    def _shows(self) -> Array:
        return np.logical_and(self.prediction.shows, self.observed.sample.is_distinct)

    @cached_property
    def _tested(self) -> Array:
        """Where it must be right. A replay need not match the errors of f32 itself."""
        error_classes = self.observed.sample.error_classes
        has_f32_error = (error_classes > ErrorClass.EXPECTED) & (
            error_classes <= ErrorClass.FLUSHED
        )
        return np.logical_and(self._shows, self.prediction.fits | ~has_f32_error)

    @cached_property
    def _hits(self) -> Array:
        """The mismatches that it predicts."""
        return np.logical_and(self._shows, self.prediction.fits & self.observed.sample.differs)

    def is_convincing(self) -> bool:
        prediction = self.prediction
        if prediction.refutations > (1 - _NEARLY_ALL) * how_many(self._shows):
            return False
        if not prediction.shows.any():
            # It only marks elements, so it must mark them all, and claim nothing of their values.
            return self._covered >= _NEARLY_ALL and not prediction.exact.any()
        needed = _NEARLY_ALL if prediction.is_fitted else _MOST
        return (
            self._covered >= needed
            and ratio(how_many(self._tested & prediction.fits), how_many(self._tested)) >= needed
            and _luck(self.observed.sample, prediction, self._hits & self._blamed) <= _MAX_LUCK
        )

    def is_decisive(self) -> bool:
        """Whether it gives many mismatches bit for bit, which no sound kernel would."""
        sample, prediction = self.observed.sample, self.prediction
        # A rounded constant is itself a factor or a parameter that is a little off.
        excused = ErrorClass.ROUNDED_CONSTANT if prediction.is_fitted else ErrorClass.FLUSHED
        witnesses = self._hits & prediction.exact & (sample.error_classes > excused)
        rows = np.unique(
            sample.reference_sample.positions[witnesses] // sample.reference.run_length
        ).size
        # In a small output, fewer will do if the mistake gives every element.
        is_whole = not prediction.is_fitted and bool(prediction.exact.all())
        return (
            (
                how_many(witnesses) >= thresholds.MIN_SAMPLES
                or (is_whole and _luck(sample, prediction, witnesses & ~sample.far) <= _PROOF_LUCK)
            )
            and (rows >= _LEAST_FITTED_ROWS or not prediction.is_fitted)
            and how_many(self._shows & prediction.exact) >= _NEARLY_ALL * how_many(self._tested)
            and self._covered >= _NEARLY_ALL
            # On some data, such as tiny inputs, a framework's own rounding looks like a mistake.
            and not any(
                how_many(witnesses & (values == sample.got)) >= _NEARLY_ALL * how_many(witnesses)
                for values in sample.reference_sample.framework_results()
            )
        )


def _weigh(
    observed: Observation[ReferenceSample], suspect: FaultModel[Any], prediction: Prediction
) -> Diagnosis | None:
    evidence, differs = _Evidence(observed, prediction), observed.sample.differs
    if not evidence.is_convincing():
        return None
    # Mismatches that any sound kernel may have are not for the mistake to explain.
    to_explain = differs & (prediction.fits | observed.to_explain)
    explained = ratio(how_many(differs & prediction.fits), how_many(to_explain))
    cause = Cause(suspect.id, explained, prediction.message, prediction.usual_in)
    is_decisive = prediction.is_decisive or (suspect.can_be_decisive and evidence.is_decisive())
    return Diagnosis(prediction, cause, is_decisive)


def _is_clearly_better(later: Prediction, earlier: Prediction, witnesses: Array) -> bool:
    if earlier.is_on_average:
        return bool(later.exact.any())
    # Where noise keeps both from matching every bit, a fit would win by matching the noise.
    is_noisy = later.is_fitted and later.exact.mean() < _NEARLY_ALL
    if is_noisy and earlier.exact.mean() >= _NEARLY_ALL:
        return False
    new, old = (later.fits, earlier.fits) if is_noisy else (later.exact, earlier.exact)
    gained, lost = how_many(new & ~old & witnesses), how_many(old & ~new & witnesses)
    # By two standard deviations of chance.
    return gained - lost > 2 * math.sqrt(gained + lost)


def diagnose(
    observed: Observation[ReferenceSample], suspects: Iterable[FaultModel[Any]]
) -> Diagnosis | None:
    best: Diagnosis | None = None
    for suspect in suspects:
        for prediction in suspect.predict(observed):
            if not best or _is_clearly_better(
                prediction, best.prediction, observed.sample.is_distinct
            ):
                best = _weigh(observed, suspect, prediction) or best
        # Nothing can do better than to match every bit.
        if best and best.prediction.exact.all():
            break
    return best
