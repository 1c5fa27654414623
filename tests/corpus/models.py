"""The losses over classes, the gradients of row ops, and fused formulas, in PyTorch and JAX."""

from functools import partial
from importlib.util import find_spec
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F

from corpus.trial import Trial

DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
HAS_JAX = find_spec("jax") is not None
EPS = 1e-5


class Torch:
    """The functions that the kernels below are written in."""

    def __getattr__(self, name):
        return getattr(F, name, None) or getattr(torch, name)

    gelu_tanh = partial(F.gelu, approximate="tanh")
    tanh, sigmoid = torch.tanh, torch.sigmoid
    softmax, log_softmax = partial(F.softmax, dim=-1), partial(F.log_softmax, dim=-1)
    sum, mean, logsumexp = (
        partial(function, dim=-1, keepdim=True)
        for function in (torch.sum, torch.mean, torch.logsumexp)
    )

    def layer_norm(self, x, w, b=None):
        return F.layer_norm(x, w.shape, w, b, EPS)

    def rms_norm(self, x, w):
        return F.rms_norm(x, w.shape, w, EPS)


class Jax:
    def __init__(self):
        import jax

        self.jax = jax
        self.gelu = partial(jax.nn.gelu, approximate=False)
        self.gelu_tanh, self.rsqrt = jax.nn.gelu, jax.lax.rsqrt
        self.sum, self.mean, self.logsumexp = (
            partial(function, axis=-1, keepdims=True)
            for function in (jax.numpy.sum, jax.numpy.mean, jax.nn.logsumexp)
        )

    def __getattr__(self, name):
        return getattr(self.jax.nn, name, None) or getattr(self.jax.numpy, name)

    def layer_norm(self, x, w, b=0):
        d = x - self.mean(x)
        return d * self.rsqrt(self.mean(d * d) + EPS) * w + b

    def rms_norm(self, x, w):
        return x * self.rsqrt(self.mean(x * x) + EPS) * w

    def array(self, tensor):
        if not tensor.is_floating_point():
            return self.jax.numpy.asarray(tensor.numpy())
        return self.jax.numpy.asarray(tensor.float().numpy(), str(tensor.dtype).split(".")[1])

    def gradient(self, function, x, g):
        return self.jax.vjp(function, self.array(x))[1](self.array(g))[0]


def normal(rng, shape, dtype, scale=1.0, shift=0.0):
    return torch.tensor(shift + scale * rng.standard_normal(shape)).to(dtype)


def as_type(dtype, tensor):
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


def gradient(function, x, g):
    leaf = x.clone().requires_grad_()
    function(leaf).backward(g.to(x.dtype))
    return leaf.grad


def truncated(wide, dtype):
    near = wide.to(dtype)
    return torch.where(near.double().abs() > wide.abs(), near.nextafter(near * 0), near)


