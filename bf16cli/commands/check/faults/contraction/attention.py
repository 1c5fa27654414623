"""The mistakes of attention kernels. Each lists its variants, of which the best is weighed."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from bf16cli.commands.check import thresholds
from bf16cli.commands.check.faults.contraction.casts import half_a_step_smaller, should_not_truncate
from bf16cli.commands.check.faults.contraction.replays import (
    Variant,
    best_of,
    framework_values,
    is_noisier,
    trial_of,
)
from bf16cli.commands.check.faults.fit import excess, fit
from bf16cli.commands.check.faults.generic.casts import mode_message, stored_in_mode
from bf16cli.commands.check.faults.model import Observation
from bf16cli.commands.check.faults.prediction import (
    REMAINDER,
    Prediction,
    loosely,
    marking,
)
from bf16cli.formats.arrays import Array, round_array, spacing
from bf16cli.formats.elements import BF16, F16, F32, Format
from bf16cli.formats.printing import brief
from bf16cli.formats.rounding import Mode, Rounding
from bf16cli.reference.attention import QueryBlock, exponentials, softmax, totals
from bf16cli.reference.contraction import AttentionSample
from bf16cli.stats.sums import how_many
from bf16cli.tensors.tensor import spans

_Variants = Iterator[Variant[QueryBlock]]

_BLOCKS = (16, 32, 64, 128, 256, 512)
# A result with more steps of room than this is too noisy to show a loss of half a step.
_CLEAR_STEPS = 8
# The share of results that a replay must match where another mistake would match most of them.
_NEARLY_ALL = 0.97
# A fit to a sound kernel's f32 scores moves the scale by less than this share.
_SAME_SCALE = 2.0**-16


@best_of
def gqa_mapping(observed: Observation[AttentionSample]) -> _Variants:
    attention = observed.reference_sample.contraction
    if not observed.fails_by_distance or len(attention.given["k"].shape) < 3:
        return
    heads, key_heads = attention.shape[-3], attention.given["k"].shape[-3]
    if 1 < key_heads < heads:
        message = f"Query head h reads key head h % {key_heads}, not h // {heads // key_heads}."
        yield (
            lambda query_block: attention.interleaved.query_block(query_block.block).output(),
            message,
        )


def _with_diagonal(diagonal: int | None, query_block: QueryBlock) -> Array:
    return replace(query_block, diagonal=diagonal).output()


@best_of
def causal_off_by_one(observed: Observation[AttentionSample]) -> _Variants:
    if observed.reference_sample.contraction.is_causal:
        advice = "The test should be key <= query."
        yield partial(_with_diagonal, 1), f"Each query sees the next key too. {advice}"
        yield partial(_with_diagonal, -1), f"No query sees its own key. {advice}"


def _with_padding(count: int, query_block: QueryBlock) -> Array:
    weights = softmax(np.pad(query_block.masked(), ((0, 0), (0, 0), (0, count))))
    return query_block.mixed(weights[..., :-count])


def _fits_nearly_all(
    observed: Observation[AttentionSample], way: Callable[[QueryBlock], Array]
) -> bool:
    sample, trial = observed.sample, trial_of(observed)

    def share(values: Array, at: Array) -> float:
        fits = (
            excess(sample.got[at], values, sample.fmt)
            <= sample.reference_sample.bounded.error_bound[at]
        )
        return float(fits.mean())

    if share(trial.run(way), trial.at) < 0.5:
        return False
    return (
        share(sample.reference_sample.run(way)[observed.to_explain], observed.to_explain)
        >= _NEARLY_ALL
    )


def _with_window(keys_back: int, query_block: QueryBlock) -> Array:
    is_too_old = np.arange(query_block.k.shape[1]) < query_block.places - keys_back
    return query_block.mixed(softmax(np.where(is_too_old, -np.inf, query_block.masked())))


def _with_moved_mask(shift: int, choose: np.ufunc, query_block: QueryBlock) -> Array:
    """Each key is masked as the more open, or the more closed, of itself and its neighbour."""
    assert query_block.mask is not None
    neighbours = (np.arange(query_block.mask.shape[2]) + shift).clip(
        0, query_block.mask.shape[2] - 1
    )
    return replace(
        query_block, mask=choose(query_block.mask, query_block.mask[..., neighbours])
    ).output()


_MOVED_MASKS = (
    (1, np.maximum, "Each query also sees the key before those of its mask."),
    (-1, np.maximum, "Each query also sees the key after those of its mask."),
    (-1, np.minimum, "No query sees the first key of its mask."),
    (1, np.minimum, "No query sees the last key of its mask."),
)


@best_of
def wrong_mask(observed: Observation[AttentionSample]) -> _Variants:
    attention = observed.reference_sample.contraction
    if attention.is_causal:
        yield partial(_with_diagonal, None), "The kernel is not causal: queries see later keys."
    else:
        message = "The kernel is causal. If that is meant, add `causal=True`."
        yield partial(_with_diagonal, 0), message
    if attention.depth != attention.height:
        message = (
            "The causal mask is aligned with the last key, as in FlashAttention 2, and not with the"
            " first, as in PyTorch. If that is meant, give it as `mask`."
        )
        yield partial(_with_diagonal, attention.depth - attention.height), message
    if "mask" in attention.operands:
        yield (
            lambda query_block: replace(query_block, mask=None).output(),
            "The mask is not applied.",
        )
        for shift, sees, message in _MOVED_MASKS:
            yield partial(_with_moved_mask, shift, sees), f"{message} Check the mask's bounds."
    for count in sorted({-attention.depth % block for block in _BLOCKS} - {0}):
        message = (
            f"The {count} keys that pad the last block count as zeros. Set their scores to -inf."
        )
        # Anything else that swells the denominator looks much the same.
        if _fits_nearly_all(observed, padded := partial(_with_padding, count)):
            yield padded, message
    for window in (2**power for power in range(4, (attention.height - 1).bit_length())):
        for back in (window, window - 1):
            yield partial(_with_window, back), f"A query sees no more than {back:,} keys back."


def _without_keys_from(first: int, query_block: QueryBlock) -> Array:
    scores = query_block.masked()
    scores[..., first:] = -np.inf
    return query_block.mixed(softmax(scores))


@best_of
def dropped_key_block(observed: Observation[AttentionSample]) -> _Variants:
    keys = observed.reference_sample.contraction.depth
    for first in sorted({(keys - 1) // block * block for block in (1, *_BLOCKS)} - {0}):
        message = (
            f"The keys from {first:,} on, of {keys:,}, are left out. Check the loop over them."
        )
        yield partial(_without_keys_from, first), message


def _not_rescaled(block: int, in_output: bool, in_sum: bool, query_block: QueryBlock) -> Array:
    scores = query_block.masked()
    keys = scores.shape[2]
    last_of_block = np.minimum(np.arange(keys) // block * block + block, keys) - 1
    top_so_far = np.maximum.accumulate(scores, axis=2)[..., last_of_block]
    stale = np.exp(scores - np.where(top_so_far == -np.inf, 0, top_so_far))
    right = exponentials(scores)
    output: Array = query_block.mixed(stale if in_output else right) / totals(
        stale if in_sum else right
    )
    return output


def _block_sizes(observed: Observation[AttentionSample]) -> list[int]:
    """Those that split the keys."""
    return [block for block in _BLOCKS if block < observed.reference_sample.contraction.depth]


@best_of
def missing_rescale(observed: Observation[AttentionSample]) -> _Variants:
    if not observed.fails_by_distance:
        return
    for block in _block_sizes(observed):
        for what, in_output, in_sum in (
            ("output is", True, False),
            ("sum is", False, True),
            ("output and sum are", True, True),
        ):
            message = (
                f"The running {what} not rescaled when a block of {block} keys raises the maximum."
                " Multiply by exp(old maximum - new maximum)."
            )
            yield partial(_not_rescaled, block, in_output, in_sum), message


def _summed_in(fmt: Format, block: int, weights_fmt: Format, query_block: QueryBlock) -> Array:
    """Flash attention whose running output is rounded after each block of keys."""
    scores = query_block.masked()
    top, output = np.full((*scores.shape[:2], 1), -F32.max_value), np.zeros(1)
    for start, stop in spans(0, scores.shape[2], block):
        new = np.maximum(top, scores[..., start:stop].max(axis=2, keepdims=True))
        weights = round_array(np.exp(scores[..., start:stop] - new), weights_fmt)
        output = round_array(
            output * np.exp(top - new) + weights @ query_block.v[:, start:stop], fmt
        )
        top = new
    return output / totals(exponentials(scores))


def _narrow_accumulator(fmt: Format, observed: Observation[AttentionSample]) -> _Variants:
    if not observed.fails_by_distance and not observed.cached(is_noisier):
        return
    for block in _block_sizes(observed):
        message = (
            f"The output is rounded to {fmt.name} after every {block} keys. Accumulate in f32."
        )
        for weights_fmt in dict.fromkeys([observed.sample.fmt, F32]):
            yield partial(_summed_in, fmt, block, weights_fmt), message


bf16_accumulator = best_of(partial(_narrow_accumulator, BF16))
f16_accumulator = best_of(partial(_narrow_accumulator, F16))


def _from_rounded_scores(fmt: Format, before: bool, after: bool, query_block: QueryBlock) -> Array:
    """They are rounded before the scale is applied, after it, or both."""
    products = round_array(query_block.products, fmt) if before else query_block.products
    scores = products.astype(np.float64) * query_block.attention.scale
    return query_block.output(round_array(scores, fmt).astype(np.float64) if after else scores)


def _from_rounded_queries(fmt: Format, factor: float, query_block: QueryBlock) -> Array:
    queries = round_array(query_block.q * (query_block.attention.scale * factor), fmt)
    return query_block.output(queries @ query_block.k.mT / factor)


@best_of
def scores_rounded(observed: Observation[AttentionSample]) -> _Variants:
    for fmt in (BF16, F16):
        message = (
            f"The scores are rounded to {fmt.name} before the softmax, as in eager attention, and"
            " exp magnifies that. Keep them in f32."
        )
        for before, after in ((False, True), (True, False), (True, True)):
            yield partial(_from_rounded_scores, fmt, before, after), message
        message = f"The scaled queries are rounded to {fmt.name}. Scale the f32 scores instead."
        # A kernel that uses exp2 folds log2(e) into the scale.
        for factor in (1, math.log2(math.e)):
            yield partial(_from_rounded_queries, fmt, factor), message


def _with_scale(scale: float, query_block: QueryBlock) -> Array:
    return query_block.output(query_block.products * scale)


@best_of
def _fitted_scale(observed: Observation[AttentionSample]) -> _Variants:
    sample, trial = observed.sample, trial_of(observed)
    meant = sample.reference_sample.contraction.scale

    def predict(scale: float) -> Array:
        return trial.run(partial(_with_scale, scale))

    guesses = [meant * 2 ** (power / 2) for power in range(-12, 13) if observed.fails_by_distance]
    scale = fit(predict, sample.got[trial.at], sample.fmt, [meant, 1, *guesses])
    message = (
        f"The scores are scaled by about {brief(scale, 3)}, not {brief(meant, 4)}. Change the"
        " kernel, or give its `scale`."
    )
    if not math.isclose(scale, meant, rel_tol=_SAME_SCALE):
        yield partial(_with_scale, scale), message


def wrong_parameter(observed: Observation[AttentionSample]) -> Iterator[Prediction]:
    return (replace(prediction, is_fitted=True) for prediction in _fitted_scale(observed))


def _clear_results(observed: Observation[AttentionSample]) -> Array:
    sample = observed.sample
    is_quiet = sample.reference_sample.bounded.error_bound < _CLEAR_STEPS * spacing(
        sample.exact, sample.fmt
    )
    is_clear: Array = sample.is_random & sample.is_distinct & is_quiet
    return is_clear


def _steps_below(observed: Observation[AttentionSample], values: Array) -> Array:
    """How much nearer to zero than these values each clear result is."""
    sample = observed.sample
    steps = (values - sample.got) * np.sign(sample.exact) / spacing(sample.exact, sample.fmt)
    clear: Array = steps[observed.cached(_clear_results)]
    return clear


def _truncated_on_average(observed: Observation[AttentionSample]) -> Iterator[Prediction]:
    """Rounded weights hide a truncation in each result, but not in the mean of many."""
    sample, reference_sample, steps_below = (
        observed.sample,
        observed.reference_sample,
        partial(_steps_below, observed),
    )
    if (
        np.unique(reference_sample.rows[observed.cached(_clear_results)]).size
        < thresholds.MIN_SAMPLES
    ):
        return
    loss = steps_below(sample.exact)
    doubt = 3 * loss.std() / math.sqrt(loss.size)
    is_half_a_step = abs(loss.mean() - 0.5) + doubt < 0.2
    # Weights that are nearly equal round one way, which also shrinks a sound kernel's results.
    if is_half_a_step and all(
        steps_below(sound).mean() > 0.25 for sound in framework_values(observed)
    ):
        fits = (
            excess(sample.got, half_a_step_smaller(sample), sample.fmt)
            <= reference_sample.bounded.error_bound
        )
        found = loosely(fits, sample.differs, mode_message(Mode.TRUNCATE, sample.fmt))
        yield replace(found, is_decisive=True, is_on_average=True)


def _truncated_to_the_bit(observed: Observation[AttentionSample]) -> Iterator[Prediction]:
    """A few rows are enough, if they are a sound kernel's results with the low bits dropped."""
    sample, reference_sample, distinct = (
        observed.sample,
        observed.reference_sample,
        observed.sample.is_distinct,
    )
    growth = (np.abs(sample.got) - np.abs(sample.exact))[distinct & sample.differs]
    if how_many(growth < 0) < max(thresholds.MIN_SAMPLES, 2 * how_many(growth > 0)):
        return
    weights_fmt = reference_sample.contraction.weights_format(sample.fmt)
    in_blocks = (partial(_summed_in, F32, block, weights_fmt) for block in _block_sizes(observed))
    sound = [sample.exact, *framework_values(observed), *map(reference_sample.run, in_blocks)]
    if any((sample.stored(held) == sample.got)[distinct].mean() >= _NEARLY_ALL for held in sound):
        return
    for held in sound:
        found = stored_in_mode(sample, held, Mode.TRUNCATE)
        witnesses = how_many(distinct & found.exact & found.shows)
        if witnesses >= thresholds.MIN_SAMPLES and found.exact[distinct].mean() >= _NEARLY_ALL:
            yield replace(found, is_decisive=True)


