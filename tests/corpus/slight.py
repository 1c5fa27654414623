"""Faults that are slight or local, on many shapes and scales, which a wide bound would pass."""

from itertools import product

import torch
from torch.nn import functional as F

from corpus.data import Draws
from corpus.faulty import FACTOR, REGION, toward
from corpus.trial import Trial

DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
SHAPES = [(1,), (6,), (24,), (100,), (1000,), (10, 5), (8, 48), (3, 700), (200, 64), (4, 30, 256)]
# Each op as eager code has it, with its steps rounded.
EAGER = {
    "silu(a)*b": lambda a, b: F.silu(a) * b,
    "a*sigmoid(1.702*a)": lambda a, b: a * (1.702 * a).sigmoid(),
    "a*0.1 + b": lambda a, b: a * 0.1 + b,
    "a*rsqrt(mean(a*a) + 1e-6)*b": lambda a, b: a * ((a * a).mean(-1, True) + 1e-6).rsqrt() * b,
    "softmax(a)": lambda a, b: a.softmax(-1),
}
# A slight factor also fits these, on few values.
OF_A_FACTOR = (*FACTOR, "truncation", "round-up", "round-down", "rounded-constant")


def faults_of(y, dtype, draws):
    """`y` is a correct result in f64. Gives the name, the faulty result and its causes."""
    eps, flat = torch.finfo(dtype).eps, y.flatten()
    gross = max(4 * eps, 2.0**-10)
    for factor in (1.02, 0.98, 1.1, -1, 0):
        yield f"times {factor}", y * factor, FACTOR
    if y.numel() >= 1000:
        yield "times 1 + 1.5 eps", y * (1 + max(1.5 * eps, 2.0**-13)), OF_A_FACTOR
    one = flat.clone()
    one[flat.abs().argsort()[-1 - len(flat) // 4]] *= 1 + 2 * gross
    yield "one element a little off", one.view(y.shape), ()
    if y.numel() < 100:
        return
    smallest = y.abs() <= flat.abs().quantile(0.06)
    yield "the smallest negated", torch.where(smallest, -y, y), ()
    yield "the smallest zero", torch.where(smallest, 0, y), ("flush-to-zero",)
    yield "an offset", y + gross * y.abs().mean(), ()
    if y.ndim > 1 and len(y) >= 100:
        rows = torch.arange(len(y))[:, None] < len(y) // 20
        yield "a few rows too large", torch.where(rows, y * (1 + gross / 2), y), REGION


def comparison_trials(draws, label, dtype):
    for shape in SHAPES:
        scale = draws.choice([0.01, 1, 300])
        exact = scale * draws.normal(*shape)
        about = f"{label} {shape} of size {scale}"
        for name, got, causes in faults_of(exact, dtype, draws):
            yield Trial(f"{about}: {name}", (), got.to(dtype), exact, False, causes)
        if dtype is not torch.float32 and exact.numel() >= 100:
            got = toward(exact, dtype, 0.0)
            yield Trial(f"{about}: truncated", (), got, exact, False, ("truncation",))
        if len(shape) == 2 and shape[0] >= 8:
            exact = 1000 * draws.uniform(*shape)
            exact[:, -1] = draws.uniform(shape[0])
            got = exact * (torch.arange(shape[1]) < shape[1] - 1)
            name = f"{about}: scores beside boxes are zero"
            yield Trial(name, (), got.to(dtype), exact, False, REGION)


def eager_trials(draws, label, dtype):
    """The kernel has rounding noise of its own, in which the fault must not be lost."""
    for formula, function in EAGER.items():
        shape = draws.choice(SHAPES[-4:])
        a, b = (draws.normal(*shape).to(dtype) for _ in range(2))
        inputs = {"a": a, "b": b} if "b" in formula else {"a": a}
        exact, eager = function(a.double(), b.double()), function(a, b)
        for call in ((formula, inputs), ()):
            about = f"{'check' if call else 'compare'} {formula} {label} {shape}"
            # To `compare`, the roundings that each of a few rows shares look like a bias.
            if call or len(a) >= 8:
                yield Trial(f"{about}: eager", call, eager, exact, True)
            for name, got, causes in faults_of(eager.double(), dtype, draws):
                # Where a sum cancels, two tensors cannot tell small errors from its noise.
                if call or "+ b" not in formula or "smallest" not in name:
                    yield Trial(f"{about}: {name}", call, got.to(dtype), exact, False, causes)


def loss_trials(draws, label, dtype):
    for rows, classes in [(4, 10), (8, 100), (64, 1000), (500, 20)]:
        logits = draws.normal(rows, classes)
        near = (logits + 0.1 * draws.normal(rows, classes)).softmax(-1).to(dtype)
        indexes = (draws.uniform(rows) * classes).long()
        labels = (draws.uniform(rows, classes) < 0.5).to(dtype)
        for name, x, target, options in [
            ("kl_div", logits.log_softmax(-1).to(dtype), near, {"reduction": "batchmean"}),
            ("cross_entropy", logits.to(dtype), indexes, {}),
            ("binary_cross_entropy_with_logits", logits.to(dtype), labels, {"reduction": "sum"}),
        ]:
            loss, call = getattr(F, name), (name, x, target)
            exact = loss(x.double(), target if target is indexes else target.double(), **options)
            about, own = f"{name} {label} {rows}x{classes}", loss(x, target, **options)
            yield Trial(f"{about}: PyTorch", call, own, exact, True, (), options)
            for factor in (0, -1, 3, 0.5, 1.02):
                got = (exact * factor).to(dtype)
                # On few terms, PyTorch's own error may come to the same.
                if abs(got - own) > 2 * torch.finfo(dtype).eps * abs(own) + abs(own - exact) / 4:
                    yield Trial(f"{about}: times {factor}", call, got, exact, False, (), options)


def cast_trials(draws):
    for shape, narrow in product([(40,), (30, 200)], (torch.bfloat16, torch.float16)):
        x = (1000 * draws.uniform(*shape)).float()
        about, exact = f"cos through {narrow} {shape}", x.double().cos()
        for name, got, causes in [
            ("its input", x.to(narrow).cos(), ("cast-inputs",)),
            ("its input, then f32", x.to(narrow).float().cos(), ("cast-inputs",)),
            ("its result", x.cos().to(narrow).float(), ("narrow-output",)),
        ]:
            yield Trial(f"{about}: {name}", ("cos", x), got, exact, False, causes)
        yield Trial(f"{about}: rounded once", ("cos", x), x.cos().to(narrow), exact, True)


def trials(seed):
    draws = Draws(seed)
    for make, (label, dtype) in product(
        (comparison_trials, eager_trials, loss_trials), DTYPES.items()
    ):
        yield from make(draws, label, dtype)
    yield from cast_trials(draws)
