"""Tries the fault models in turn, and keeps the prediction that explains the output best."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from bf16cli.commands.check.faults import thresholds
from bf16cli.commands.check.faults.evidence import Evidence
from bf16cli.commands.check.faults.model import FaultModel, Observation
from bf16cli.commands.check.faults.prediction import Prediction
from bf16cli.commands.check.record import Cause
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array
from bf16cli.reference.base import ReferenceSample
from bf16cli.stats.sums import how_many, ratio


@fast_dataclass
class Diagnosis:
    prediction: Prediction
    cause: Cause
    # Whether it fits so well that the output fails, even if each element is within its error bound.
    is_decisive: bool


def diagnose(
    observed: Observation[ReferenceSample], models: Iterable[FaultModel[Any]]
) -> Diagnosis | None:
    """The first convincing prediction, unless a later one is convincing and clearly better."""
    best: Diagnosis | None = None
    for model in _screened(observed, models):
        for prediction in model.predict(observed):
            if best and not is_clearly_better(
                prediction, best.prediction, observed.sample.is_distinct
            ):
                continue
            evidence = Evidence(observed.sample, observed.to_explain, prediction)
            if evidence.is_convincing():
                explained = _share_of_mismatches(observed, prediction)
                cause = Cause(model.id, explained, prediction.message, prediction.usual_in)
                is_decisive = prediction.is_decisive or (
                    model.can_be_decisive and evidence.is_decisive()
                )
                best = Diagnosis(prediction, cause, is_decisive)
        # Nothing can do better than to match every element.
        if best and best.prediction.matches.all():
            break
    return best


def _screened(
    observed: Observation[ReferenceSample], models: Iterable[FaultModel[Any]]
) -> Iterator[FaultModel[Any]]:
    """Leaves out the models that fail on a small part of a large sample, as nearly all do."""
    sample = observed.sample
    if not sample.is_worth_screening:
        yield from models
        return
    part = observed.at(sample.near_some(observed.to_explain & sample.is_distinct))
    for model in models:
        evidence = (Evidence(part.sample, part.to_explain, each) for each in model.predict(part))
        if not model.can_be_screened or any(each.is_plausible() for each in evidence):
            yield model


def is_clearly_better(later: Prediction, earlier: Prediction, is_distinct: Array) -> bool:
    """A sign test, over the distinct samples that one predicts and the other does not."""
    if earlier.is_on_average:
        return bool(later.matches.any())
    # Where noise keeps both from matching every bit, a fitted value would win by fitting the noise.
    is_noisy_fit = later.is_fitted and later.matches.mean() < thresholds.NEARLY_ALL
    if is_noisy_fit and earlier.matches.mean() >= thresholds.NEARLY_ALL:
        return False
    new, old = (later.fits, earlier.fits) if is_noisy_fit else (later.matches, earlier.matches)
    gained, lost = how_many(new & ~old & is_distinct), how_many(old & ~new & is_distinct)
    return gained - lost > thresholds.BETTER_BY_SIGMAS * math.sqrt(gained + lost)


def _share_of_mismatches(observed: Observation[ReferenceSample], prediction: Prediction) -> float:
    """The share that it fits. Mismatches that any correct kernel may have are left out."""
    differs = observed.sample.differs
    counted = differs & (prediction.fits | observed.to_explain)
    return ratio(how_many(differs & prediction.fits), how_many(counted))
