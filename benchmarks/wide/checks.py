"""`check`. The peer computes the reference in f64, and calls `torch.testing.assert_close`."""

from functools import partial

import plain
import torch
from plain import MILLION, five_percent_off, layer_norm, rows, rows_of_4, softmax
from timing import EXPLAINS_A_FAILURE, USUAL, Case
from torch import randn
from torch.nn import functional

import bf16cli

VOCABULARY = 32_000


def check(title, function, make=rows, size=MILLION, *, kernel=None, fault=None, **options):
    """The title starts with the op's name. `make` gives one input, or a list or a dict of them.

    The output is that of `kernel`, or else of `function`, and then spoilt by `fault`.
    """
    name, dtype = title.split(", ")[0], options.pop("dtype", torch.bfloat16)

    def prepare(n):
        made = make(n)
        names = list(made) if isinstance(made, dict) else None
        listed = made.values() if names else made if isinstance(made, list) else [made]
        inputs = plain.floats_as(dtype, listed)
        got = (kernel or function)(*inputs)
        got = fault(got) if fault else got
        given = [dict(zip(names, inputs, strict=True))] if names else inputs
        return (
            partial(bf16cli.check, name, *given, got=got, threads=1, **options),
            lambda: plain.assert_close(got, function(*plain.floats_as(torch.float64, inputs))),
        )

    return Case(f"check {title}", size, prepare, EXPLAINS_A_FAILURE if fault else USUAL)


def backward(name, function, size, fault=None):
    def prepare(n):
        x, upstream = randn(2, n // 1024, 1024).bfloat16()
        got = plain.gradient(function, x, upstream)
        got = fault(got) if fault else got
        return (
            partial(bf16cli.check, name, x, backward=True, grad=upstream, got=got, threads=1),
            lambda: plain.assert_close(
                got, plain.gradient(function, x.double(), upstream.double())
            ),
        )

    if fault:
        return Case(f"check {name} --backward, 5% off", size, prepare, EXPLAINS_A_FAILURE)
    return Case(f"check {name} --backward", size, prepare)


def in_f32(function):
    return lambda *inputs: function(*(x.float() for x in inputs)).bfloat16()


def matmul(title, shapes, size, fault=None):
    def make(n):
        return [randn(shape) for shape in shapes(n)]

    kernel = in_f32(torch.matmul)
    return check(f"matmul, {title}", torch.matmul, make, size, kernel=kernel, fault=fault)


def attention(title, shapes, size, fault=None, causal=False):
    def make(n):
        queries, keys = shapes(n)
        return [randn(queries), randn(keys), randn(keys)]

    function = partial(functional.scaled_dot_product_attention, is_causal=causal, enable_gqa=True)
    return check(f"attention, {title}", function, make, size, fault=fault, causal=causal)


def truncated(y):
    return (y.view(torch.int32) & ~0xFFFF).view(torch.float32).bfloat16()


def softmax_in_steps(x):
    return x.exp() / x.exp().sum(-1, keepdim=True)


def logits_and_tokens(n):
    return [randn(n, VOCABULARY), torch.randint(VOCABULARY, (n,))]


def cross_entropy_gradient(logits, tokens):
    return plain.gradient(lambda x: functional.cross_entropy(x, tokens), logits)


def decoding(n):
    return (1, 32, 1, 128), (1, 8, n, 128)


def short_sequences(n):
    return [(n, 4, 16, 32)] * 2


CASES = [
    check("silu", functional.silu),
    check("silu, small", functional.silu, randn, 4000),
    check(
        "silu, truncating",
        functional.silu,
        kernel=lambda x: functional.silu(x.float()),
        fault=truncated,
    ),
    check("silu, garbage", functional.silu, fault=torch.randn_like),
    check("gelu, f32", functional.gelu, dtype=torch.float32),
    check("softmax", softmax),
    check("softmax, f32", softmax, dtype=torch.float32),
    check("softmax, in eager steps", softmax, kernel=softmax_in_steps),
    check("softmax, garbage", softmax, fault=torch.rand_like),
    check("softmax, axis 0", lambda x: x.softmax(0), axis=0),
    check("softmax, rows of 4", softmax, rows_of_4),
    check("softmax, one long row", softmax, randn),
    check("log_softmax", lambda x: x.log_softmax(-1)),
    check("layer_norm", layer_norm),
    check("layer_norm, f32", layer_norm, dtype=torch.float32),
    check(
        "layer_norm, small, 5% off",
        layer_norm,
        lambda n: randn(n // 128, 128),
        10_240,
        fault=five_percent_off,
    ),
    check("sum", torch.sum),
    check("sum, doubled", torch.sum, fault=lambda y: 2 * y),
    check("sum, axis 0", lambda x: x.sum(0), axis=0),
    check("cumsum, f32, one long row", lambda x: x.cumsum(-1), randn, dtype=torch.float32),
    check("cross_entropy, n x 32,000", functional.cross_entropy, logits_and_tokens, 40),
    check(
        "cross_entropy, --backward, n x 32,000",
        cross_entropy_gradient,
        logits_and_tokens,
        20,
        backward=True,
    ),
    check("silu(a)*b, in eager steps", plain.swiglu, lambda n: {"a": randn(n), "b": randn(n)}),
    check("x*rsqrt(mean(x*x) + 1e-6), in eager steps", plain.rms_norm, lambda n: {"x": rows(n)}),
    backward("softmax", softmax, 512_000),
    backward("layer_norm", layer_norm, 512_000),
    backward("layer_norm", layer_norm, 81_920, five_percent_off),
    matmul("1 x 4096 x n", lambda n: [(1, 4096), (4096, n)], 4000),
    matmul("1 x 4096 x n, 5% off", lambda n: [(1, 4096), (4096, n)], 4000, five_percent_off),
    matmul("n x 64 x 64", lambda n: [(n, 64), (64, 64)], 60),
    matmul("n x 64 x 64, garbage", lambda n: [(n, 64), (64, 64)], 60, torch.randn_like),
    matmul("n x 1024 x 1024", lambda n: [(n, 1024), (1024, 1024)], 1000),
    matmul("a batch of n 8 x 8", lambda n: [(n, 8, 8)] * 2, 2000),
    attention("decoding with n keys", decoding, 2000),
    attention("decoding with n keys, 5% off", decoding, 2000, five_percent_off),
    attention("n x 4 heads of 16 tokens", short_sequences, 20, causal=True),
    attention("n x 4 heads of 16 tokens, garbage", short_sequences, 20, torch.randn_like, True),
    attention("n x 4 windows of 8 tokens", lambda n: [(n, 4, 8, 16)] * 2, 300),
    attention("n heads of 512 tokens", lambda n: [(1, n, 512, 64)] * 2, 10, causal=True),
]
