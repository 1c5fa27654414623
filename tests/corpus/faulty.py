"""Kernels with one mistake each."""

import math

import torch
from torch.nn import functional as F

from corpus.correct import LAYERS
from corpus.data import DTYPES, OPS, Draws, gradient, trial_of
from corpus.trial import Trial

REGION, LAYOUT, FACTOR, PARAMETER = (
    ("region",),
    ("layout",),
    ("scale-factor",),
    ("wrong-parameter",),
)


def toward(y, dtype, target):
    """Rounds toward `target`."""
    nearest = y.to(dtype)
    is_past = (nearest.double() - y) * (target - y).sign() < 0
    return torch.where(is_past, torch.nextafter(nearest, torch.full_like(nearest, target)), nearest)


def spoiled(index, value):
    def spoil(y, draws):
        y = y.clone()
        y[index] = value(y[index], draws) if callable(value) else value
        return y

    return spoil


def garbage(part, draws):
    return draws.normal(*part.shape) * part.abs().mean() + 3 * part.abs().amax()


# What may befall any output of three axes, given in f64.
OF_ANY_OUTPUT = {
    "one batch unwritten": (spoiled((1,), 0), REGION),
    "first row stale": (spoiled((0, 0), garbage), REGION),
    "last rows NaN": (spoiled((slice(None), slice(-3, None)), math.nan), REGION),
    "last columns stale": (spoiled((..., slice(-5, None)), garbage), REGION),
    "lane 3 of 8 zero": (spoiled((..., slice(3, None, 8)), 0), REGION),
    "odd rows negated": (spoiled((slice(None), slice(1, None, 2)), lambda y, _: -y), REGION),
    "a tile added twice": (spoiled((2, slice(8, 16), slice(16, 32)), lambda y, _: 2 * y), REGION),
    "a tile 10% high": (spoiled((0, slice(0, 8), slice(32, 48)), lambda y, _: 1.1 * y), REGION),
    "one element stale": (spoiled((1, 5, slice(7, 8)), garbage), ()),
    "a race": (lambda y, d: torch.where(d.uniform(*y.shape) < 0.01, garbage(y, d), y), ()),
    "rows reversed": (lambda y, _: y.flip(-1), LAYOUT),
    "halves swapped": (lambda y, _: y.roll(y.shape[-1] // 2, -1), LAYOUT),
    "one row late": (lambda y, _: y.flatten().roll(y.shape[-1]).view(y.shape), LAYOUT),
    "two elements early": (lambda y, _: y.flatten().roll(-2).view(y.shape), LAYOUT),
    "heads and tokens swapped": (lambda y, _: y.transpose(0, 1).reshape(y.shape), LAYOUT),
    "column-major": (lambda y, _: y.mT.reshape(y.shape), LAYOUT),
    "scaled by 1/sqrt(2)": (lambda y, _: y / math.sqrt(2), FACTOR),
    "scaled by 127/128": (lambda y, _: y * 127 / 128, FACTOR),
    "negated": (lambda y, _: -y, FACTOR),
    "an offset": (lambda y, _: y + 0.05 * y.std(), ()),
    "5% noise": (lambda y, d: y * (1 + 0.05 * d.normal(*y.shape)), ()),
    "through fp8": (lambda y, _: y.to(torch.float8_e4m3fn).double(), ()),
}
STORES = {
    "truncated": (0.0, "truncation"),
    "rounded down": (-math.inf, "round-down"),
    "rounded up": (math.inf, "round-up"),
}


def norm(x, centred, spread):
    x = x - x.mean(-1, True) * centred
    return x / spread(x.square().mean(-1, True))


def narrow_sum(x, dtype):
    total = torch.zeros_like(x[..., 0], dtype=dtype)
    for column in x.unbind(-1):
        total = (total + column).to(dtype)
    return total.double()


def pade_tanh(x):
    return (x * (27 + x * x) / (27 + 9 * x * x)).clamp(-1, 1)


# The op, the kind of data, a kernel that is given f64, and the causes that describe it.
OF_ONE_OP = {
    "slope 0.02": ("leaky_relu", "normal", lambda x: F.leaky_relu(x, 0.02), PARAMETER),
    "SELU's alpha": ("elu", "normal", lambda x: F.elu(x, 1.6733), PARAMETER),
    "beta 2": ("softplus", "normal", lambda x: F.softplus(x, 2), PARAMETER),
    "eps 1e-12": ("layer_norm", "small", lambda x: norm(x, 1, torch.sqrt), PARAMETER),
    "eps 1e-3": ("rms_norm", "small", lambda x: norm(x, 0, lambda v: (v + 1e-3).sqrt()), PARAMETER),
    "eps outside the root": (
        "rms_norm",
        "small",
        lambda x: norm(x, 0, lambda v: v.sqrt() + 1e-5),
        ("misplaced-eps",),
    ),
    "no root": ("rms_norm", "wide", lambda x: norm(x, 0, lambda v: v + 1e-5), ()),
    "centred": ("rms_norm", "offset", OPS["layer_norm"], ("other-op",)),
    "n - 1": (
        "layer_norm",
        "normal",
        lambda x: (x - x.mean(-1, True)) / (x.var(-1, keepdim=True) + 1e-5).sqrt(),
        ("unbiased-variance",),
    ),
    "padded count": ("mean", "offset", lambda x: x.sum(-1) / 128, ("zero-padding",)),
    "hardswish": ("silu", "wide", F.hardswish, ("other-op",)),
    "mish": ("gelu", "normal", F.mish, ("other-op",)),
    "not the log": ("log_softmax", "normal", OPS["softmax"], ("other-op",)),
    "log2": ("log", "offset", torch.log2, FACTOR),
    "exp2": ("exp", "normal", torch.exp2, ()),
    "a temperature": ("softmax", "wide", lambda x: (x / 1.1).softmax(-1), ()),
    "over rows": ("log_softmax", "normal", lambda x: x.log_softmax(-2), ("wrong-axis",)),
    "over batches": ("softmax", "normal", lambda x: x.softmax(0), ("wrong-axis",)),
    "padding counted": (
        "softmax",
        "normal",
        lambda x: F.pad(x, (0, 32)).softmax(-1)[..., :-32],
        ("zero-padding",),
    ),
    "exclusive": ("cumsum", "normal", lambda x: x.cumsum(-1) - x, LAYOUT),
    "first term twice": ("sum", "normal", lambda x: x.sum(-1) + x[..., 0], ()),
    "f16 sums": ("mean", "offset", lambda x: narrow_sum(x, torch.float16) / x.shape[-1], None),
    "bf16 sums": (
        "mean",
        "offset",
        lambda x: narrow_sum(x, torch.bfloat16) / x.shape[-1],
        ("bf16-accumulator",),
    ),
    "bf16 sum of squares": (
        "rms_norm",
        "offset",
        lambda x: x / (narrow_sum(x * x, torch.bfloat16)[..., None] / x.shape[-1] + 1e-5).sqrt(),
        ("bf16-accumulator",),
    ),
    "a Pade form": ("tanh", "normal", pade_tanh, ()),
    "a mistyped constant": (
        "gelu_tanh",
        "normal",
        lambda x: 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.44715 * x**3))),
        (),
    ),
    "clamped at 2": ("tanh", "wide", lambda x: x.clamp(-2, 2).tanh(), ()),
    "exp overflows": (
        "sigmoid",
        "wide",
        lambda x: x.float().exp() / (1 + x.float().exp()),
        ("f32-formula",),
    ),
}