def with_common_faults(trial, wide, dtype):
    """`wide` is a correct f32 result."""
    yield trial("fused", wide.to(dtype), True)
    if wide.numel() < 200:
        # One number cannot show its cause.
        yield trial("a quarter too large", (wide * 1.25).to(dtype), False)
        return
    yield trial("scaled", (wide * 1.06).to(dtype), False, ("scale-factor",))
    tail = wide.to(dtype).clone()
    tail[-len(tail) // 8 :] = 0
    yield trial("last rows unwritten", tail, False, ("region",))
    if dtype is not torch.float32:
        yield trial("truncated", truncated(wide, dtype), False, ("truncation",))


def trial_maker(name, call, reference, **options):
    def trial(kind, got, is_correct, causes=()):
        return Trial(f"{name}: {kind}", call, got, reference, is_correct, causes, options)

    return trial


FORMULAS = (
    "silu(a)*b",
    "gelu(a)*b",
    "gelu_tanh(a + b)",
    "a*sigmoid(1.702*a) + b",
    "0.5*a*(1 + tanh(0.7978845608*(a + 0.044715*a**3)))",
    "30*tanh(a/30) - b*0.1",
    "softmax(a*0.125 + b)",
    "softmax(a) - softmax(a + b/16)",
    "a*rsqrt(mean(a*a) + 1e-6)*b",
    "sum(softmax(a)*(log_softmax(a) - log_softmax(b)))",
    "logsumexp(a*b) - mean(b)",
)
SWAPS = {"gelu(": "gelu_tanh(", "gelu_tanh(": "gelu(", "silu(": "gelu("}


def run(text, library, values):
    class Scope(dict):
        def __missing__(self, name):
            return getattr(library, name)

    return eval(text, {}, Scope(values))


def formula_trials(rng, fmt, dtype):
    for text in FORMULAS:
        shape = (300, int(rng.integers(20, 70)))
        given = {"a": normal(rng, shape, dtype, rng.uniform(1, 3)), "b": normal(rng, shape, dtype)}
        wide, exact = ({k: v.to(t) for k, v in given.items()} for t in (torch.float, torch.double))
        trial = trial_maker(f"{fmt} {text}", (text, given), run(text, Torch(), exact))
        yield from with_common_faults(trial, run(text, Torch(), wide), dtype)
        yield trial("eager PyTorch", run(text, Torch(), given), True)
        if HAS_JAX:
            jax = Jax()
            arrays = {name: jax.array(values) for name, values in given.items()}
            yield trial("eager JAX", run(text, jax, arrays), True)
            yield trial("compiled JAX", jax.jax.jit(partial(run, text, jax))(arrays), True)
        for other in (text.replace(*swap) for swap in SWAPS.items() if swap[0] in text):
            yield trial(
                "other op, fused", run(other, Torch(), wide).to(dtype), False, ("other-op",)
            )
            yield trial("other op, eager", run(other, Torch(), given), False, ("other-op",))


def gradient_trials(rng, fmt, dtype):
    for name in ("softmax", "log_softmax", "layer_norm", "rms_norm"):
        shape = (48, int(rng.integers(30, 300)))
        x, g = normal(rng, shape, dtype, rng.uniform(1, 4), 0.5), normal(rng, shape, dtype)
        weights = [normal(rng, shape[1:], dtype, 0.3, 1)] if name.endswith("norm") else []

        def forward(x, name=name, weights=weights):
            return getattr(Torch(), name)(x, *(w.to(x.dtype) for w in weights))

        options = {"backward": True, "grad": g, "weight": next(iter(weights), None)}
        reference = gradient(forward, x.double(), g)
        trial = trial_maker(f"{fmt} {name} backward", (name, x), reference, **options)
        yield from with_common_faults(trial, gradient(forward, x.float(), g), dtype)
        yield trial("PyTorch", gradient(forward, x, g), True)
        yield trial("incoming gradient passed on", g, False)
        if HAS_JAX:
            jax = Jax()
            arrays = [jax.array(w) for w in weights]
            function = getattr(jax, name)
            yield trial("JAX", jax.gradient(lambda v: function(v, *arrays), x, g), True)  # noqa: B023
    x, w, b = (normal(rng, size, dtype, 2, 1) for size in (shape, shape[1:], shape[1:]))
    reference = Torch().layer_norm(x.double(), w.double(), b.double())
    trial = trial_maker(f"{fmt} layer_norm", ("layer_norm", x), reference, weight=w, bias=b)
    yield trial("PyTorch", Torch().layer_norm(x, w, b), True)
    yield trial("no bias", Torch().layer_norm(x, w), False, ("bias-missing",))
    if HAS_JAX:
        yield trial("JAX", jax.layer_norm(*map(jax.array, (x, w, b))), True)


def jax_loss(jax, name, target, reduction, x):
    """As optax writes them."""
    if name == "kl_div":
        losses = target * (jax.where(target == 0, 0, jax.log(target)) - x)
    elif target.ndim == x.ndim:
        losses = -(target * jax.log_softmax(x)).sum(-1)
    else:
        losses = (jax.logsumexp(x) - jax.take_along_axis(x, target[:, None], -1))[:, 0]
    if reduction == "batchmean":
        return losses.sum() / len(x)
    return losses if reduction == "none" else getattr(losses, reduction)()


def loss_cases(rng, dtype):
    shape = (int(rng.integers(200, 700)), int(rng.integers(3, 60)))
    x, classes = normal(rng, shape, dtype, 2), torch.from_numpy(rng.integers(0, shape[1], shape[0]))
    trained = x + (rng.uniform(4, 9) * F.one_hot(classes, shape[1])).to(dtype)
    padded = torch.where(torch.from_numpy(rng.random(shape[0]) < 0.2), -100, classes)
    weight = {"weight": normal(rng, shape[1:], dtype, 0.2, 1)}
    near = (x.float() + normal(rng, shape, torch.float, 0.3)).log_softmax(-1)
    maps = normal(rng, (4, 5, 9, 8), dtype, 3), torch.from_numpy(rng.integers(0, 5, (4, 9, 8)))
    logs = x.float().log_softmax(-1).to(dtype)
    yield "indexes", "cross_entropy", x, classes, {}
    yield "confident", "cross_entropy", trained, classes, {}
    yield "padded", "cross_entropy", x, padded, weight
    yield "maps", "cross_entropy", *maps, {"ignore_index": 0}
    yield "soft", "cross_entropy", x, near.exp().to(dtype), {}
    yield "near", "kl_div", logs, near.exp().to(dtype), {}
    yield "logs", "kl_div", logs, near.to(dtype), {"log_target": True}


def loss_trials(rng, fmt, dtype):
    cases = product(loss_cases(rng, dtype), ("none", "mean"), (False, True))
    for (kind, name, x, target, options), reduction, backward in cases:
        reduction = "batchmean" if (name, reduction) == ("kl_div", "mean") else reduction

        def loss(x, name=name, target=target, options=options, reduction=reduction):
            cast = {k: v.to(x.dtype) if k == "weight" else v for k, v in options.items()}
            return getattr(F, name)(x, as_type(x.dtype, target), reduction=reduction, **cast)

        g = normal(rng, tuple(loss(x).shape), dtype, 0.2, 1) if backward else None
        kernel = partial(gradient, loss, g=g) if backward else loss
        label = f"{fmt} {name} {kind} {reduction}{' backward' if backward else ''}"
        settings = {**options, "reduction": reduction, "backward": backward, "grad": g}
        trial = trial_maker(label, (name, x, target), kernel(x.double()), dtype=fmt, **settings)
        yield from with_common_faults(trial, kernel(x.float()), dtype)
        yield trial("PyTorch", kernel(x), True)
        if HAS_JAX and not options:
            jax = Jax()
            function = partial(jax_loss, jax, name, jax.array(target), reduction)
            got = jax.gradient(function, x, g) if backward else function(jax.array(x))
            yield trial("JAX", got, True)
        if (fmt, kind, reduction, backward) == ("bf16", "indexes", "mean", False):
            total = torch.zeros((), dtype=dtype)
            for term in F.cross_entropy(x.float(), target, reduction="none").to(dtype):
                total += term
            if abs(total / len(x) / loss(x.double()) - 1) > 0.03:
                yield trial("summed in bf16", total / len(x), False, ("bf16-accumulator",))


def trials(seed):
    rng = np.random.default_rng(seed)
    for make, (fmt, dtype) in product(
        (formula_trials, gradient_trials, loss_trials), DTYPES.items()
    ):
        yield from make(rng, fmt, dtype)
