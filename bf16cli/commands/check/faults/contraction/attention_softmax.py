"""Faults in an attention's arithmetic. Each lists its variants, and `best_variant` chooses one."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from bf16cli.commands.check.faults.contraction.noise import is_noisier
from bf16cli.commands.check.faults.contraction.search import Variant, best_variant
from bf16cli.commands.check.faults.model import Observation
from bf16cli.formats.arrays import Array, round_array
from bf16cli.formats.elements import BF16, F16, F32, Format
from bf16cli.reference.attention import QueryBlock, exponentials, totals
from bf16cli.reference.contraction import AttentionSample
from bf16cli.tensors.tensor import spans

_Variants = Iterator[Variant[QueryBlock]]

# The numbers of keys that kernels handle in one pass of their loop.
KEY_BLOCKS = (16, 32, 64, 128, 256, 512)


def block_sizes(observed: Observation[AttentionSample]) -> list[int]:
    """The usual block sizes that would split these keys into several blocks."""
    return [block for block in KEY_BLOCKS if block < observed.reference_sample.contraction.depth]


@best_variant
def missing_rescale(observed: Observation[AttentionSample]) -> _Variants:
    """An online softmax does not rescale what it has summed when its running maximum rises."""
    if not observed.fails_by_distance:
        return
    for block in block_sizes(observed):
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


def _not_rescaled(block: int, in_output: bool, in_sum: bool, queries: QueryBlock) -> Array:
    scores = queries.masked()
    keys = scores.shape[2]
    last_of_block = np.minimum(np.arange(keys) // block * block + block, keys) - 1
    max_so_far = np.maximum.accumulate(scores, axis=2)[..., last_of_block]
    stale = np.exp(scores - np.where(max_so_far == -np.inf, 0, max_so_far))
    right = exponentials(scores)
    output: Array = queries.mixed(stale if in_output else right)
    return output / totals(stale if in_sum else right)


@best_variant
def scores_rounded(_: Observation[AttentionSample]) -> _Variants:
    """The scores, or the scaled queries, are rounded to 16 bits before the softmax."""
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


def _from_rounded_scores(fmt: Format, before: bool, after: bool, queries: QueryBlock) -> Array:
    """The scores are rounded before the scale is applied, after it, or both."""
    products = round_array(queries.products, fmt) if before else queries.products
    scores = products.astype(np.float64) * queries.attention.scale
    return queries.output(round_array(scores, fmt).astype(np.float64) if after else scores)


def _from_rounded_queries(fmt: Format, factor: float, queries: QueryBlock) -> Array:
    scaled = round_array(queries.q * (queries.attention.scale * factor), fmt)
    return queries.output(scaled @ queries.k.mT / factor)


@best_variant
def bf16_accumulator(observed: Observation[AttentionSample]) -> _Variants:
    return _narrow_accumulator(BF16, observed)


@best_variant
def f16_accumulator(observed: Observation[AttentionSample]) -> _Variants:
    return _narrow_accumulator(F16, observed)


def _narrow_accumulator(fmt: Format, observed: Observation[AttentionSample]) -> _Variants:
    if not observed.fails_by_distance and not observed.cached(is_noisier):
        return
    for block in block_sizes(observed):
        message = (
            f"The output is rounded to {fmt.name} after every {block} keys. Accumulate in f32."
        )
        for weights_fmt in dict.fromkeys([observed.sample.fmt, F32]):
            yield partial(flash_in_blocks, fmt, block, weights_fmt), message


def flash_in_blocks(fmt: Format, block: int, weights_fmt: Format, queries: QueryBlock) -> Array:
    """Flash attention whose running output is rounded to `fmt` after each block of keys."""
    scores = queries.masked()
    old_max, output = np.full((*scores.shape[:2], 1), -F32.max_value), np.zeros(1)
    for start, stop in spans(0, scores.shape[2], block):
        new_max = np.maximum(old_max, scores[..., start:stop].max(axis=2, keepdims=True))
        weights = round_array(np.exp(scores[..., start:stop] - new_max), weights_fmt)
        rescaled = output * np.exp(old_max - new_max)
        output = round_array(rescaled + weights @ queries.v[:, start:stop], fmt)
        old_max = new_max
    return output / totals(exponentials(scores))
