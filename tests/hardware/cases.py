"""Calls of `check` on the modelled kernels, and faults to plant in their results."""

from dataclasses import dataclass, field
from functools import cache

import numpy as np
from support import DTYPES, normal

from hardware import kernels
from hardware.tensor_cores import mma


@dataclass(frozen=True)
class KernelCase:
    op: str
    inputs: tuple
    # The kernel's result before it is rounded to `dtype`, and the right one.
    result: np.ndarray
    exact: np.ndarray
    dtype: str
    options: dict = field(default_factory=dict)

    def stored(self, values=None):
        return stored(self.result if values is None else values, self.dtype)


def stored(values, dtype):
    return np.asarray(values, np.float32).astype(DTYPES.get(dtype, np.float32))


def wide(values):
    return values.astype(np.float64)


def matmul(kernel, inputs="bf16", dtype="bf16", depth=512, has_one_sign=False):
    a, b = normal((24, depth), 1), normal((depth, 24), 2)
    a, b = (stored(np.abs(x) if has_one_sign else x, inputs) for x in (a, b))
    result = kernel(a.astype(np.float32), b.astype(np.float32))
    return KernelCase("matmul", (a, b), result, wide(a) @ wide(b), dtype)


def attention(fmt="bf16", dtype="bf16", scale=1, **options):
    q, k = (stored(normal((tokens, 32), tokens, scale), fmt) for tokens in (24, 160))
    v = stored(normal((160, 32), 3), fmt)
    result = kernels.flash_attention(*(x.astype(np.float32) for x in (q, k, v)), fmt, **options)
    weights = np.exp(wide(q) @ wide(k).T / np.sqrt(32))
    exact = weights @ wide(v) / weights.sum(axis=1, keepdims=True)
    return KernelCase("attention", (q, k, v), result, exact, dtype)


def of_one_input(op, kernel, exact, dtype, scale=3):
    x = stored(normal((24, 256), 0, scale), dtype)
    return KernelCase(op, (x,), kernel(x.astype(np.float32)), exact(wide(x)), dtype)


def gelu(dtype):
    def exact(x):
        return x / (1 + np.exp(-np.sqrt(8 / np.pi) * (x + 0.044715 * x**3)))

    return of_one_input("gelu_tanh", kernels.gelu_by_tanh, exact, dtype, scale=2)


def fp8(gpu, fmt="e4m3", **options):
    return matmul(lambda a, b: mma(a, b, gpu, fmt), fmt, **options)


def split_k(parts, **options):
    return matmul(lambda a, b: kernels.split_k(a, b, parts, **options), depth=896)


def accumulator(fmt, tile):
    return matmul(lambda a, b: kernels.narrow_accumulator(a, b, fmt, tile, fmt), fmt, fmt)


def cumsum(dtype):
    return of_one_input(
        "cumsum", lambda x: kernels.cumsum(x, dtype, 64), lambda x: x.cumsum(axis=1), dtype, 1
    )


# What a GPU cannot avoid, and what is a fault unless it is allowed: each case's cause and maker.
UNAVOIDABLE = {
    "Hopper's fp8": ("short-accumulator", lambda: fp8("H100")),
    "Ada's e5m2 into f32": ("short-accumulator", lambda: fp8("Ada", "e5m2", dtype="f32")),
    "fp8 of one sign": ("short-accumulator", lambda: fp8("H100", has_one_sign=True)),
    "fp8 moved to f32": ("short-accumulator", lambda: matmul(kernels.promoted, "e4m3", "f16")),
    "GELU in bf16": ("approximate-function", lambda: gelu("bf16")),
    "GELU in f16": ("approximate-function", lambda: gelu("f16")),
    "SiLU by tanh": (
        "approximate-function",
        lambda: of_one_input("silu", kernels.silu_by_tanh, lambda x: x / (1 + np.exp(-x)), "f16"),
    ),
    "softplus by lg2": (
        "approximate-function",
        lambda: of_one_input("softplus", kernels.softplus, lambda x: np.logaddexp(0, x), "f16", 4),
    ),
}
ALLOWABLE = {
    "TF32 matmul": (
        "tf32-inputs",
        lambda: matmul(lambda a, b: mma(a, b, fmt="tf32"), "f32", "f32"),
    ),
    "TF32 attention": ("tf32-inputs", lambda: attention("tf32", "f32")),
    "7 rounded parts": ("split-k-rounded", lambda: split_k(7)),
    "f16 accumulator": ("f16-accumulator", lambda: accumulator("f16", 16)),
    "bf16 accumulator": ("bf16-accumulator", lambda: accumulator("bf16", 32)),
    "rounded scores": ("scores-rounded", lambda: attention(scale=3, rounds="scores")),
    "rounded queries": ("scores-rounded", lambda: attention("f16", "f16", 3, rounds="queries")),
    "CUDA's cumsum": ("bf16-accumulator", lambda: cumsum("bf16")),
    "GELU in f32": ("approximate-function", lambda: gelu("f32")),
}


@cache
def case_named(name):
    """Its cause, and the case."""
    cause, make = (UNAVOIDABLE | ALLOWABLE)[name]
    return cause, make()


def with_faults(result):
    """The result with each of some faults that no behaviour accounts for, by name."""
    tile, one, nan = (result.copy() for _ in range(3))
    tile[8:16, 8:16] = 0
    one[20, 7] += np.abs(result).max() / 4
    nan[3, 3] = np.nan
    return {"tile": tile, "one element": one, "NaN": nan, "factor": result * 1.02}
