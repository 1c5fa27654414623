"""A decoder with learned positions, and a mixture of experts."""

import torch
import torch.nn.functional as F
from torch import nn

from corpus.ports.family import Affine, Family, Standardise, loaded, matrix, tokens

WIDTH, HEADS, VOCABULARY = 32, 4, 50


class Layer(nn.Module):
    def __init__(self, name):
        super().__init__()
        for key in ("q", "k", "v", "o", "up", "down"):
            self.add_module(key, loaded(nn.Linear(WIDTH, WIDTH), f"{name}.{key}"))
        self.ln1, self.ln2 = (loaded(nn.LayerNorm(WIDTH), f"{name}.ln{n}") for n in (1, 2))

    def forward(self, x):
        h = self.ln1(x)
        q, k, v = (
            f(h).unflatten(-1, (HEADS, -1)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.o(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.ln2(x))))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = loaded(nn.Embedding(VOCABULARY, WIDTH), "words")
        self.places = loaded(nn.Embedding(32, WIDTH), "places")
        self.layers = nn.Sequential(Layer("0"), Layer("1"))
        self.head = loaded(nn.Linear(WIDTH, VOCABULARY), "head")

    def forward(self, ids):
        return self.head(self.layers(self.words(ids) + self.places(torch.arange(ids.shape[1]))))


class Start(nn.Module):
    def __init__(self, variant):
        super().__init__()
        self.table = nn.Parameter(matrix("words.weight", VOCABULARY, WIDTH))
        self.where = nn.Parameter(matrix("places.weight", 32, WIDTH))
        self.shift = variant == "positions-from-1"

    def forward(self, ids, start):
        return self.table[ids] + self.where[start + self.shift :][: ids.shape[1]]


class Attend(nn.Module):
    def __init__(self, name, variant):
        super().__init__()
        order = "kqv" if variant == "q-k-swapped" else "qkv"
        self.qkv = Affine(" ".join(f"{name}.{key}" for key in order), WIDTH, WIDTH)
        self.out = Affine(f"{name}.o", WIDTH, WIDTH, variant != "bias-missing")
        self.variant = variant
        if variant == "transposed":
            self.out.w = nn.Parameter(self.out.w.T.clone())

    def forward(self, x, cache):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).unbind(2)
        if cache:
            k, v = torch.cat([cache["k"], k], 1), torch.cat([cache["v"], v], 1)
        cache.update(k=k, v=v)
        scale = (WIDTH if self.variant == "wrong-scale" else WIDTH / HEADS) ** -0.5
        scores = torch.einsum("bqhd,bkhd->bhqk", q * scale, k)
        reach = k.shape[1] - q.shape[1] + (self.variant == "mask-off-by-one")
        hidden = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(reach + 1)
        mixed = scores.masked_fill(hidden, -torch.inf).softmax(-1) @ v.transpose(1, 2)
        mixed = mixed if self.variant == "heads-not-merged" else mixed.transpose(1, 2)
        return self.out(mixed.reshape(x.shape))


class Feed(nn.Module):
    def __init__(self, name, variant):
        super().__init__()
        self.wide = Affine(f"{name}.up", WIDTH, WIDTH)
        self.back = Affine("0.down" if variant == "other-layer" else f"{name}.down", WIDTH, WIDTH)
        self.how = "tanh" if variant == "other-gelu" else "none"

    def forward(self, x):
        return self.back(F.gelu(self.wide(x), approximate=self.how))


class Block(nn.Module):
    def __init__(self, name, variant):
        super().__init__()
        self.first = Standardise(f"{name}.ln1", WIDTH, 1e-3 if variant == "wrong-eps" else 1e-5)
        self.second = Standardise(f"{name}.ln2", WIDTH, correction=int(variant == "unbiased"))
        self.attend, self.feed = Attend(name, variant), Feed(name, variant)
        self.variant = variant
        if variant == "not-loaded":
            nn.init.ones_(self.second.g)

    def forward(self, x, cache):
        h = self.first(x)
        x = (h if self.variant == "wrong-residual" else x) + self.attend(h, cache)
        return x + self.feed(self.second(x))


