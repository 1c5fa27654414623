"""The known ways in which matmul and attention kernels give up precision for speed.

Each function lists the variants of one way, such as the lengths at which a sum may be split. The
fault models try them to name a cause, and `allow` to judge a kernel that has it on purpose.
"""

import math
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from bf16cli.formats.arrays import Array, round_array
from bf16cli.formats.elements import BF16, F16, F32, Format
from bf16cli.reference import thresholds
from bf16cli.reference.accumulator_formats import ACCUMULATOR_IDS, SHORT_FORMATS
from bf16cli.reference.attention import QueryBlock, exponentials, totals
from bf16cli.reference.blocked import KnownKernel
from bf16cli.reference.matmul import Matmul, Terms, accumulated, fp8_tensor_core
from bf16cli.reference.method import Replay
from bf16cli.report.ids import Id
from bf16cli.tensors.tensor import spans

# The numbers of terms, and of keys, that kernels handle in one pass of their loop.
TILES = (8, 16, 32, 64, 128, 256)
KEY_BLOCKS = (16, 32, 64, 128, 256, 512)
# A replay of a running sum is a loop in Python, so one with more additions is not tried.
_MAX_ADDITIONS = 1 << 14
# How many products the fp8 tensor cores add at once.
_FP8_GROUPS = {"Hopper": 32, "Ada": 16}


def part_lengths(depth: int, is_thorough: bool = True) -> list[int]:
    """How many terms a tile of a K loop may have, or a part of a split one. Longest first."""
    counts = (*range(2, 17), 20, 24, 32) if is_thorough else (2, 3, 4, 5, 6, 8, 16)
    splits = {math.ceil(depth / (n * tile)) * tile for n in counts for tile in (1, 32, 64)}
    return sorted((n for n in {*splits, *TILES, 512, 1024} if 1 < n < depth), reverse=True)


def _from_rounded_parts(fmt: Format, length: int, terms: Terms) -> Array:
    parts = round_array(terms.sums_of(length), fmt)
    total: Array = parts.sum(axis=0, dtype=np.float64) + terms.bias
    return total


def rounded_parts(depth: int, lengths: Iterable[int]) -> Iterator[KnownKernel]:
    for length in lengths:
        for fmt in (BF16, F16):
            description = (
                f"Each sum is split into {math.ceil(depth / length)} parts, which are rounded to"
                f" {fmt.name} before they are added."
            )
            run = partial(_from_rounded_parts, fmt, length)
            yield KnownKernel(Id.SPLIT_K_ROUNDED, description, run)


def parts_added_in_place(depth: int, fmt: Format) -> Iterator[KnownKernel]:
    """Split-K that adds each part to the output: in order, or else as the parts arrive."""
    shortest = max(math.ceil(depth / thresholds.MAX_SPLIT_PARTS), thresholds.MIN_SPLIT_TERMS)
    if shortest >= depth:
        return
    for length in (length for length in part_lengths(depth) if length >= shortest):
        description = (
            f"Each sum is split into {math.ceil(depth / length)} parts, which are added in"
            f" {fmt.name}."
        )
        yield KnownKernel(Id.SPLIT_K_ROUNDED, description, partial(accumulated, fmt, length))
    description = f"The parts of each sum are rounded to {fmt.name}, and added in some order."
    noisiest = partial(accumulated, fmt, shortest)
    yield KnownKernel(Id.SPLIT_K_ROUNDED, description, noisiest, Replay.NONE)


def _running_sums(
    cause: Id, fmt: Format, width: str, lengths: Iterable[int], depth: int
) -> Iterator[KnownKernel]:
    for length in (length for length in lengths if 1 < depth / length <= _MAX_ADDITIONS):
        every = f"every {length:,} terms" if length > 1 else "every term"
        description = f"The sum is rounded to {width} after {every}."
        yield KnownKernel(cause, description, partial(accumulated, fmt, length))


def narrow_sums(fmt: Format, depth: int) -> Iterator[KnownKernel]:
    lengths = (*part_lengths(depth), 4, 2, 1)
    return _running_sums(ACCUMULATOR_IDS[fmt], fmt, fmt.name, lengths, depth)


def short_sums(depth: int) -> Iterator[KnownKernel]:
    for fmt in SHORT_FORMATS:
        width = f"{fmt.fraction_bits + 1} bits"
        yield from _running_sums(Id.SHORT_ACCUMULATOR, fmt, width, (32, 16, 1), depth)


def fp8_sums(matmul: Matmul, is_thorough: bool = True) -> Iterator[KnownKernel]:
    """Split-K in f32 is the same as to move the sum to f32 after each part."""
    lengths = [n for n in part_lengths(matmul.depth) if n % 32 == 0] if is_thorough else []
    # A scale is applied to the sum alone, so the bias cannot be in it.
    may_hold_bias = is_thorough and matmul.has_bias and not matmul.scales
    for gpu, group in _FP8_GROUPS.items():
        for length in dict.fromkeys([None, 128, *lengths]):
            moved = f", and is moved to f32 every {length:,} terms" if length else ""
            description = f"The sum is truncated to 14 bits, as in {gpu}'s fp8 tensor cores{moved}."
            for adds_bias_first in (False, True) if may_hold_bias and not length else (False,):
                run = partial(
                    fp8_tensor_core,
                    group=group,
                    moved_every=length,
                    adds_bias_first=adds_bias_first,
                )
                yield KnownKernel(Id.SHORT_ACCUMULATOR, description, run, Replay.EXACT)


def key_blocks(keys: int) -> list[int]:
    """The usual block sizes that would split so many keys into several blocks."""
    return [block for block in KEY_BLOCKS if block < keys]


def rounded_scores() -> Iterator[KnownKernel]:
    for fmt in (BF16, F16):
        description = (
            f"The scores are rounded to {fmt.name} before the softmax, as in eager attention."
        )
        for before, after in ((False, True), (True, False), (True, True)):
            run = partial(_from_rounded_scores, fmt, before, after)
            yield KnownKernel(Id.SCORES_ROUNDED, description, run)
        description = f"The scaled queries are rounded to {fmt.name}."
        # A kernel that uses exp2 folds log2(e) into the scale.
        for factor in (1, math.log2(math.e)):
            run = partial(_from_rounded_queries, fmt, factor)
            yield KnownKernel(Id.SCORES_ROUNDED, description, run)


def narrow_outputs(fmt: Format, keys: int, output_format: Format) -> Iterator[KnownKernel]:
    for block in key_blocks(keys):
        description = f"The output is rounded to {fmt.name} after every {block} keys."
        for weights_fmt in dict.fromkeys([output_format, F32]):
            run = partial(flash_in_blocks, fmt, block, weights_fmt)
            yield KnownKernel(ACCUMULATOR_IDS[fmt], description, run)


def _from_rounded_scores(fmt: Format, before: bool, after: bool, queries: QueryBlock) -> Array:
    """The scores are rounded before the scale is applied, after it, or both."""
    products = round_array(queries.products, fmt) if before else queries.products
    scores = products.astype(np.float64) * queries.attention.scale
    return queries.output(round_array(scores, fmt).astype(np.float64) if after else scores)


def _from_rounded_queries(fmt: Format, factor: float, queries: QueryBlock) -> Array:
    scaled = round_array(queries.q * (queries.attention.scale * factor), fmt)
    return queries.output(scaled @ queries.k.mT / factor)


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
