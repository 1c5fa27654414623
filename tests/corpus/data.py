"""Inputs as models have them, and the ops as PyTorch spells them."""

import torch
from torch.nn import functional as F

from corpus.trial import Trial

DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16}
KINDS = {
    "normal": lambda draw: draw(),
    "wide": lambda draw: 4 * draw(),
    "small": lambda draw: 0.02 * draw(),
    "offset": lambda draw: 3 + draw(),
    "heavy-tailed": lambda draw: (draw() * draw().exp()).clamp(-60, 60),
}


class Draws:
    def __init__(self, seed):
        self.generator = torch.Generator().manual_seed(seed)

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator, dtype=torch.float64)

    def uniform(self, *shape):
        return torch.rand(shape, generator=self.generator, dtype=torch.float64)

    def of(self, kind, shape, dtype):
        return KINDS[kind](lambda: self.normal(*shape)).to(dtype)

    def choice(self, options):
        return list(options)[int(self.uniform(1) * len(options))]


ACTIVATIONS = {
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "mish": F.mish,
    "softplus": F.softplus,
    "elu": F.elu,
    "hardswish": F.hardswish,
    "leaky_relu": F.leaky_relu,
    "logsigmoid": F.logsigmoid,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}
ROW_OPS = {
    "softmax": lambda x: x.softmax(-1),
    "log_softmax": lambda x: x.log_softmax(-1),
    "logsumexp": lambda x: x.logsumexp(-1),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[-1:]),
    "rms_norm": lambda x: F.rms_norm(x, x.shape[-1:], eps=1e-5),
    "sum": lambda x: x.sum(-1),
    "mean": lambda x: x.mean(-1),
    "cumsum": lambda x: x.cumsum(-1),
}
OPS = {**ACTIVATIONS, **ROW_OPS, "exp": torch.exp, "log": torch.log, "erf": torch.erf}


def gradient(function, x, incoming):
    leaf = x.clone().requires_grad_()
    return torch.autograd.grad(function(leaf), leaf, incoming.to(x.dtype))[0]


def trial_of(name, op, x, got, is_correct, causes=(), **options):
    """`got` is rounded to the input's dtype, if the kernel has not done that."""
    if op in ROW_OPS:
        options["axis"] = -1
    return Trial(name, (op, x), got.to(x.dtype), OPS[op](x.double()), is_correct, causes, options)
