"""Faults in an attention's arithmetic. Each lists its variants, and `best_variant` chooses one."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from bf16cli.commands.check.faults.contraction.noise import is_noisier
from bf16cli.commands.check.faults.contraction.search import Variant, best_variant, with_advice
from bf16cli.commands.check.faults.model import Observation
from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import BF16, F16, Format
from bf16cli.reference import known_kernels
from bf16cli.reference.attention import QueryBlock, exponentials, totals
from bf16cli.reference.contraction import AttentionSample

_Variants = Iterator[Variant[QueryBlock]]


@best_variant
def missing_rescale(observed: Observation[AttentionSample]) -> _Variants:
    """An online softmax does not rescale what it has summed when its running maximum rises."""
    if not observed.fails_by_distance:
        return
    for block in known_kernels.key_blocks(observed.reference_sample.contraction.depth):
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
    advice = "exp magnifies that, so scale the scores in f32 and keep them so."
    return with_advice(known_kernels.rounded_scores(), advice)


@best_variant
def bf16_accumulator(observed: Observation[AttentionSample]) -> _Variants:
    return _narrow_accumulator(BF16, observed)


@best_variant
def f16_accumulator(observed: Observation[AttentionSample]) -> _Variants:
    return _narrow_accumulator(F16, observed)


def _narrow_accumulator(fmt: Format, observed: Observation[AttentionSample]) -> _Variants:
    if observed.fails_by_distance or observed.cached(is_noisier):
        keys = observed.reference_sample.contraction.depth
        kernels = known_kernels.narrow_outputs(fmt, keys, observed.sample.fmt)
        yield from with_advice(kernels, "Accumulate in f32.")
