"""Whole blocks of a model, judged beside PyTorch's eager result."""

import torch
from torch.nn import functional as F

from corpus.data import DTYPES, Draws
from corpus.faulty import FACTOR, LAYOUT, REGION, spoiled
from corpus.trial import Trial


def mlp(x, w, r, act=F.silu):
    return r(r(r(act(r(x @ w[0]))) * r(x @ w[1])) @ w[2])


def attention(x, w, r, scale=0.125):
    q, k, v = (r(x @ weight) for weight in w)
    return r(r(r(r(q @ k.mT) * scale).softmax(-1)) @ v)


def stack(x, w, r, depth=6):
    for _ in range(depth):
        x = r(x + mlp(r(F.rms_norm(x, x.shape[-1:])), w, r))
    return x


BLOCKS = {
    mlp: {"act": F.gelu},
    attention: {"scale": 0.14},
    stack: {"depth": 5},
}
FAULTS = {
    "a tile unwritten": (spoiled((1, slice(8, 16), slice(32, 48)), 0), REGION),
    "one element stale": (spoiled((1, 5), lambda row, _: row + row.std() * torch.eye(64)[7]), ()),
    "scaled by 1.1": (lambda y, _: 1.1 * y, FACTOR),
    "rows reversed": (lambda y, _: y.flip(-1), LAYOUT),
    "10% noise": (lambda y, d: y * (1 + 0.1 * d.normal(*y.shape)), ()),
}


def trials(seed):
    draws = Draws(seed)
    for label, dtype in DTYPES.items():
        for block, mistake in BLOCKS.items():
            x = draws.of(draws.choice(["normal", "offset"]), (2, 40, 64), dtype).double()
            w = (draws.normal(3, 64, 64) / 8).to(dtype).double()

            def rounded(y, dtype=dtype):
                return y.to(dtype).double()

            def reordered(y, dtype=dtype):
                # Another order of sums, and so other roundings from there on.
                return rounded(y * (1 + torch.finfo(dtype).eps / 8 * draws.normal(*y.shape)))

            exact, other = block(x, w, lambda y: y), block(x, w, reordered)
            options = {"baseline": block(x, w, rounded).to(dtype)}
            outputs = {
                "the baseline": (options["baseline"], True, ()),
                "fused": (exact, True, ()),
                "reordered": (other, True, ()),
                f"with {next(iter(mistake))} wrong": (block(x, w, rounded, **mistake), False, ()),
                **{name: (f(other, draws), False, causes) for name, (f, causes) in FAULTS.items()},
            }
            for name, (got, is_correct, causes) in outputs.items():
                about = f"{block.__name__} {label}: {name}"
                yield Trial(about, (), got.to(dtype), exact, is_correct, causes, options)
