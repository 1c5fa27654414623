"""Turns a replay of a matmul or an attention into a prediction, although it cannot match every bit.

The order of a kernel's additions is unknown, so a replay can only come near its results. But the
error bound is wide, and many wrong replays come that near too. So a replay must first fit clearly
better than the reference does. Only then is it a prediction, which faces the rule of `evidence.py`
like any other. That rule counts matching elements, and could not tell such replays apart.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from bf16cli.commands.check import thresholds as check_thresholds
from bf16cli.commands.check.faults import thresholds
from bf16cli.commands.check.faults.fit import excess, fit, total_misfit
from bf16cli.commands.check.faults.model import Observation
from bf16cli.commands.check.faults.prediction import Prediction
from bf16cli.commands.check.sample import Sample
from bf16cli.formats.arrays import Array, spacing
from bf16cli.formats.encoding import same_values
from bf16cli.reference.contraction import ContractionSample
from bf16cli.stats.sums import how_many, norm

# The observation and the sample of a matmul's or an attention's output.
ContractionObservation = Observation[ContractionSample[Any]]
SampledContraction = Sample[ContractionSample[Any]]


@dataclass
class SearchState:
    # Whether a fault has fitted so well that no more variants need to be tried.
    is_concluded: bool = False


def search_state(observed: ContractionObservation) -> SearchState:
    return observed.cached(_new_search)


def _new_search(_: ContractionObservation) -> SearchState:
    return SearchState()


def predict_within_noise(
    observed: ContractionObservation, unrounded: Array, message: str
) -> Iterator[Prediction]:
    """Predicts that the kernel computes `unrounded`, with the noise of a correct kernel on top.

    Gives nothing unless that fits clearly better than the reference and each framework's result.
    """
    sample = observed.sample
    if not has_enough_errors(observed) or not fits_better(sample, unrounded, sample.exact):
        return
    own_misfit = misfit(sample, unrounded)
    # If no element fails by itself, to name the fault is what fails the output. It must then show
    # clearly through the noise.
    is_decisive = not observed.fails_by_distance
    if is_decisive and not _shows_within_bound(observed, own_misfit):
        return
    # On some data, such as sparse or whole numbers, a fault does just what the frameworks do.
    if not all(fits_better(sample, unrounded, usual) for usual in framework_values(observed)):
        return
    if own_misfit * thresholds.CONCLUSIVE_RATIO < misfit(sample, sample.exact):
        search_state(observed).is_concluded = True

    residual, error = (excess(sample.got, v, sample.fmt) for v in (unrounded, sample.exact))
    # A fault that makes the results larger makes their noise larger too.
    ratios = np.abs(unrounded / sample.exact)
    growth = max(1, np.median(np.append(ratios[np.isfinite(ratios)], 1)))
    fits = (residual <= growth * error_bound(sample)) | (residual == 0)
    matches = fits & (residual <= thresholds.MAX_RESIDUAL * error)
    affected = ~same_values(sample.stored(unrounded), sample.expected)
    yield Prediction(message, matches, fits, affected, is_decisive=is_decisive)


def has_enough_errors(observed: ContractionObservation) -> bool:
    """Whether there is a failure to explain, or enough mismatches for a fault to show in them."""
    sample = observed.sample
    return (
        observed.fails_by_distance
        or how_many(sample.differs & sample.is_distinct) >= check_thresholds.MIN_SAMPLES
    )


def error_bound(sample: SampledContraction) -> Array:
    return sample.reference_sample.bounded.error_bound


def is_within_bound(
    sample: SampledContraction, values: Array, at: Array | slice = np.s_[:]
) -> Array:
    """Where the output's elements `at` lie within their error bound of the values."""
    return excess(sample.got[at], values, sample.fmt) <= error_bound(sample)[at]


def misfit_at(sample: SampledContraction, values: Array, at: Array) -> float:
    """How badly the values fit the output's elements `at`, measured in error bounds."""
    distances = excess(sample.got[at], values, sample.fmt) / error_bound(sample)[at]
    return total_misfit(np.nan_to_num(distances))


def misfit(sample: SampledContraction, values: Array) -> float:
    """How badly the values fit the output, over its distinct samples."""
    return misfit_at(sample, values[sample.is_distinct], sample.is_distinct)


def fits_better(sample: SampledContraction, values: Array, rival: Array) -> bool:
    """Whether the values fit clearly better than the rival, and by more than chance."""
    if misfit(sample, values) * thresholds.EXPLAINING_RATIO >= misfit(sample, rival):
        return False
    residual, error = (excess(sample.got, v, sample.fmt) for v in (values, rival))
    is_improved = sample.is_distinct & (residual * thresholds.EXPLAINING_RATIO < error)
    # To come within a distance d of a result that is n times d from the rival is worth log2(1 + n)
    # bits. No prediction can be sharper than one ULP.
    sharpness = spacing(sample.got, sample.fmt) + np.fmin(residual, error_bound(sample))
    bits = np.log2(1 + np.fmin(np.abs(sample.got - rival) / sharpness, thresholds.MAX_DISTANCE))
    return (
        how_many(is_improved) >= thresholds.MIN_IMPROVED_RESULTS
        and float(bits[is_improved].sum()) >= thresholds.MIN_EVIDENCE_BITS
    )


def framework_values(observed: ContractionObservation) -> list[Array]:
    """What the frameworks' kernels hold before their last cast, where that is not the reference."""
    return observed.cached(_framework_values)


def _framework_values(observed: ContractionObservation) -> list[Array]:
    return list(observed.reference_sample.framework_values())


def is_noisier(observed: ContractionObservation) -> bool:
    """Whether the output's rms error is clearly larger than that of every framework's kernel."""
    sample = observed.sample
    units = sample.reference_sample.error_units(sample.fmt)

    def error(values: Array) -> float:
        return norm(np.nan_to_num((values - sample.exact) / units, posinf=0, neginf=0))

    usual = max((error(sample.stored(values)) for values in framework_values(observed)), default=0)
    return 0 < thresholds.NOISIER_RATIO * usual < error(sample.got)


def _shows_within_bound(observed: ContractionObservation, own_misfit: float) -> bool:
    """Whether a fault with this misfit can be told from the noise of any correct kernel."""
    return observed.reference_sample.has_loose_bound and (
        own_misfit * thresholds.DECISIVE_RATIO < observed.cached(_misfit_of_biased_reference)
        or observed.cached(is_noisier)
    )


def _misfit_of_biased_reference(observed: ContractionObservation) -> float:
    """The least misfit of the reference, once it has the bias that a tensor core may give it.

    A tensor core truncates its f32 sums. That can move the results in one direction, toward zero
    or in proportion to their size, by up to their error bound.
    """
    sample, at = observed.sample, observed.sample.is_distinct
    got, exact, bound = sample.got[at], sample.exact[at], error_bound(sample)[at]

    def biased(largest_bias: Array, share: float) -> Array:
        return exact + max(-1, min(share, 1)) * largest_bias

    guesses = [0, *(sign * 2.0**-power for sign in (1, -1) for power in range(10))]
    in_proportion = exact * np.nanmedian(bound / np.abs(exact))
    misfits = []
    for largest_bias in (bound, bound * np.sign(exact), in_proportion):
        share = fit(partial(biased, largest_bias), got, sample.fmt, guesses)
        misfits.append(misfit_at(sample, biased(largest_bias, share), at))
    return min(misfits)