class DecoderPort(nn.Module):
    """A bug is in the second block. `caches` lets a script decode step by step."""

    def __init__(self, variant="plain"):
        super().__init__()
        self.start, self.variant = Start(variant), variant
        self.blocks = nn.ModuleList([Block("0", "plain"), Block("1", variant)])
        self.end = Affine("head", VOCABULARY, WIDTH)

    def advance(self, ids, caches):
        x = self.start(ids, caches[0]["k"].shape[1] if caches[0] else 0)
        for block, cache in zip(self.blocks, caches, strict=True):
            x = block(x, cache)
        return self.end(x)

    def forward(self, ids, caches=None):
        caches = caches or [{}, {}]
        if self.variant == "cached":
            return torch.cat([self.advance(part, caches) for part in ids.split([10, 1, 1], 1)], 1)
        if self.variant == "padded":
            return self.advance(F.pad(ids, (0, 4)), caches)[:, :-4]
        return self.advance(ids, caches)


DECODER = Family(
    "decoder",
    Decoder,
    DecoderPort,
    lambda: (tokens(),),
    ("plain", "cached", "padded"),
    {
        "positions-from-1": "start",
        **dict.fromkeys(
            ("q-k-swapped", "wrong-scale", "mask-off-by-one", "heads-not-merged"), "blocks.1.attend"
        ),
        **dict.fromkeys(("bias-missing", "transposed"), "blocks.1.attend.out"),
        "other-layer": "blocks.1.feed.back",
        "other-gelu": "blocks.1.feed",
        "wrong-eps": "blocks.1.first",
        **dict.fromkeys(("unbiased", "not-loaded"), "blocks.1.second"),
        "wrong-residual": "blocks.1",
    },
)
EXPERTS = 8


class Mixture(nn.Module):
    """Each expert gets the tokens that chose it."""

    def __init__(self):
        super().__init__()
        self.gate = loaded(nn.Linear(WIDTH, EXPERTS), "gate")
        self.experts = nn.ModuleList(
            loaded(nn.Linear(WIDTH, WIDTH), f"e{n}") for n in range(EXPERTS)
        )

    def forward(self, x):
        shares, chosen = self.gate(x).softmax(-1).topk(2)
        shares, result = shares / shares.sum(-1, keepdim=True), torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            rows, ranks = torch.where(chosen == number)
            result.index_add_(0, rows, F.silu(expert(x[rows])) * shares[rows, ranks, None])
        return x + result


class Route(nn.Module):
    def __init__(self, variant):
        super().__init__()
        self.score, self.variant = Affine("gate", EXPERTS, WIDTH), variant

    def forward(self, x):
        scores = self.score(x).float()
        top, chosen = scores.topk(3 if self.variant == "top-3" else 2)
        shares = top.softmax(-1)
        if self.variant == "not-normalised":
            shares = scores.softmax(-1).gather(1, chosen)
        return torch.zeros_like(scores).scatter(1, chosen, shares).to(x.dtype)


class MixturePort(nn.Module):
    """Every expert gets every token."""

    def __init__(self, variant):
        super().__init__()
        self.route = Route(variant)
        self.every = Affine(" ".join(f"e{n}" for n in range(EXPERTS)), WIDTH, WIDTH)
        self.act = nn.GELU() if variant == "other-activation" else nn.SiLU()

    def forward(self, x):
        results = self.act(self.every(x)).unflatten(1, (EXPERTS, WIDTH))
        return x + torch.einsum("te,ted->td", self.route(x), results)


MIXTURE = Family(
    "mixture",
    Mixture,
    MixturePort,
    lambda: (matrix("x", 300, WIDTH) * 3,),
    ("plain",),
    {"top-3": "route", "not-normalised": "route", "other-activation": "act"},
)
