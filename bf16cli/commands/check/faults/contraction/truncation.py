"""Truncation under the noise of a long sum.

The generic model truncates the reference, and must match bit for bit. That fails once a kernel's
own noise nears one ULP. What still shows is that results lose half a ULP on average. Where the
noise is small, each result shows that. Attention's rounded weights make it larger, so that only the
mean of many results shows it, or a replay that rounds the weights as the kernel does.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from bf16cli.commands.check import thresholds as check_thresholds
from bf16cli.commands.check.faults import thresholds
from bf16cli.commands.check.faults.contraction.noise import (
    ContractionObservation,
    SampledContraction,
    error_bound,
    framework_values,
    is_within_bound,
    predict_within_noise,
)
from bf16cli.commands.check.faults.generic.casts import mode_message, stored_in_mode
from bf16cli.commands.check.faults.model import Observation
from bf16cli.commands.check.faults.prediction import Prediction, predict_range
from bf16cli.formats.arrays import Array, round_array, spacing
from bf16cli.formats.elements import F32, Format
from bf16cli.formats.rounding import Mode, Rounding
from bf16cli.reference.attention import QueryBlock, exponentials, totals
from bf16cli.reference.contraction import AttentionSample
from bf16cli.reference.known_kernels import flash_in_blocks, key_blocks
from bf16cli.stats.sums import how_many


def in_each_result(observed: ContractionObservation) -> Iterator[Prediction]:
    """The results fit the reference, less half a ULP."""
    if _should_round_to_nearest(sample := observed.sample):
        message = mode_message(Mode.TRUNCATE, sample.fmt)
        yield from predict_within_noise(observed, half_a_ulp_smaller(sample), message)


def in_attention(observed: Observation[AttentionSample]) -> Iterator[Prediction]:
    """The output is truncated, or the softmax's weights are, or both."""
    if _should_round_to_nearest(observed.sample):
        yield from list(_on_average(observed)) or _bit_for_bit(observed)
        yield from _of_weights(observed)


def _should_round_to_nearest(sample: SampledContraction) -> bool:
    # An f32 output may be truncated, since a tensor core truncates its f32 sums.
    return sample.fmt is not F32 and sample.reference.rounding.is_nearest


def half_a_ulp_smaller(sample: SampledContraction) -> Array:
    """The reference, moved toward zero by the mean error of truncation."""
    moved: Array = sample.exact - np.sign(sample.exact) * spacing(sample.exact, sample.fmt) / 2
    return moved


def _on_average(observed: Observation[AttentionSample]) -> Iterator[Prediction]:
    """The mean loss is half a ULP. That takes many rows, since a row's errors are correlated."""
    sample = observed.sample
    rows = np.unique(sample.reference_sample.rows[observed.cached(_quiet_results)])
    if rows.size < check_thresholds.MIN_SAMPLES:
        return
    # Nearly equal weights all round one way, which shrinks a correct kernel's results too.
    if is_half_a_ulp(_loss(observed, sample.exact)) and all(
        _loss(observed, usual).mean() > thresholds.MIN_LOSS_BEYOND_FRAMEWORKS
        for usual in framework_values(observed)
    ):
        message = mode_message(Mode.TRUNCATE, sample.fmt)
        yield replace(_predict_mean(sample, half_a_ulp_smaller(sample), message), is_decisive=True)


def _bit_for_bit(observed: Observation[AttentionSample]) -> Iterator[Prediction]:
    """A few rows are enough, if they are a correct kernel's results with the low bits dropped."""
    sample, distinct = observed.sample, observed.sample.is_distinct
    growth = (np.abs(sample.got) - np.abs(sample.exact))[distinct & sample.differs]
    shrunk, grown = how_many(growth < 0), how_many(growth > 0)
    if shrunk < max(check_thresholds.MIN_SAMPLES, thresholds.MIN_SHRUNK_RATIO * grown):
        return

    def nearly_everywhere(mask: Array) -> bool:
        return bool(mask[distinct].mean() >= thresholds.NEARLY_ALL)

    weights_fmt = sample.reference_sample.contraction.weights_format(sample.fmt)
    sizes = key_blocks(observed.reference_sample.contraction.depth)
    blocked = (partial(flash_in_blocks, F32, size, weights_fmt) for size in sizes)
    correct = [
        sample.exact,
        *framework_values(observed),
        *map(sample.reference_sample.run, blocked),
    ]
    if any(nearly_everywhere(sample.stored(unrounded) == sample.got) for unrounded in correct):
        return
    for unrounded in correct:
        prediction = stored_in_mode(sample, unrounded, Mode.TRUNCATE)
        matched = how_many(distinct & prediction.matches & prediction.affected)
        if matched >= check_thresholds.MIN_SAMPLES and nearly_everywhere(prediction.matches):
            yield replace(prediction, is_decisive=True)


def _of_weights(observed: Observation[AttentionSample]) -> Iterator[Prediction]:
    """The weights are truncated. If one helper does all casts, then so is the output."""
    sample = observed.sample
    if not observed.has_bias or not observed.cached(_quiet_results).any():
        return
    weights_fmt = sample.reference_sample.contraction.weights_format(sample.fmt)
    unrounded = sample.reference_sample.run(partial(_with_truncated_weights, weights_fmt))
    advice = mode_message(Mode.TRUNCATE, sample.fmt)
    for mode, what in ((Mode.NEAREST_EVEN, "weights"), (Mode.TRUNCATE, "weights and the output")):
        values = sample.stored(unrounded, Rounding(mode))
        # A kernel that works in blocks truncates other weights, so only the mean is the same.
        loss, residual = (_loss(observed, v).mean() for v in (sample.exact, values))
        if abs(residual) < thresholds.MAX_RESIDUAL * loss:
            yield _predict_mean(sample, values, f"The softmax {what} are truncated. {advice}")


def _with_truncated_weights(fmt: Format, queries: QueryBlock) -> Array:
    weights = exponentials(queries.masked())
    output: Array = queries.mixed(round_array(weights, fmt, Rounding(Mode.TRUNCATE)))
    return output / totals(weights)


def _predict_mean(sample: SampledContraction, values: Array, message: str) -> Prediction:
    """Predicts that the results scatter around these values, within their error bound."""
    prediction = predict_range(is_within_bound(sample, values), sample.differs, message)
    return replace(prediction, is_on_average=True)


def _quiet_results(observed: Observation[AttentionSample]) -> Array:
    """A mask of the randomly drawn, distinct results whose noise is not much more than a ULP."""
    sample = observed.sample
    is_quiet = error_bound(sample) < thresholds.MAX_QUIET_BOUND * spacing(sample.exact, sample.fmt)
    return np.logical_and(sample.is_random & sample.is_distinct, is_quiet)


def _loss(observed: Observation[AttentionSample], values: Array) -> Array:
    """By how many ULP each quiet result is nearer to zero than these values."""
    sample = observed.sample
    ulps = (values - sample.got) * np.sign(sample.exact) / spacing(sample.exact, sample.fmt)
    quiet: Array = ulps[observed.cached(_quiet_results)]
    return quiet


def is_half_a_ulp(losses: Array) -> bool:
    """Whether the whole confidence interval of their mean lies near one half."""
    margin = thresholds.MEAN_LOSS_SIGMAS * losses.std() / math.sqrt(losses.size)
    return bool(abs(losses.mean() - 0.5) + margin < thresholds.MEAN_LOSS_TOLERANCE)