def output_trials(draws, dtype, label):
    shape = (3, 20, 64)
    for name in (*OF_ANY_OUTPUT, *STORES):
        op = draws.choice(["silu", "tanh", "gelu", "softmax", "layer_norm", "rms_norm"])
        x = draws.of("normal", shape, dtype)
        a, b = draws.of("normal", (3, 20, 80), dtype), draws.of("normal", (3, 80, 64), dtype)
        product = LAYERS["bmm"][0](a.double(), b.double())
        if name in STORES:
            target, cause = STORES[name]
            outputs = [toward(y, dtype, target) for y in (OPS[op](x.double()), product)]
            causes = (cause, *["truncation"] * (op == "softmax" and target < 0))
        else:
            spoil, causes = OF_ANY_OUTPUT[name]
            outputs = [spoil(y, draws) for y in (OPS[op](x.double()), product)]
        yield trial_of(f"{op} {label}: {name}", op, x, outputs[0], False, causes)
        yield Trial(f"bmm {label}: {name}", (), outputs[1].to(dtype), product, False, causes)


def op_trials(draws, dtype, label):
    for name, (op, kind, kernel, causes) in OF_ONE_OP.items():
        x = draws.of(kind, (3, 20, 96), dtype)
        x = {"log": x.abs(), "sigmoid": 10 * x}.get(op, x)
        if causes is None:
            # An f16 accumulator is finer than a bf16 output.
            if dtype is torch.bfloat16:
                continue
            causes = ("f16-accumulator",)
        # An eps outside the root acts like a tiny one. If none is given, PyTorch's is accepted.
        stated = {"eps": 1e-5} if "misplaced-eps" in causes else {}
        yield trial_of(f"{op} {label}: {name}", op, x, kernel(x.double()), False, causes, **stated)
    x, g = (draws.of("normal", (40, 96), dtype) for _ in range(2))
    for name, op, got, causes in [
        ("a term left out", "silu", g * x.double().sigmoid(), ()),
        ("SiLU's", "gelu", gradient(F.silu, x.double(), g), ("other-op",)),
        ("of the input, not the output", "tanh", g * (1 - x.double() ** 2), ()),
        ("a loss scale left in", "sigmoid", 1024 * gradient(torch.sigmoid, x.double(), g), FACTOR),
    ]:
        exact, options = gradient(OPS[op], x.double(), g), {"backward": True, "grad": g}
        about = f"{op} gradient {label}: {name}"
        yield Trial(about, (op, x), got.to(dtype), exact, False, causes, options)


