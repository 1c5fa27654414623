"""`scan` and `cast` of arrays. The peer casts in a few lines of PyTorch."""

from functools import partial

import torch
from plain import STOCHASTIC, cast_error, to_bf16
from timing import Case
from torch import randn

import bf16cli
from bf16cli.formats.elements import NF4_LEVELS

WIDTH = 1024
SIZE = 3000 * WIDTH


def weight(n):
    return randn(n // WIDTH, WIDTH)


def stochastic(x):
    bits = x.view(torch.int32)
    return ((bits + torch.randint_like(bits, 1 << 16)) & ~0xFFFF).view(torch.float32)


def e4m3(x):
    return x.to(torch.float8_e4m3fn).float()


def mxfp8(x):
    blocks = x.reshape(-1, 32)
    scales = torch.exp2(blocks.abs().amax(1, keepdim=True).log2().floor() - 8)
    return e4m3((blocks / scales).clamp(-448, 448)) * scales


def symmetric(x, bits, group):
    groups, top = x.reshape(-1, group), 2 ** (bits - 1)
    scales = groups.abs().amax(1, keepdim=True) / (top - 0.5)
    return (groups / scales).round().clamp(-top, top - 1) * scales


def uint4_g128(x):
    groups = x.reshape(-1, 128)
    low, high = groups.aminmax(dim=1, keepdim=True)
    scales = (high - low) / 15
    zeros = (-low / scales).round()
    return ((groups / scales + zeros).round().clamp(0, 15) - zeros) * scales


def nf4(x):
    groups, levels = x.reshape(-1, 64), torch.tensor(NF4_LEVELS.levels)
    scales = groups.abs().amax(1, keepdim=True)
    return levels[torch.bucketize(groups / scales, (levels[1:] + levels[:-1]) / 2)] * scales


def q4_0(x):
    groups = x.reshape(-1, 32)
    scales = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -8
    return ((groups / scales + 8.5).trunc().clamp(0, 15) - 8) * scales.half()


# The formats that take many lines have a simpler one as their peer.
PEERS = {
    "bf16": to_bf16,
    "e4m3": e4m3,
    "mxfp8": mxfp8,
    "nvfp4": mxfp8,
    "fp8_block": mxfp8,
    "int8_row": partial(symmetric, bits=8, group=WIDTH),
    "int4_g32": partial(symmetric, bits=4, group=32),
    "uint4_g128": uint4_g128,
    "nf4": nf4,
    "q8_0": partial(symmetric, bits=8, group=32),
    "q4_0": q4_0,
}


def call(function, title, peer, make=weight, size=SIZE, **options):
    def prepare(n):
        x = make(n)
        return partial(function, x, threads=1, **options), partial(peer, x)

    return Case(f"{function.__name__} {title}", size, prepare)


def scan(title, cast, **options):
    return call(bf16cli.scan, title, partial(cast_error, cast=cast), **options)


def lost_updates(x):
    return (x.bfloat16() + 1e-5 == x.bfloat16()).sum()


def update_by_a_tensor(n):
    x, step = randn(n), 1e-3 * randn(n)
    return (
        partial(bf16cli.scan, x, update=step, threads=1),
        lambda: (to_bf16(to_bf16(x) + step) - to_bf16(x) - step).norm() / step.norm(),
    )


CASES = [
    *(scan(f"to {name}", peer, dtype=name) for name, peer in PEERS.items()),
    scan("to bf16, stochastic", stochastic, **STOCHASTIC),
    scan(
        "to mxfp8, a 3 x 3 convolution",
        mxfp8,
        make=lambda n: randn(n // 288 * 32, 3, 3),
        dtype="mxfp8",
    ),
    scan("to bf16, half of it NaN", to_bf16, make=lambda n: weight(n).log()),
    call(bf16cli.scan, "--update 1e-5", lost_updates, update=1e-5),
    Case("scan --update, a tensor", SIZE, update_by_a_tensor),
    *(call(bf16cli.cast, f"to {name}", peer, dtype=name) for name, peer in PEERS.items()),
    call(bf16cli.cast, "to bf16, stochastic", stochastic, **STOCHASTIC),
    call(
        bf16cli.cast,
        "of a Python list",
        lambda x: to_bf16(torch.tensor(x)),
        lambda n: randn(n).tolist(),
        100_000,
    ),
]
