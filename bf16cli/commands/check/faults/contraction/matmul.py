"""The faults of matmul kernels. Each lists its variants, and `best_variant` chooses one."""

import math
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from bf16cli.commands.check.faults import thresholds
from bf16cli.commands.check.faults.contraction.search import Variant, best_variant
from bf16cli.commands.check.faults.generic.casts import short_formats
from bf16cli.commands.check.faults.model import Observation
from bf16cli.formats.arrays import Array, round_array
from bf16cli.formats.elements import BF16, F16, TF32, Format
from bf16cli.formats.rounding import Mode, Rounding
from bf16cli.reference.contraction import MatmulSample
from bf16cli.reference.matmul import Terms, accumulated, hopper_fp8
from bf16cli.text import counted

_Variants = Iterator[Variant[Terms]]

# The numbers of terms that kernels add in one pass of their K loop.
_TILES = (8, 16, 32, 64, 128, 256)
# A replay of a running sum is a loop in Python, so one with more additions is not tried.
_MAX_ADDITIONS = 1 << 14


def _with_bias(times: int, terms: Terms) -> Array:
    total: Array = terms.total + times * terms.bias
    return total


@best_variant
def bias_missing(observed: Observation[MatmulSample]) -> _Variants:
    if observed.reference_sample.contraction.has_bias:
        yield partial(_with_bias, 0), "The bias is not added."


@best_variant
def bias_twice(observed: Observation[MatmulSample]) -> _Variants:
    if observed.reference_sample.contraction.has_bias:
        yield partial(_with_bias, 2), "The bias is added twice. With split-K, add it in one part."


@best_variant
def transposed_b(observed: Observation[MatmulSample]) -> _Variants:
    matmul = observed.reference_sample.contraction
    if observed.fails_by_distance and min(matmul.depth, matmul.width) > 1:
        message = "B is read with its rows and columns swapped. Check its strides"
        if matmul.depth == matmul.width:
            message += f", or {'drop' if matmul.transposes_b else 'add'} `transpose_b=True`"
        yield lambda terms: _with_bias(1, matmul.misread.terms(terms.positions)), f"{message}."


def _with_terms(part: slice, sign: int, terms: Terms) -> Array:
    """The result with some terms added once more (sign 1), or left out (sign -1)."""
    total: Array = _with_bias(1, terms) + sign * terms.products[:, part].sum(axis=1)
    return total


@best_variant
def dropped_k_tail(observed: Observation[MatmulSample]) -> _Variants:
    depth = observed.reference_sample.contraction.depth
    counts = {*range(1, 129), *(depth % tile or tile for tile in (256, 512))}
    for count in sorted(count for count in counts if count < depth):
        message = (
            f"Each sum lacks its last {counted(count, 'term')} of {depth:,}. Check the K loop."
        )
        yield partial(_with_terms, slice(-count, None), -1), message


@best_variant
def stale_k_tail(observed: Observation[MatmulSample]) -> _Variants:
    depth = observed.reference_sample.contraction.depth
    for tile in (tile for tile in _TILES if tile < depth and depth % tile):
        message = (
            f"The last tile of {tile} terms is only partly loaded, and still holds the end of the"
            " tile before it. Fill it with zeros."
        )
        yield partial(_with_terms, slice(depth - tile, depth - depth % tile), 1), message


def _from_cast_inputs(fmt: Format, mode: Mode, terms: Terms) -> Array:
    a, b = (round_array(x, fmt, Rounding(mode)).astype(np.float64) for x in (terms.a, terms.b))
    total: Array = np.vecdot(a, b) + terms.bias
    return total


def _narrow_inputs(fmt: Format, observed: Observation[MatmulSample]) -> _Variants:
    matmul = observed.reference_sample.contraction
    advice = "Turn TF32 off" if fmt is TF32 else "Keep them wide"
    if any(not matmul.given[name].narrow_format for name in "ab"):
        for mode in (Mode.NEAREST_EVEN, Mode.TRUNCATE):
            how = "truncated" if mode is Mode.TRUNCATE else "rounded"
            meant = f'If it is meant, add `allow="{fmt.name}-inputs"`.'
            message = f"The inputs are {how} to {fmt.name}. {advice}. {meant}"
            yield partial(_from_cast_inputs, fmt, mode), message


@best_variant
def tf32_inputs(observed: Observation[MatmulSample]) -> _Variants:
    return _narrow_inputs(TF32, observed)


@best_variant
def bf16_inputs(observed: Observation[MatmulSample]) -> _Variants:
    return _narrow_inputs(BF16, observed)


def _from_rounded_parts(fmt: Format, length: int, terms: Terms) -> Array:
    total: Array = (
        round_array(terms.sums_of(length), fmt).sum(axis=0, dtype=np.float64) + terms.bias
    )
    return total


def _part_lengths(depth: int) -> list[int]:
    """How many terms a tile of a K loop may have, or a part of a split one. Longest first."""
    splits = {
        math.ceil(depth / (parts * tile)) * tile
        for parts in (2, 3, 4, 5, 6, 8, 16)
        for tile in (1, 32, 64)
    }
    return sorted((n for n in {*splits, *_TILES, 512, 1024} if 1 < n < depth), reverse=True)


@best_variant
def split_k_rounded(observed: Observation[MatmulSample]) -> _Variants:
    depth = observed.reference_sample.contraction.depth
    for length in _part_lengths(depth):
        parts = math.ceil(depth / length)
        for fmt in (BF16, F16):
            message = (
                f"Each sum is split into {parts} parts, which are rounded to {fmt.name} before they"
                " are added. Keep the parts in f32."
            )
            yield partial(_from_rounded_parts, fmt, length), message


def _narrow_sums(fmt: Format, width: str, lengths: Iterable[int], depth: int) -> _Variants:
    for length in (length for length in lengths if 1 < depth / length <= _MAX_ADDITIONS):
        every = f"every {length:,} terms" if length > 1 else "every term"
        message = f"The sum is rounded to {width} after {every}. Accumulate in f32."
        yield partial(accumulated, fmt, length), message


def _is_widespread(observed: Observation[MatmulSample]) -> bool:
    """Whether results differ all over the output, as those of a narrow accumulator do."""
    return bool(
        observed.sample.differs[observed.sample.is_random].mean() > thresholds.MIN_DIFFERING_SHARE
    )


def _narrow_accumulator(fmt: Format, observed: Observation[MatmulSample]) -> _Variants:
    depth = observed.reference_sample.contraction.depth
    if observed.fails_by_distance and _is_widespread(observed):
        yield from _narrow_sums(fmt, fmt.name, (*_part_lengths(depth), 4, 2, 1), depth)


@best_variant
def bf16_accumulator(observed: Observation[MatmulSample]) -> _Variants:
    return _narrow_accumulator(BF16, observed)


@best_variant
def f16_accumulator(observed: Observation[MatmulSample]) -> _Variants:
    return _narrow_accumulator(F16, observed)


@best_variant
def short_accumulator(observed: Observation[MatmulSample]) -> _Variants:
    depth = observed.reference_sample.contraction.depth
    if not _is_widespread(observed):
        return
    if observed.fails_by_distance:
        for fmt in short_formats():
            yield from _narrow_sums(fmt, f"{fmt.fraction_bits + 1} bits", (32, 16, 1), depth)
    fault = "The sum is truncated to 14 bits, as in Hopper's fp8 tensor cores."
    for group in (32, 16):
        yield partial(hopper_fp8, group=group), f"{fault} Move it to f32 every 128 terms."
    yield partial(hopper_fp8, moved_every=128), f"{fault} Move the sum to f32 more often."