def overflow_trials(draws):
    x = (100 * draws.normal(8, 512)).half()
    squares = x / (x * x).float().mean(-1, True).sqrt()
    yield trial_of("rms_norm f16: squares overflow", "rms_norm", x, squares, False, ("overflow",))
    x = (200 + draws.normal(8, 512)).half()
    yield trial_of("mean f16: the sum overflows", "mean", x, x.sum(-1) / 512, False, ("overflow",))
    x = draws.of("wide", (4000,), torch.float16)
    clipped = x.double().exp().clamp(max=65504)
    yield trial_of("exp f16: saturates", "exp", x, clipped, False, ("saturation",))
    flushed = F.threshold(x.double().exp(), 2.0**-14, 0)
    yield trial_of("exp f16: flushes", "exp", x, flushed, False, ("flush-to-zero",))


def hidden_trials(draws, dtype, label):
    """Faults in a kernel that has errors of its own, or on data that allows for many."""
    x = (300 + draws.normal(16, 1024)).to(dtype)
    got = 1.1 * OPS["layer_norm"](x.double())
    yield trial_of(f"layer_norm {label}: scaled, on an offset", "layer_norm", x, got, False, FACTOR)
    attend, (shape, *_) = LAYERS["attention"]
    inputs = [draws.of("normal", (2, 4, *shape[2:]), dtype) for _ in range(3)]
    got, exact = attend(*inputs), attend(*(x.double() for x in inputs))
    head = spoiled((1, 2), 0)(got, draws)
    yield Trial(f"attention {label}: a head unwritten", (), head, exact, False, REGION)
    noise = 0.15 * torch.finfo(dtype).eps * exact.std() * draws.normal(*exact.shape)
    noisy = toward(exact + noise, dtype, 0.0)
    yield Trial(f"attention {label}: truncated", (), noisy, exact, False, ("truncation",))
    x = draws.of("normal", (60, 96), dtype)
    got = torch.cat([x[:56].tanh(), toward(x[56:].double().tanh(), dtype, 0.0)])
    yield trial_of(f"tanh {label}: its tail truncates", "tanh", x, got, False, REGION)
    for count in (12, 30, 100):
        x = draws.of("normal", (count,), dtype)
        got = torch.where(
            torch.arange(count) % 7 == count % 3, garbage(x.double(), draws), x.tanh()
        )
        yield trial_of(f"tanh {label}: some of {count} stale", "tanh", x, got, False)


def trials(seed):
    draws = Draws(seed)
    for label, dtype in DTYPES.items():
        yield from output_trials(draws, dtype, label)
        yield from op_trials(draws, dtype, label)
        yield from hidden_trials(draws, dtype, label)
    yield from overflow_trials(draws)
