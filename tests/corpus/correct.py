"""Kernels that must pass: PyTorch's own, and other right ways to do the same work."""

import math

import torch
from torch.nn import functional as F

from corpus.data import ACTIVATIONS, DTYPES, KINDS, OPS, ROW_OPS, Draws, gradient, trial_of
from corpus.trial import Trial

SHAPES = [(24, 160), (3, 1000), (2, 5, 384), (300, 12), (1, 4096)]


def stochastic(y, dtype, draws):
    nearest = y.to(dtype)
    other = torch.nextafter(nearest, torch.where(y > nearest, math.inf, -math.inf).to(dtype))
    chance = (y - nearest.double()) / (other.double() - nearest.double())
    return torch.where(draws.uniform(*y.shape) < chance, other, nearest)


def approximate(y, x):
    """A hardware function, such as tanh.approx: a relative error of 2^-11 that ripples with x."""
    return y * (1 + 2.0**-10 * (997 * x.double().abs().clamp(1e-30).log() % 1 - 0.5))


def lane_sum(x, lanes=32):
    padded = F.pad(x.float(), (0, -x.shape[-1] % lanes)).unflatten(-1, (-1, lanes))
    return sum(padded.unbind(-2)).sum(-1)


def online_softmax(x, block=64):
    peak, total = torch.full_like(x[..., :1], -3e4).float(), 0
    for part in x.float().split(block, -1):
        new_peak = torch.maximum(peak, part.amax(-1, True))
        total = total * (peak - new_peak).exp() + (part - new_peak).exp().sum(-1, True)
        peak = new_peak
    return torch.exp2((x.float() - peak) * math.log2(math.e)) * total.reciprocal()


def one_pass_layer_norm(x):
    mean = x.float().mean(-1, True)
    return (x - mean) * (x.float().square().mean(-1, True) - mean**2 + 1e-5).rsqrt()


OTHER_WAYS = {
    "sum in lanes": ("sum", lane_sum),
    "mean times a reciprocal": ("mean", lambda x: lane_sum(x, 8) * (1 / x.shape[-1])),
    "serial f32 sum": ("sum", lambda x: torch.tensor(x.float().numpy().cumsum(-1)[..., -1])),
    "online softmax with exp2": ("softmax", online_softmax),
    "one-pass variance": ("layer_norm", one_pass_layer_norm),
    "Llama's norm": ("rms_norm", lambda x: x * (x.float().pow(2).mean(-1, True) + 1e-5).rsqrt()),
    "exp2 sigmoid": ("sigmoid", lambda x: 1 / (1 + torch.exp2(x.float() * -math.log2(math.e)))),
    "sigmoid GELU": (
        "gelu_tanh",
        lambda x: x * torch.sigmoid(1.5957691216 * (x.float() + 0.044715 * x.float() ** 3)),
    ),
}


def eager_layer_norm(x):
    centred = x - x.mean(-1, True)
    return centred * (centred.square().mean(-1, True) + 1e-5).rsqrt()


# Op by op, as JAX's are.
EAGER = {
    "softmax": lambda x: (e := (x - x.amax(-1, True)).exp()) / e.sum(-1, True),
    "log_softmax": lambda x: (d := x - x.amax(-1, True)) - d.exp().sum(-1, True).log(),
    "layer_norm": eager_layer_norm,
    "rms_norm": lambda x: x * (x.square().mean(-1, True) + 1e-5).rsqrt(),
    "gelu_tanh": lambda x: x * (0.5 * (1 + (0.7978845608 * (x + 0.044715 * x**3)).tanh())),
}


def op_trials(draws, dtype, label):
    def data():
        kind, shape = draws.choice(KINDS), draws.choice(SHAPES)
        return f"{label} {kind} {shape}", draws.of(kind, shape, dtype)

    for op, function in {**ACTIVATIONS, **ROW_OPS}.items():
        about, x = data()
        yield trial_of(f"PyTorch {op} {about}", op, x, function(x), True)
        if dtype is torch.bfloat16:
            options = {"axis": -1} if op in ROW_OPS else {}
            call, wide = (op, x.float() * 1.1), function((x.float() * 1.1).double())
            yield Trial(f"f32 {op} {about}", call, function(call[1]), wide, True, (), options)
    for op, function in ACTIVATIONS.items():
        about, x = data()
        g = draws.of("normal", x.shape, dtype)
        got, exact = gradient(function, x, g), gradient(function, x.double(), g)
        options = {"backward": True, "grad": g}
        yield Trial(f"PyTorch {op} gradient {about}", (op, x), got, exact, True, (), options)
    for way, (op, function) in OTHER_WAYS.items():
        about, x = data()
        yield trial_of(f"{way} {about}", op, x, function(x), True)
    for op in ("tanh", "sigmoid", "silu", "softmax", "rms_norm"):
        about, x = data()
        exact = OPS[op](x.double())
        yield trial_of(f"stochastic {op} {about}", op, x, stochastic(exact, dtype, draws), True)
        yield trial_of(f"hardware {op} {about}", op, x, approximate(exact, x), True)
    for op in ("softmax", "log_softmax"):
        x = draws.of("wide", (2, 40, 40), dtype)
        for mask in (-math.inf, torch.finfo(dtype).min):
            masked = x.masked_fill(torch.ones(40, 40).triu(1) > 0, mask)
            yield trial_of(f"causal {op} {label} {mask}", op, masked, OPS[op](masked), True)


