"""Matmul and attention kernels, correct and with one mistake each."""

import math
from importlib.util import find_spec

import torch
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from corpus import contraction_kernels as model
from corpus.contraction_kernels import added, chopped, online, parts, products, through
from corpus.data import DTYPES, Draws
from corpus.trial import Trial

BF16, F16, F32, FP8 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn
FORMATS = {**DTYPES, "f32": F32}
BITS = {BF16: 8, F16: 11, F32: 24}
MATRICES = ("normal", "positive", "heavy-tailed", "layer", "cancelling")
HEADS = ("normal", "sharp", "positive", "heavy-tailed", "sink")


def by_jax(function, *tensors, **options):
    import jax.numpy as jnp

    dtype = tensors[0].dtype
    arrays = [jnp.asarray(t.float().numpy(), str(dtype).removeprefix("torch.")) for t in tensors]
    return torch.tensor(function(*arrays, **options).astype("float32").__array__())


def matrices(draws, kind, rows, depth, columns):
    a, b = draws.normal(rows, depth), draws.normal(depth, columns)
    if kind == "positive":
        a, b = draws.uniform(rows, depth), draws.uniform(depth, columns)
    elif kind == "heavy-tailed":
        a, b = draws.of(kind, a.shape, F32), draws.of(kind, b.shape, F32)
    elif kind == "layer":
        a, b = a.relu() * (1 + 30 * (draws.uniform(depth) < 0.01)), 0.02 * b
    elif kind == "cancelling":
        half, a, b = depth // 2, a.abs(), b.abs()
        a[:, -half:], b[-half:] = a[:, :half], -b[:half] * (1 + 0.05 * draws.normal(half, columns))
    return a, b, draws.normal(columns) * (a @ b).abs().median() / 2


