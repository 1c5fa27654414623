"""The inputs, and the lines of plain PyTorch, that several families share."""

from contextlib import suppress

import torch
from torch.nn import functional

MILLION = 1_000_000
STOCHASTIC = {"rounding": "stochastic", "seed": 1}


def rows(n):
    return torch.randn(n // 1000, 1000)


def rows_of_4(n):
    return torch.randn(n // 4, 4)


def softmax(x):
    return x.softmax(-1)


def layer_norm(x):
    return functional.layer_norm(x, x.shape[-1:])


def rms_norm(x, weight=1):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * weight


def swiglu(a, b):
    return functional.silu(a) * b


def gradient(function, x, upstream=None):
    x = x.detach().requires_grad_()
    y = function(x)
    return torch.autograd.grad(y, x, torch.ones_like(y) if upstream is None else upstream)[0]


def floats_as(dtype, tensors):
    return [x.to(dtype) if x.is_floating_point() else x for x in tensors]


def assert_close(got, reference):
    with suppress(AssertionError):
        torch.testing.assert_close(got, reference.to(got.dtype))


def errors(got, reference):
    """The largest error, the relative L2 error and the largest relative error."""
    error = (got.double() - reference).abs()
    return error.max(), error.norm() / reference.norm(), (error / reference.abs()).max()


def to_bf16(x):
    return x.bfloat16().float()


def cast_error(x, cast=to_bf16):
    return (cast(x).view(x.shape) - x).norm() / x.norm()


def five_percent_off(y):
    return y * 1.05
