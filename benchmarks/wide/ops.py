"""`op` and `eval`. The peer runs PyTorch in bf16 and in f64, and takes three errors."""

from functools import partial

import plain
import torch
from plain import MILLION, STOCHASTIC, rows, rows_of_4
from timing import Case
from torch import randn
from torch.nn import functional

import bf16cli


def in_pytorch(function, inputs):
    narrow, wide = (function(*plain.floats_as(t, inputs)) for t in (torch.bfloat16, torch.float64))
    return plain.errors(narrow, wide)


def op(title, function, make=rows, size=MILLION, **options):
    """The title starts with the op's name. `make` gives one input, or a list of them."""
    name = title.split()[0].rstrip(",")

    def prepare(n):
        made = make(n)
        inputs = made if isinstance(made, list) else [made]
        ours = partial(bf16cli.op, name, *inputs, threads=1, **options)
        return ours, partial(in_pytorch, function, inputs)

    return Case(f"op {title}", size, prepare)


def formula(text, function, names):
    def prepare(n):
        inputs = {name: rows(n) for name in names}
        ours = partial(bf16cli.evaluate, text, inputs, threads=1)
        return ours, partial(in_pytorch, function, inputs.values())

    return Case(f"eval {text}", MILLION, prepare)


def two(n):
    return [rows(n), rows(n)]


def logits_and_classes(n, classes=1000):
    return [randn(n // classes, classes), torch.randint(classes, (n // classes,))]


def matmul(a, b):
    """PyTorch's own bf16 matmul is very slow on a processor that has no bf16."""
    return a.float() @ b.float() if a.dtype == torch.bfloat16 else a @ b


CASES = [
    op("gelu", functional.gelu),
    op("gelu --backward", partial(plain.gradient, functional.gelu), backward=True),
    op("gelu --steps", functional.gelu, steps=True),
    op("gelu, stochastic", functional.gelu, **STOCHASTIC),
    op("gelu, mxfp4", functional.gelu, dtype="mxfp4"),
    op("add", torch.add, two),
    op("lt", lambda a, b: (a < b).double(), two),
    op("sin", torch.sin),
    op("bce", functional.binary_cross_entropy, lambda n: [torch.rand(n), torch.rand(n).round()]),
    op("cross_entropy", functional.cross_entropy, logits_and_classes),
    op("cross_entropy, 2 classes", functional.cross_entropy, lambda n: logits_and_classes(n, 2)),
    op("kl_div", functional.kl_div, lambda n: [rows(n).log_softmax(-1), rows(n).softmax(-1)]),
    op("sum", torch.sum),
    op("sum, stochastic", torch.sum, **STOCHASTIC),
    op("sum, truncating", torch.sum, rounding="truncate"),
    op("sum, axis 0", lambda x: x.sum(0), axis=0),
    op("dot", lambda a, b: (a * b).sum(), two),
    op("cumsum, one long row", lambda x: x.cumsum(-1), randn),
    op("softmax", plain.softmax),
    op("softmax, stochastic", plain.softmax, **STOCHASTIC),
    op("softmax, axis 0", lambda x: x.softmax(0), axis=0),
    op("softmax, rows of 4", plain.softmax, rows_of_4),
    op("softmax, one long row", plain.softmax, randn),
    op("layer_norm", plain.layer_norm),
    op("layer_norm, one long row", plain.layer_norm, randn),
    op("matmul, n x 256 x 256", matmul, lambda n: [randn(n, 256), randn(256, 256)], 1000),
    op("matmul, 128 x n x 128", matmul, lambda n: [randn(128, n), randn(n, 128)], 8000),
    op("matmul, 4 x n x 4", matmul, lambda n: [randn(4, n), randn(n, 4)], 100_000),
    op(
        "attention, n heads of 128 tokens",
        functional.scaled_dot_product_attention,
        lambda n: list(randn(3, 1, n, 128, 64)),
        20,
    ),
    op(
        "attention, decoding with n keys",
        functional.scaled_dot_product_attention,
        lambda n: [randn(1, 8, 1, 128), *randn(2, 1, 8, n, 128)],
        2000,
    ),
    formula("silu(a)*b", plain.swiglu, "ab"),
    formula("x*rsqrt(mean(x*x) + 1e-6)", plain.rms_norm, "x"),
]