def correct_matmuls(a, b, bias, dtype):
    x, w, z, terms = a.to(dtype), b.to(dtype), bias.to(dtype), products(a, b)
    yield "addmm", torch.addmm(z, x, w)
    yield "linear", F.linear(x, w.T.contiguous(), z)
    yield "baddbmm", torch.baddbmm(z, x[None], w[None])[0]
    yield "eager bias", x @ w + z
    yield "conv1d", F.conv1d(x.T[None], w.T[..., None], z)[0].T
    if find_spec("jax"):
        yield "JAX", by_jax(lambda x, w, z: x @ w + z, x, w, z)
    yield "from the bias on", added(terms, start=bias)
    yield "sorted", added(terms.sort(0).values) + bias
    yield "eight lanes", added(added(terms[lane::8]) for lane in range(8)) + bias
    yield "split-K", added(parts(a, b, len(b) // 5 + 1)) + bias
    yield "truncating adder", added(terms.double(), lambda x: chopped(x, 24)) + bias
    for core in ((4, 23), (16, 25)) if dtype is not F32 else ():
        yield f"tensor core {core}", model.tensor_core(a, b, *core) + bias
    if dtype is F32:
        yield "3xTF32", model.three_tf32(a, b) + bias


def faulty_matmuls(a, b, bias, dtype, draws):
    """Each with the causes that describe it."""
    (depth, columns), c = b.shape, a @ b
    tail, step = draws.choice((1, 3, 8)), draws.choice((1, 8, 16))
    named = {
        "bias-missing": c - bias,
        "bias-twice": c + bias,
        "transposed-b": a @ b.reshape(columns, depth).T,
        "dropped-k-tail": a[:, :-tail] @ b[:-tail],
        "stale-k-tail": c + a[:, -16 : -(depth % 16)] @ b[-16 : -(depth % 16)],
        "bf16-accumulator": added(parts(a, b, step), lambda x: through(x, BF16)),
        "f16-accumulator": added(parts(a, b, step), lambda x: through(x, F16)),
        "short-accumulator": model.tensor_core(a, b, 32, 13),
        "split-k-rounded": added(through(part, BF16) for part in parts(a, b, -(-depth // 4))),
        "scale-factor": c * draws.choice((1.02, 0.5)),
    }
    if dtype is F32:
        named["tf32-inputs"] = chopped(a, 11) @ chopped(b, 11)
        named["bf16-inputs"] = through(a, BF16) @ through(b, BF16)
    yield from ((cause, values + bias, (cause,)) for cause, values in named.items())
    if dtype is not F32:
        yield "truncation", chopped(c + bias, BITS[dtype]), ("truncation", "round-down")
    tile, tail_rows, one = c + bias, c + bias, c + bias
    tile[8:16, 8:16] -= a[8:16, :8] @ b[:8, 8:16]
    tail_rows[-3:], one[5, 7] = 0, one[5, 8]
    yield "wrong tile", tile, ("region",)
    yield "unwritten rows", tail_rows, ("region",)
    yield "one wrong element", one, ()
    yield "transposed output", (c + bias).T.reshape(c.shape), ("layout",)
    atomic = added(parts(a, b, -(-depth // 3)), lambda x: through(x, BF16))
    yield "atomic adds in bf16", atomic + bias, ("bf16-accumulator", "split-k-rounded")
    others = {
        "first tile skipped": a[:, 8:] @ b[8:] + bias,
        "one tile twice": c + a[:, 16:24] @ b[16:24] + bias,
        "products in bf16": added(through(products(a, b), BF16)) + bias,
        "activations in fp8": through(a, FP8) @ b + bias,
        "bias shifted": c + bias.roll(1),
        "output not cleared": c + bias + 0.1 * c.roll(1, 0),
        "K swapped in pairs": a @ b[torch.arange(depth) ^ 1] + bias,
    }
    yield from ((name, values, ()) for name, values in others.items())
    # On positive products it would clear whole columns or none.
    if (c < 0).any():
        yield "fused ReLU", (c + bias).relu(), ()


def heads(draws, kind, count, groups, queries, keys, features):
    draw = draws.uniform if kind == "positive" else draws.normal
    shapes = (count, queries, features), *[(groups, keys, features)] * 2
    q, k, v = (draws.of(kind, s, F32) / 2 if kind == "heavy-tailed" else draw(*s) for s in shapes)
    if kind == "sharp":
        q, k = 3 * q, 3 * k
    elif kind == "sink":
        q, v, k[:, 0] = q + 0.5, v + 2, 12 / math.sqrt(features)
    return q, k, v


class Head:
    """The inputs of an attention in f32, and the steps that kernels share."""

    def __init__(self, q, k, v, dtype, options):
        self.given, self.dtype, self.options = (q, k, v), dtype, options
        self.q = q.float()
        self.k, self.v = (x.float().repeat_interleave(len(q) // len(k), 0) for x in (k, v))
        self.scale, mask = q.shape[-1] ** -0.5, options.get("mask", torch.zeros(()))
        self.bias = torch.where(mask, 0, -math.inf) if mask.dtype is torch.bool else mask.float()
        self.raw = self.q @ self.k.mT * self.scale
        self.scores = self.masked(self.raw)

    def masked(self, raw, diagonal=0):
        later = torch.ones(raw.shape[-2:], dtype=torch.bool).triu(1 + diagonal)
        return (raw + self.bias).masked_fill(later & ("causal" in self.options), -math.inf)

    def cast(self, weights):
        return through(weights, self.dtype)

    def flash(self, scores=None, v=None, **changes):
        scores, v = self.scores if scores is None else scores, self.v if v is None else v
        return online(scores, v, **{"cast": self.cast, **changes})

    def reference(self):
        raw = self.q.double() @ self.k.double().mT * self.scale
        return self.masked(raw).softmax(-1).nan_to_num() @ self.v.double()


def correct_attentions(h):
    mask, is_causal = h.options.get("mask"), "causal" in h.options
    for backend in (SDPBackend.MATH, SDPBackend.FLASH_ATTENTION):
        with sdpa_kernel(backend):
            inputs = (x[None] for x in h.given)
            got = F.scaled_dot_product_attention(*inputs, mask, 0, is_causal, enable_gqa=True)
        yield f"PyTorch {backend.name}", got[0]
    if find_spec("jax") and h.dtype is not F16 and (mask is None or mask.dtype is torch.bool):
        from jax.nn import dot_product_attention

        seen = None if mask is None else mask.numpy()[None]
        inputs = (x.transpose(0, 1) for x in h.given)
        got = by_jax(dot_product_attention, *inputs, mask=seen, is_causal=is_causal)
        yield "JAX", got.transpose(0, 1)
    yield "flash", h.flash()
    yield "flash that sums cast weights", h.flash(sums_cast=True, block=64)
    yield "flash with exp2", h.flash(exp=lambda x: (x * math.log2(math.e)).exp2())
    yield "flash from the last key", h.flash(h.scores.flip(-1), h.v.flip(-2))
    yield "flash with a lazy maximum", h.flash(slack=5.5)
    yield "flash decoding", model.split_keys(h.scores, h.v, h.cast)
    yield "cast softmax", h.cast(h.scores.softmax(-1).nan_to_num()) @ h.v


def faulty_attentions(h, draws):
    (queries, keys), (_, k, v) = h.raw.shape[-2:], h.given
    factor, kept = draws.choice((1.1, 2**0.5, h.scale, 1 / h.scale)), (keys - 1) // 32 * 32
    k, v = (x.float().repeat(len(h.q) // len(k), 1, 1) for x in (k, v))
    named = {
        "wrong-parameter": h.flash(h.masked(h.raw * factor)),
        "scores-rounded": h.flash(h.masked(through(h.raw, BF16))),
        "missing-rescale": h.flash(rescales=False),
        "dropped-key-block": h.flash(h.scores[..., :kept], h.v[:, :kept]),
        "gqa-mapping": h.flash(h.masked(h.q @ k.mT * h.scale), v),
        "causal-off-by-one": h.flash(h.masked(h.raw, draws.choice((1, -1)))),
        "wrong-mask": h.flash(h.raw),
        "special-values": h.cast(h.scores.softmax(-1)) @ h.v,
        "scale-factor": h.flash() / 0.9,
        "layout": h.flash().transpose(0, 1).reshape(h.q.shape),
    }
    if not h.scores.isinf().all(-1).any():
        del named["special-values"]
    yield from ((cause, values, (cause,)) for cause, values in named.items())
    yield "aligned with the last key", h.flash(h.masked(h.raw, keys - queries)), ("wrong-mask",)
    if h.dtype is not F32:
        yield "truncation", chopped(h.flash(), BITS[h.dtype]), ("truncation", "round-down")
    in_bf16 = h.flash(keep=lambda x: through(x, BF16), block=16)
    yield "output summed in bf16", in_bf16, ("bf16-accumulator",)
    yield "weights in fp8", h.flash(cast=lambda x: through(x, FP8)), ()
    yield "linear exp", h.flash(exp=model.linear_exp), ()
    yield (
        "padding keys not masked",
        h.flash(*model.with_zero_keys(h.scores, h.v, -keys % 64)),
        ("wrong-mask",),
    )
    yield "values shifted", h.flash(v=h.v.roll(1, 1)), ()
    # On small scores it is only a smaller scale.
    if h.raw.std() > 0.5:
        yield "soft cap", h.flash(h.masked(10 * (h.raw / 10).tanh())), ()
    old = torch.ones(queries, keys, dtype=torch.bool).tril(-16)
    yield "sliding window", h.flash(h.scores.masked_fill(old, -math.inf)), ("wrong-mask", "region")


def _trials(label, call, options, reference, dtype, correct, faulty):
    """A mistake that leaves the error as it was, on this data, is no fault of the output."""

    def error(values):
        return (values.to(dtype).double() - reference).nan_to_num(math.inf).norm()

    errors = {}
    for name, got in correct:
        errors[name] = error(got)
        yield Trial(f"{name}, {label}", call, got.to(dtype), reference, True, (), options)
    usual = errors.get("flash", errors.get("from the bias on"))
    for name, got, causes in faulty:
        if error(got) > 1.5 * usual:
            yield Trial(f"{name}, {label}", call, got.to(dtype), reference, False, causes, options)


def trials(seed):
    draws = Draws(seed)
    for name, dtype in FORMATS.items():
        for kind in (draws.choice(MATRICES) for _ in range(2)):
            shape = draws.choice((24, 40)), draws.choice((40, 200, 1000, 3000)), 32
            a, b, bias = (through(x, dtype) for x in matrices(draws, kind, *shape))
            yield from _trials(
                f"matmul {shape} of {kind} {name}",
                ("matmul", a.to(dtype), b.to(dtype)),
                {"bias": bias.to(dtype), "dtype": name},
                a.double() @ b.double() + bias,
                dtype,
                correct_matmuls(a, b, bias, dtype),
                faulty_matmuls(a, b, bias, dtype, draws),
            )
        for kind in (draws.choice(HEADS) for _ in range(2)):
            queries, keys = draws.choice(((72, 72), (40, 136), (24, 520)))
            shape = 4, draws.choice((2, 4)), queries, keys, draws.choice((32, 64))
            seen = (draws.uniform(queries, keys) < 0.7) & (torch.arange(queries)[:, None] != 5)
            slopes = (-0.05 * (torch.arange(queries)[:, None] - torch.arange(keys)).abs()).to(dtype)
            masks = {"no": {}, "causal": {"causal": True}, "bool": {"mask": seen}}
            mask, options = draws.choice({**masks, "additive": {"mask": slopes}}.items())
            head = Head(*(x.to(dtype) for x in heads(draws, kind, *shape)), dtype, options)
            yield from _trials(
                f"attention {shape} of {kind} {name}, {mask} mask",
                ("attention", *head.given),
                {**options, "dtype": name},
                head.reference(),
                dtype,
                correct_attentions(head),
                faulty_attentions(head, draws),
            )
