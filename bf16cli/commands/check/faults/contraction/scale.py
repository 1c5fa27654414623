"""A wrong factor: on the whole output, on a matmul's product, or on an attention's scores."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from bf16cli.commands.check.faults import thresholds
from bf16cli.commands.check.faults.contraction.noise import (
    ContractionObservation,
    misfit,
    predict_within_noise,
)
from bf16cli.commands.check.faults.contraction.search import Variant, best_variant, probe_of
from bf16cli.commands.check.faults.contraction.truncation import half_a_ulp_smaller
from bf16cli.commands.check.faults.fit import excess, fit
from bf16cli.commands.check.faults.generic.scale import factor_message
from bf16cli.commands.check.faults.model import Observation
from bf16cli.commands.check.faults.prediction import Prediction
from bf16cli.formats.arrays import Array
from bf16cli.formats.printing import brief
from bf16cli.reference.attention import QueryBlock
from bf16cli.reference.contraction import AttentionSample, MatmulSample


def scaled_output(observed: ContractionObservation) -> Iterator[Prediction]:
    if observed.fails_by_distance:
        yield from _scaled(observed, "output", 0.0)


def scaled_product(observed: Observation[MatmulSample]) -> Iterator[Prediction]:
    """The factor is applied before the bias is added."""
    matmul = observed.reference_sample.contraction
    if observed.fails_by_distance and matmul.has_bias:
        yield from _scaled(observed, "product", matmul.bias_at(observed.reference_sample.positions))


def _scaled(
    observed: ContractionObservation, what: str, unscaled: Array | float
) -> Iterator[Prediction]:
    """Fits a factor to the results, less the part of them that is `unscaled`."""
    sample = observed.sample
    scaled = sample.exact - unscaled

    def predict(factor: float) -> Array:
        return factor * scaled + unscaled

    ratios = (sample.got - unscaled) / scaled
    if not (is_finite := np.isfinite(ratios)).any():
        return
    factor = fit(predict, sample.got, sample.fmt, [float(np.median(ratios[is_finite]))])
    values = predict(factor)
    # With a tiny factor, any output near zero is within the error bound. So the residual must also
    # be small beside the scaled results.
    residual = np.median(excess(sample.got, values, sample.fmt)[is_finite])
    size = np.median(np.abs(factor * scaled)[is_finite])
    if not factor or residual > thresholds.MAX_RESIDUAL * size:
        return
    # Where the error bound is wide, a factor just under 1 also fits a truncation.
    if misfit(sample, values) < misfit(sample, half_a_ulp_smaller(sample)):
        for prediction in predict_within_noise(observed, values, factor_message(what, factor)):
            yield replace(prediction, is_fitted=True)


def scaled_scores(observed: Observation[AttentionSample]) -> Iterator[Prediction]:
    """The attention's `scale` has another value."""
    return (replace(prediction, is_fitted=True) for prediction in _fitted_scale(observed))


@best_variant
def _fitted_scale(observed: Observation[AttentionSample]) -> Iterator[Variant[QueryBlock]]:
    sample, probe = observed.sample, probe_of(observed)
    meant = sample.reference_sample.contraction.scale

    def predict(scale: float) -> Array:
        return probe.run(partial(_with_scale, scale))

    guesses = [meant * 2 ** (power / 2) for power in range(-12, 13) if observed.fails_by_distance]
    scale = fit(predict, sample.got[probe.at], sample.fmt, [meant, 1, *guesses])
    message = (
        f"The scores are scaled by about {brief(scale, 3)}, not {brief(meant, 4)}. Change the"
        " kernel, or give its `scale`."
    )
    if not math.isclose(scale, meant, rel_tol=thresholds.SAME_SCALE_TOLERANCE):
        yield partial(_with_scale, scale), message


def _with_scale(scale: float, queries: QueryBlock) -> Array:
    return queries.output(queries.products * scale)
