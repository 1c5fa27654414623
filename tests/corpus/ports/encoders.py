"""A padded encoder, a diffusion transformer, a recurrence in two directions, and routed experts."""

import torch
import torch.nn.functional as F
from torch import nn

from corpus.ports.family import Affine, Family, Standardise, drawn, loaded, matrix, tokens
from corpus.ports.sequences import WIDTH, Cell

HEADS, EXPERTS = 3, 4


def heads_of(x):
    return x.unflatten(-1, (HEADS, -1)).transpose(1, 2)


class Encoder(nn.Module):
    """It returns every token's state, and what it pools from the first."""

    def __init__(self):
        super().__init__()
        self.words = loaded(nn.Embedding(50, WIDTH), "words")
        for key in ("q", "k", "v", "o", "pooler"):
            self.add_module(key, loaded(nn.Linear(WIDTH, WIDTH), key))
        self.ln = loaded(nn.LayerNorm(WIDTH), "ln")

    def forward(self, ids, attention_mask):
        x = self.words(ids) * 4
        q, k, v = (heads_of(f(x)) for f in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(q, k, v, attention_mask[:, None, None].bool())
        x = self.ln(x + self.o(mixed.transpose(1, 2).flatten(2)))
        return x, self.pooler(x[:, 0]).tanh()


class Look(nn.Module):
    def __init__(self, variant):
        super().__init__()
        self.qkv, self.out = Affine("q k v", WIDTH, WIDTH), Affine("o", WIDTH, WIDTH)
        self.variant = variant

    def forward(self, x, is_padding):
        q, k, v = map(heads_of, self.qkv(x).chunk(3, -1))
        scores = q @ k.mT * q.shape[-1] ** -0.5
        hidden = is_padding[:, None, None]
        if self.variant != "mask-ignored":
            scores = scores + (hidden.mT if self.variant == "queries-masked" else hidden) * -1e4
        return self.out((scores.softmax(-1).to(v) @ v).transpose(1, 2).flatten(2))


class EncoderPort(nn.Module):
    def __init__(self, variant):
        super().__init__()
        self.table = nn.Parameter(matrix("words.weight", 50, WIDTH))
        self.look, self.even = Look(variant), Standardise("ln", WIDTH)
        self.first = Affine("pooler", WIDTH, WIDTH)

    def forward(self, ids, attention_mask):
        x = self.table[ids] * 4
        x = self.even(x + self.look(x, attention_mask == 0))
        return x, self.first(x[:, 0]).tanh()


def padded_batch():
    mask = (torch.arange(12) < torch.tensor([12, 9, 12])[:, None]).long()
    return tokens(3) * mask, mask


PADDED_ENCODER = Family(
    "padded encoder",
    Encoder,
    EncoderPort,
    padded_batch,
    ("plain",),
    dict.fromkeys(("mask-ignored", "queries-masked"), "look"),
)


def angles_of(steps, shift=0):
    half = WIDTH // 2
    return steps[:, None].float() * 1e4 ** (-torch.arange(half) / (half - shift))


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.time = nn.Sequential(loaded(nn.Linear(WIDTH, WIDTH), "t"), nn.SiLU())
        self.ada = loaded(nn.Linear(WIDTH, 2 * WIDTH), "ada")
        self.patch, self.mlp = (loaded(nn.Linear(WIDTH, WIDTH), key) for key in ("patch", "mlp"))

    def forward(self, x, steps):
        x, angles = self.patch(x), angles_of(steps)
        waves = torch.cat([angles.cos(), angles.sin()], -1).to(x.dtype)
        shift, scale = self.ada(self.time(waves))[:, None].chunk(2, -1)
        return x + self.mlp(F.layer_norm(x, (WIDTH,)) * (1 + scale) + shift)


class Waves(nn.Module):
    def __init__(self, variant):
        super().__init__()
        self.variant = variant

    def forward(self, steps):
        angles = angles_of(steps, int(self.variant == "other-frequencies"))
        if self.variant == "interleaved":
            return torch.stack([angles.cos(), angles.sin()], -1).flatten(1)
        halves = [angles.cos(), angles.sin()]
        return torch.cat(halves[::-1] if self.variant == "sin-cos-swapped" else halves, -1)


class Modulate(nn.Module):
    def __init__(self, variant):
        super().__init__()
        self.both, self.variant = Affine("ada", 2 * WIDTH, WIDTH), variant

    def forward(self, x, condition):
        parts = self.both(condition)[:, None].chunk(2, -1)
        shift, scale = parts[::-1] if self.variant == "shift-scale-swapped" else parts
        return torch.addcmul(shift, F.layer_norm(x, (WIDTH,)), 1 + scale)


class DenoiserPort(nn.Module):
    def __init__(self, variant):
        super().__init__()
        self.waves, self.modulate = Waves(variant), Modulate(variant)
        self.clock, self.start, self.end = (Affine(k, WIDTH, WIDTH) for k in ("t", "patch", "mlp"))

    def forward(self, x, steps):
        condition = F.silu(self.clock(self.waves(steps).to(x.dtype)))
        x = self.start(x)
        return x + self.end(self.modulate(x, condition))


DENOISER = Family(
    "denoiser",
    Denoiser,
    DenoiserPort,
    lambda: (drawn("x", 2, 9, WIDTH), torch.tensor([17, 640])),
    ("plain",),
    {
        **dict.fromkeys(("sin-cos-swapped", "interleaved", "other-frequencies"), "waves"),
        "shift-scale-swapped": "modulate",
    },
)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = loaded(nn.GRU(WIDTH, WIDTH, batch_first=True, bidirectional=True), "gru")
        self.ln = loaded(nn.LayerNorm(2 * WIDTH), "ln")
        self.fc = loaded(nn.Linear(2 * WIDTH, 8), "fc")

    def forward(self, x):
        return self.fc(self.ln(self.gru(x)[0]))


class BothWays(nn.Module):
    def __init__(self, variant):
        super().__init__()
        self.ahead, self.back, self.variant = Cell(0, "plain"), Cell("0_reverse", "plain"), variant

    def forward(self, x):
        back = self.back(x if self.variant == "not-reversed" else x.flip(1))
        halves = [self.ahead(x), back if self.variant == "not-flipped-back" else back.flip(1)]
        return torch.cat(halves[::-1] if self.variant == "directions-swapped" else halves, -1)


class TaggerPort(nn.Module):
    def __init__(self, variant):
        super().__init__()
        self.both, self.even = BothWays(variant), Standardise("ln", 2 * WIDTH)
        self.end = Affine("fc", 8, 2 * WIDTH)

    def forward(self, x):
        return self.end(self.even(self.both(x)))


TAGGER = Family(
    "tagger",
    Tagger,
    TaggerPort,
    lambda: (drawn("x", 3, 5, WIDTH),),
    ("plain",),
    dict.fromkeys(("not-flipped-back", "not-reversed", "directions-swapped"), "both"),
)


class Sparse(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = loaded(nn.Linear(WIDTH, EXPERTS), "gate")
        self.ups, self.downs = (
            nn.ModuleList(loaded(nn.Linear(WIDTH, WIDTH, False), f"{k}{n}") for n in range(EXPERTS))
            for k in ("up", "down")
        )
        self.ln = loaded(nn.LayerNorm(WIDTH), "ln")

    def forward(self, x):
        shares, chosen = self.gate(x).softmax(-1).topk(2)
        total = torch.zeros_like(x)
        for number, (up, down) in enumerate(zip(self.ups, self.downs, strict=True)):
            rows, ranks = torch.where(chosen == number)
            total.index_add_(0, rows, down(F.silu(up(x[rows]))) * shares[rows, ranks, None])
        return self.ln(x + total)


class Choose(nn.Module):
    def __init__(self):
        super().__init__()
        self.score = Affine("gate", EXPERTS, WIDTH)

    def forward(self, x):
        return self.score(x).softmax(-1).topk(2)


class Bank(nn.Module):
    """It sorts the tokens by their experts, whose weights are stacked."""

    def __init__(self, variant):
        super().__init__()
        order = (0, 1, 3, 2) if variant == "experts-permuted" else range(EXPERTS)
        self.wide, self.back = (
            nn.Parameter(torch.stack([matrix(f"{k}{n}.weight", WIDTH, WIDTH).T for n in order]))
            for k in ("up", "down")
        )
        self.act = F.gelu if variant == "other-activation" else F.silu
        self.capacity = 12 if variant == "capacity-cut" else None

    def forward(self, x, shares, chosen):
        order = chosen.flatten().argsort(stable=True)
        results = x.new_zeros(len(order), WIDTH)
        for number, slots in enumerate(order.split(chosen.flatten().bincount().tolist())):
            kept = slots[: self.capacity]
            results[kept] = self.act(x[kept // 2] @ self.wide[number]) @ self.back[number]
        return (results.unflatten(0, (-1, 2)) * shares[..., None]).sum(1)


class SparsePort(nn.Module):
    def __init__(self, variant):
        super().__init__()
        self.choose, self.bank, self.even = Choose(), Bank(variant), Standardise("ln", WIDTH)

    def forward(self, x):
        return self.even(x + self.bank(x, *self.choose(x)))


SORTED_EXPERTS = Family(
    "sorted experts",
    Sparse,
    SparsePort,
    lambda: (drawn("x", 24, WIDTH),),
    ("plain",),
    dict.fromkeys(("other-activation", "experts-permuted", "capacity-cut"), "bank"),
)