LAYERS = {
    "linear": (F.linear, [(48, 700), (64, 700), (64,)]),
    "bmm": (torch.bmm, [(4, 20, 96), (4, 96, 36)]),
    "conv1d": (F.conv1d, [(2, 16, 100), (24, 16, 5)]),
    "conv2d": (lambda x, w: F.conv2d(x, w, padding=1), [(1, 8, 14, 14), (16, 8, 3, 3)]),
    "attention": (F.scaled_dot_product_attention, [(1, 2, 70, 32)] * 3),
    "group_norm": (lambda x: F.group_norm(x, 4), [(2, 16, 120)]),
    "avg_pool": (lambda x: F.avg_pool2d(x, 3, 1), [(2, 4, 24, 24)]),
    "bilinear": (lambda x: F.interpolate(x, (30, 30), mode="bilinear"), [(1, 4, 17, 17)]),
    "normalize": (F.normalize, [(40, 96)]),
    "glu": (F.glu, [(40, 192)]),
    "variance": (lambda x: x.var(-1), [(500, 40)]),
    "addcmul": (torch.addcmul, [(40, 96)] * 3),
    "rotary": (lambda x, t: x * t.cos() + x.roll(32, -1) * t.sin(), [(60, 64)] * 2),
}


def small_trials(draws):
    """With few elements or few rows, chance makes patterns."""
    for shape in [(1, 7), (1, 40), (2, 64), (1, 300), (3, 128)] * 2:
        for op in EAGER:
            x = draws.of("normal", shape, torch.bfloat16)
            yield trial_of(f"eager {op} {shape}", op, x, EAGER[op](x), True)
            got = stochastic(OPS[op](x.double()), x.dtype, draws)
            yield trial_of(f"stochastic {op} {shape}", op, x, got, True)
    x, g = (draws.of("normal", (3000,), torch.float16) for _ in range(2))
    got, options = g * torch.tensor(1 / 6).half() * (x.abs() < 3), {"backward": True, "grad": g}
    exact = gradient(F.hardsigmoid, x.double(), g)
    yield Trial("a rounded sixth", ("hardsigmoid", x), got, exact, True, (), options)
    x = (1e-4 * draws.normal(20, 100)).half()
    yield trial_of("eager silu of tiny inputs", "silu", x, x * x.sigmoid(), True)


def scaled_trials(draws, dtype, label):
    """Results whose columns or rows differ much in size."""
    x, w = draws.of("normal", (48, 200), dtype), draws.normal(200, 64) * draws.normal(64).exp()
    w = w.to(dtype)
    split = x[:, :100] @ w[:100] + x[:, 100:] @ w[100:]
    yield Trial(f"outlier channels {label}", (), split, x.double() @ w.double(), True)
    q, k, v, g = (draws.of("normal", (1, 2, 60, 32), dtype) for _ in range(4))

    def attend(q):
        return F.scaled_dot_product_attention(q, k.to(q), v.to(q), is_causal=True)

    got, exact = gradient(attend, q, g), gradient(attend, q.double(), g)
    yield Trial(f"causal attention's gradient {label}", (), got, exact, True)


def trials(seed):
    draws = Draws(seed)
    yield from small_trials(draws)
    for label, dtype in DTYPES.items():
        yield from op_trials(draws, dtype, label)
        yield from scaled_trials(draws, dtype, label)
        for name, (layer, shapes) in LAYERS.items():
            inputs = [draws.of("normal", shape, dtype) for shape in shapes]
            exact = layer(*(x.double() for x in inputs))
            yield Trial(f"PyTorch {name} {label}", (), layer(*inputs), exact, True)
