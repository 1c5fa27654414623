"""Kernels as GPU libraries write them, on the modelled hardware.

Each takes f32 arrays that hold values of the named format, and returns the f32 result that it would
then round to its output's format.
"""

import numpy as np
from support import cast

from hardware import special_functions as sfu
from hardware.tensor_cores import mma, truncated

HALF, ONE = np.float32(0.5), np.float32(1)


def parts_of_sum(a, b, length, gpu="H100", fmt="bf16"):
    """The f32 sum of each `length` terms of a @ b."""
    cuts = (slice(first, first + length) for first in range(0, a.shape[-1], length))
    return [mma(a[..., cut], b[..., cut, :], gpu, fmt) for cut in cuts]


def promoted(a, b, every=128, gpu="H100", fmt="e4m3"):
    """An fp8 matmul that moves its sum to an f32 register now and then, as CUTLASS does."""
    return sum(parts_of_sum(a, b, every, gpu, fmt))


def block_scaled(a, b, scale_a, scale_b, block=128):
    """DeepSeek's fp8 matmul: A has a scale for each block of a row, and B for each square."""
    of_columns = np.repeat(scale_b, block, axis=1)[:, : b.shape[1]]
    parts = parts_of_sum(a, b, block, "H100", "e4m3")
    return sum(part * (scale_a[:, n, None] * of_columns[n]) for n, part in enumerate(parts))


def split_k(a, b, parts, fmt="bf16", in_place=False, seed=None):
    """Each part is rounded to the format, or is added in place to an output of that format.

    With a seed, the parts of each element arrive in a random order, as atomic additions do.
    """
    tiles = -(-a.shape[-1] // 64)
    sums = np.stack(parts_of_sum(a, b, 64 * -(-tiles // parts), fmt=fmt))
    if seed is not None:
        sums = np.random.default_rng(seed).permuted(cast(sums, fmt), axis=0)
    if not in_place:
        return cast(sums, fmt).sum(axis=0)
    total = 0
    for part in sums:
        total = cast(total + part, fmt)
    return total


def narrow_accumulator(a, b, accumulator="f16", tile=16, fmt="f16"):
    """The running sum is rounded after each tile, as by an instruction with an f16 accumulator."""
    total = 0
    for first in range(0, a.shape[-1], tile):
        cut = slice(first, first + tile)
        total = cast(mma(a[..., cut], b[..., cut, :], "H100", fmt, total), accumulator)
    return total


def flash_attention(q, k, v, fmt="bf16", visible=True, lag=0, rounds=None, block=128):
    """One head, with the blocks of keys taken from the last to the first.

    The running maximum rises only by more than `lag` powers of two; FlashAttention 4 takes 8.
    `rounds` is "queries" or "scores" for a kernel that holds those in the format once scaled.
    """
    scale = np.float32(q.shape[1] ** -0.5) * sfu.LOG2_E
    if rounds == "queries":
        scores = mma(cast(q * scale, fmt), k.T, fmt=fmt)
    elif rounds == "scores":
        scores = cast(mma(q, k.T, fmt=fmt) * (scale / sfu.LOG2_E), fmt) * sfu.LOG2_E
    else:
        scores = mma(q, k.T, fmt=fmt) * scale
    scores = np.where(visible, scores, np.float32(-np.inf))
    # FlashAttention 3 lifts its fp8 weights toward the top of their format's range.
    lift = np.float32(8 if fmt == "e4m3" else 0)
    top = np.full((len(q), 1), -1e30, np.float32)
    total, output = np.zeros_like(top), np.zeros((len(q), v.shape[1]), np.float32)
    for first in range(0, len(k), block)[::-1]:
        cut = slice(first, first + block)
        highest = scores[:, cut].max(axis=1, keepdims=True)
        new_top = np.where(highest > top + lag, highest, top)
        weights, kept = sfu.ex2(scores[:, cut] - new_top + lift), sfu.ex2(top - new_top)
        narrow = weights if fmt == "tf32" else cast(weights, fmt)
        total = total * kept + weights.sum(axis=1, keepdims=True)
        output, top = mma(narrow, v[cut], fmt=fmt, start=output * kept), new_top
    return output * sfu.rcp(total)


def gelu_by_tanh(x):
    """As in FlashInfer."""
    inner = np.float32(np.sqrt(2 / np.pi)) * (x + np.float32(0.044715) * x * x * x)
    return x * (HALF * (ONE + sfu.tanh(inner)))


def sigmoid_by_tanh(x):
    return HALF * sfu.tanh(HALF * x) + HALF


def silu_by_tanh(x):
    """One tanh and one fused multiply-add."""
    half = (HALF * x).astype(np.float64)
    return (half * sfu.tanh(half) + half).astype(np.float32)


def sigmoid(x):
    return sfu.rcp(ONE + sfu.exp(-x))


def softplus(x):
    return np.where(x > 20, x, sfu.log(ONE + sfu.exp(np.minimum(x, 20))))


def softmax(x):
    weights = sfu.exp(x - x.max(axis=-1, keepdims=True))
    return weights * sfu.rcp(weights.sum(axis=-1, keepdims=True))


def log_softmax(x):
    shifted = x - x.max(axis=-1, keepdims=True)
    return shifted - sfu.log(sfu.exp(shifted).sum(axis=-1, keepdims=True))


def tanh_in_16_bits(x, fmt="bf16"):
    """tanh.approx.bf16 and tanh.approx.f16, which truncate."""
    return truncated(sfu.tanh(x), {"bf16": 8, "f16": 11}[fmt]).astype(np.float32)


def cumsum(x, fmt="bf16", block=32):
    """PyTorch's CUDA scan along the last axis: Sklansky's tree on each block, all in the format."""
    sums = np.array(x, np.float32)
    for first in range(0, sums.shape[-1], block):
        part = sums[..., first : first + block]
        if first:
            part[..., 0] = cast(part[..., 0] + sums[..., first - 1], fmt)
        places = np.arange(part.shape[-1])
        for level in range(block.bit_length() - 1):
            # The upper half of each group takes the last sum of its lower half.
            upper = places[(places >> level) % 2 == 1]
            source = (upper >> level << level) - 1
            part[..., upper] = cast(part[..., upper] + part[..., source], fmt)
    return sums
