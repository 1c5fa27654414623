"""Faults in which keys a query sees. Each lists its variants, and `best_variant` chooses one."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from bf16cli.commands.check.faults import thresholds
from bf16cli.commands.check.faults.contraction.noise import is_within_bound
from bf16cli.commands.check.faults.contraction.search import Variant, best_variant, probe_of
from bf16cli.commands.check.faults.model import Observation
from bf16cli.commands.check.faults.prediction import Prediction, predict_positions
from bf16cli.formats.arrays import Array
from bf16cli.reference.attention import QueryBlock, softmax
from bf16cli.reference.contraction import AttentionSample
from bf16cli.reference.known_kernels import KEY_BLOCKS

_Variants = Iterator[Variant[QueryBlock]]

# The ways in which a mask is off by one: the neighbour, how the two combine, and the message.
_MOVED_MASKS = (
    (1, np.maximum, "Each query also sees the key before those of its mask."),
    (-1, np.maximum, "Each query also sees the key after those of its mask."),
    (-1, np.minimum, "No query sees the first key of its mask."),
    (1, np.minimum, "No query sees the last key of its mask."),
)


@best_variant
def gqa_mapping(observed: Observation[AttentionSample]) -> _Variants:
    """In grouped-query attention, the key heads are tiled where each should be repeated."""
    attention = observed.reference_sample.contraction
    if not observed.fails_by_distance or len(attention.given["k"].shape) < 3:
        return
    heads, key_heads = attention.shape[-3], attention.given["k"].shape[-3]
    if 1 < key_heads < heads:
        message = f"Query head h reads key head h % {key_heads}, not h // {heads // key_heads}."
        yield lambda queries: attention.interleaved.query_block(queries.block).output(), message


@best_variant
def causal_off_by_one(observed: Observation[AttentionSample]) -> _Variants:
    if observed.reference_sample.contraction.is_causal:
        advice = "The test should be key <= query."
        yield partial(_with_diagonal, 1), f"Each query sees the next key too. {advice}"
        yield partial(_with_diagonal, -1), f"No query sees its own key. {advice}"


@best_variant
def wrong_mask(observed: Observation[AttentionSample]) -> _Variants:
    """The causal mask or the given mask is wrong, padding is not masked, or there is a window."""
    attention = observed.reference_sample.contraction
    if attention.is_causal:
        # One query that is aligned with the last key sees them all, which is the likelier story.
        if attention.height > 1:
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
        yield lambda queries: replace(queries, mask=None).output(), "The mask is not applied."
        for shift, combine, message in _MOVED_MASKS:
            yield partial(_with_moved_mask, shift, combine), f"{message} Check the mask's bounds."
    for count in sorted({-attention.depth % block for block in KEY_BLOCKS} - {0}):
        message = (
            f"The {count} keys that pad the last block count as zeros. Set their scores to -inf."
        )
        # Any other fault that enlarges the softmax's sum looks much the same, so more must fit.
        if _fits_nearly_all(observed, padded := partial(_with_padding, count)):
            yield padded, message
    for window in (2**power for power in range(4, (attention.height - 1).bit_length())):
        for back in (window, window - 1):
            yield partial(_with_window, back), f"A query sees no more than {back:,} keys back."


@best_variant
def dropped_key_block(observed: Observation[AttentionSample]) -> _Variants:
    """The loop over the keys ends one key, or one block of keys, early."""
    keys = observed.reference_sample.contraction.depth
    for first in sorted({(keys - 1) // block * block for block in (1, *KEY_BLOCKS)} - {0}):
        message = (
            f"The keys from {first:,} on, of {keys:,}, are left out. Check the loop over them."
        )
        yield partial(_without_keys_from, first), message


def fully_masked_rows(observed: Observation[AttentionSample]) -> Iterator[Prediction]:
    """The output is wrong only for the queries that see no key."""
    result = observed.reference_sample.bounded
    message = (
        "It is wrong only in the rows whose keys are all masked, which should be zero. Look for"
        " 0/0, and for inf - inf in the running maximum."
    )
    yield predict_positions((result.exact == 0) & (result.conventional != 0), message)


def _fits_nearly_all(
    observed: Observation[AttentionSample], kernel: Callable[[QueryBlock], Array]
) -> bool:
    sample, probe, at = observed.sample, probe_of(observed), observed.to_explain
    if is_within_bound(sample, probe.run(kernel), probe.at).mean() < thresholds.MIN_SCREENED_SHARE:
        return False
    values = sample.reference_sample.run(kernel)[at]
    return bool(is_within_bound(sample, values, at).mean() >= thresholds.NEARLY_ALL)


def _with_diagonal(diagonal: int | None, queries: QueryBlock) -> Array:
    return replace(queries, diagonal=diagonal).output()


def _with_moved_mask(shift: int, combine: np.ufunc, queries: QueryBlock) -> Array:
    """Each key's mask is combined with its neighbour's. The maximum shows more keys."""
    mask = queries.mask
    assert mask is not None
    neighbours = (np.arange(mask.shape[2]) + shift).clip(0, mask.shape[2] - 1)
    return replace(queries, mask=combine(mask, mask[..., neighbours])).output()


def _with_padding(count: int, queries: QueryBlock) -> Array:
    weights = softmax(np.pad(queries.masked(), ((0, 0), (0, 0), (0, count))))
    return queries.mixed(weights[..., :-count])


def _with_window(keys_back: int, queries: QueryBlock) -> Array:
    is_too_old = np.arange(queries.k.shape[1]) < queries.places - keys_back
    return queries.mixed(softmax(np.where(is_too_old, -np.inf, queries.masked())))


def _without_keys_from(first: int, queries: QueryBlock) -> Array:
    scores = queries.masked()
    scores[..., first:] = -np.inf
    return queries.mixed(softmax(scores))
