"""The faults of matmul kernels. Each lists its variants, and `best_variant` chooses one."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from bf16cli.commands.check.faults import thresholds
from bf16cli.commands.check.faults.contraction.search import Variant, best_variant, with_advice
from bf16cli.commands.check.faults.model import Observation
from bf16cli.formats.arrays import Array, round_array
from bf16cli.formats.elements import BF16, F16, TF32, Format
from bf16cli.formats.rounding import Mode, Rounding
from bf16cli.reference import known_kernels
from bf16cli.reference.contraction import MatmulSample
from bf16cli.reference.matmul import Terms
from bf16cli.text import counted

_Variants = Iterator[Variant[Terms]]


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
    if observed.fails_by_distance and min(matmul.depth, matmul.width) > 1 and not matmul.scales:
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
    for tile in (tile for tile in known_kernels.TILES if tile < depth and depth % tile):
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
            message = f"The inputs are {how} to {fmt.name}. {advice}."
            yield partial(_from_cast_inputs, fmt, mode), message


@best_variant
def tf32_inputs(observed: Observation[MatmulSample]) -> _Variants:
    return _narrow_inputs(TF32, observed)


@best_variant
def bf16_inputs(observed: Observation[MatmulSample]) -> _Variants:
    return _narrow_inputs(BF16, observed)


@best_variant
def split_k_rounded(observed: Observation[MatmulSample]) -> _Variants:
    depth = observed.reference_sample.contraction.depth
    # To try every count of parts takes time, which is spent only on an output that fails.
    lengths = known_kernels.part_lengths(depth, is_thorough=observed.fails_by_distance)
    return with_advice(known_kernels.rounded_parts(depth, lengths), "Keep the parts in f32.")


def _is_widespread(observed: Observation[MatmulSample]) -> bool:
    """Whether results differ all over the output, as those of a narrow accumulator do."""
    return bool(
        observed.sample.differs[observed.sample.is_random].mean() > thresholds.MIN_DIFFERING_SHARE
    )


def _narrow_accumulator(fmt: Format, observed: Observation[MatmulSample]) -> _Variants:
    if observed.fails_by_distance and _is_widespread(observed):
        kernels = known_kernels.narrow_sums(fmt, observed.reference_sample.contraction.depth)
        yield from with_advice(kernels, "Accumulate in f32.")


@best_variant
def bf16_accumulator(observed: Observation[MatmulSample]) -> _Variants:
    return _narrow_accumulator(BF16, observed)


@best_variant
def f16_accumulator(observed: Observation[MatmulSample]) -> _Variants:
    return _narrow_accumulator(F16, observed)


@best_variant
def short_accumulator(observed: Observation[MatmulSample]) -> _Variants:
    matmul = observed.reference_sample.contraction
    if not _is_widespread(observed):
        return
    if observed.fails_by_distance:
        yield from with_advice(known_kernels.short_sums(matmul.depth), "Accumulate in f32.")
    kernels = known_kernels.fp8_sums(matmul, is_thorough=False)
    yield from with_advice(kernels, "Move the sum to f32 more often.")
