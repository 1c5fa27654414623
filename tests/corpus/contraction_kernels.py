"""Models of matmul and attention kernels. Each gives what it holds in f32 before its store."""

import math

import torch
from torch.nn import functional as F


def through(x, dtype):
    return x.to(dtype).float()


def chopped(x, bits):
    fraction, power = torch.frexp(x.double())
    return torch.ldexp((fraction * 2.0**bits).trunc(), power - bits).float()


def parts(a, b, step):
    return [a[:, k : k + step] @ b[k : k + step] for k in range(0, len(b), step)]


def added(terms, keep=lambda total: total, start=0.0):
    for term in terms:
        start = keep(start + term)
    return start


def products(a, b):
    return a.T[:, :, None] * b[:, None, :]


def tensor_core(a, b, width, fraction_bits):
    """V100 is (4, 23), A100 (8, 24), H100 (16, 25), and H100 with fp8 inputs (32, 13)."""

    def power(x):
        return torch.where(x == 0, -400, torch.frexp(x)[1] - 1)

    total = torch.zeros(len(a), b.shape[1], dtype=torch.float64)
    for x, y in zip(a.double().split(width, 1), b.double().split(width), strict=True):
        top = (power(x).T[:, :, None] + power(y)[:, None, :]).amax(0).maximum(power(total))
        unit = 2.0 ** (top - fraction_bits).double()
        units = (products(x, y) / unit).trunc().sum(0) + (total / unit).trunc()
        total = chopped(units * unit, min(24, fraction_bits + 1)).double()
    return total.float()


def three_tf32(a, b):
    """Each f32 input as the sum of two tf32 values, without the product of the low parts."""
    high_a, high_b = chopped(a, 11), chopped(b, 11)
    return high_a @ high_b + (high_a @ chopped(b - high_b, 11) + chopped(a - high_a, 11) @ high_b)


def online(
    scores,
    v,
    cast,
    block=32,
    exp=torch.exp,
    keep=lambda x: x,
    keep_sum=lambda x: x,
    rescales=True,
    slack=0.0,
    sums_cast=False,
):
    """Flash attention. With `slack`, the maximum is only raised when it grows by so much."""
    top = torch.full((*scores.shape[:-1], 1), -math.inf)
    total = output = 0.0
    for part, values in zip(scores.split(block, -1), v.split(block, -2), strict=True):
        largest = part.amax(-1, keepdim=True)
        new = torch.where(largest > top + slack, largest, top)
        safe = new.nan_to_num(neginf=0)
        weights, shrink = exp(part - safe), torch.exp(top - safe)
        added = (cast(weights) if sums_cast else weights).sum(-1, keepdim=True)
        total = keep_sum(total * shrink + added)
        output, top = keep(output * (shrink if rescales else 1) + cast(weights) @ values), new
    return output / torch.where(total == 0, 1, total)


def split_keys(scores, v, cast):
    """Flash decoding: each third of the keys gives a result, and those are merged."""
    thirds = list(zip(scores.chunk(3, -1), v.chunk(3, -2), strict=True))
    shares = torch.stack([part.logsumexp(-1, True) for part, _ in thirds]).softmax(0).nan_to_num()
    return (shares * torch.stack([online(part, values, cast) for part, values in thirds])).sum(0)


def linear_exp(x):
    """Schraudolph's: a straight line between the powers of two."""
    power = (x * math.log2(math.e)).clamp(min=-126)
    return (1 + power - power.floor()) * power.floor().exp2() * (x > -80)


def with_zero_keys(scores, v, count):
    return F.pad(scores, (0, count)), F.pad(v, (0, 0, 0, count))