def _with_truncated_weights(fmt: Format, query_block: QueryBlock) -> Array:
    weights = exponentials(query_block.masked())
    output: Array = query_block.mixed(round_array(weights, fmt, Rounding(Mode.TRUNCATE)))
    return output / totals(weights)


def _truncated_weights(observed: Observation[AttentionSample]) -> Iterator[Prediction]:
    """One helper that truncates may cast the weights, and the output too."""
    sample, reference_sample = observed.sample, observed.reference_sample
    if not observed.has_bias or not observed.cached(_clear_results).any():
        return
    narrow = reference_sample.contraction.weights_format(sample.fmt)
    held = reference_sample.run(partial(_with_truncated_weights, narrow))
    advice = mode_message(Mode.TRUNCATE, sample.fmt)
    for mode, what in ((Mode.NEAREST_EVEN, "weights"), (Mode.TRUNCATE, "weights and the output")):
        values = sample.stored(held, Rounding(mode))
        # A kernel that works in blocks truncates other weights, so only the mean is the same.
        loss, rest = (_steps_below(observed, rival).mean() for rival in (sample.exact, values))
        if abs(rest) < REMAINDER * loss:
            fits = excess(sample.got, values, sample.fmt) <= reference_sample.bounded.error_bound
            found = loosely(fits, sample.differs, f"The softmax {what} are truncated. {advice}")
            yield replace(found, is_on_average=True)


def truncation(observed: Observation[AttentionSample]) -> Iterator[Prediction]:
    if should_not_truncate(observed.sample):
        yield from list(_truncated_on_average(observed)) or _truncated_to_the_bit(observed)
        yield from _truncated_weights(observed)


def special_values(observed: Observation[AttentionSample]) -> Iterator[Prediction]:
    bounded = observed.reference_sample.bounded
    message = (
        "It is wrong only in the rows whose keys are all masked, which should be zero. Look for"
        " 0/0, and for inf - inf in the running maximum."
    )
    yield marking((bounded.exact == 0) & (bounded.conventional != 0), message)
