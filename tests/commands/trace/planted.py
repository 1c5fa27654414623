"""Small seeded transformers with one planted numerical fault each. Pure torch, no downloads.

cases() -> {name: Case(model, inputs, format, culprit)}. The model is in f32: cast a copy with
.to(case.format). `culprit` is a name from named_modules(), or None for a clean case.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

D, HEADS, VOCAB, LENGTH, STRIDE = 64, 4, 128, 96, 37


class Case(NamedTuple):
    model: nn.Module
    inputs: tuple
    format: torch.dtype
    culprit: str | None


class OnePassNorm(nn.LayerNorm):
    """Fault: E[x^2] - E[x]^2 in the working format."""

    def forward(self, x):
        mean = x.mean(-1, keepdim=True)
        var = (x * x).mean(-1, keepdim=True) - mean * mean
        return (x - mean) * torch.rsqrt(var.clamp_min(0) + self.eps) * self.weight + self.bias


class Rope(nn.Module):
    """Faults: positions in the working format; a frequency buffer that .to() casts."""

    def __init__(self, fault=None):
        super().__init__()
        self.fault = fault
        if fault == "buffer":
            self.register_buffer("inv_freq", self.frequencies(), persistent=False)

    def frequencies(self):
        return 10000 ** -(torch.arange(0, D // HEADS, 2).float() / (D // HEADS))

    def forward(self, x):
        pos = torch.arange(x.shape[-2]) * STRIDE  # a long context, sampled
        if self.fault == "positions":
            pos = pos.to(x.dtype)
        freq = self.inv_freq.float() if self.fault == "buffer" else self.frequencies()
        angle = pos.float()[:, None] * freq
        cos, sin = angle.cos().to(x.dtype), angle.sin().to(x.dtype)
        a, b = x.chunk(2, -1)
        return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.rope, self.out = nn.Linear(D, 3 * D), Rope(), nn.Linear(D, D)
        self.qkv.weight.data *= 2

    def forward(self, x):
        n = x.shape[1]
        qkv = self.qkv(x).view(-1, n, 3, HEADS, D // HEADS).permute(2, 0, 3, 1, 4)
        q, k = self.rope(qkv[:2])
        scores = q @ k.transpose(-1, -2) / (D // HEADS) ** 0.5
        mask = torch.full((n, n), torch.finfo(x.dtype).min, dtype=x.dtype).triu(1)
        y = (scores + mask).softmax(-1) @ qkv[2]
        return self.out(y.transpose(1, 2).reshape(x.shape))


class RunningMean(nn.Module):
    """A causal mean of positive features. Fault: the running sum is in the working format."""

    def __init__(self, narrow=False):
        super().__init__()
        self.narrow = narrow

    def forward(self, x):
        terms = F.softplus(x)
        if not self.narrow:
            return (terms.float().cumsum(1) / torch.arange(1, x.shape[1] + 1)[:, None]).to(x.dtype)
        total, means = torch.zeros_like(x[:, 0]), []
        for t in range(x.shape[1]):
            total += terms[:, t]
            means.append(total / (t + 1))
        return torch.stack(means, 1)


class Cast(nn.Module):
    """f32 to the working format. Fault: it drops the low bits."""

    def __init__(self, truncate=False):
        super().__init__()
        self.truncate = truncate

    def forward(self, x, dtype):
        if self.truncate and dtype == torch.bfloat16:
            x = (x.view(torch.int32) & -65536).view(torch.float32)
        return x.to(dtype)


class FFN(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (
            nn.Linear(D, 2 * D),
            nn.Linear(D, 2 * D),
            nn.Linear(2 * D, D),
        )
        self.act, self.scale = nn.SiLU(inplace=True), 1.0

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x) * self.scale)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.attn, self.norm2 = nn.LayerNorm(D), Attention(), nn.LayerNorm(D)
        self.ffn, self.pool, self.cast, self.mix = FFN(), RunningMean(), Cast(), 1.0

    def forward(self, x):
        x = x + self.attn(self.norm1(x))
        h = self.norm2(x)
        return self.cast(x.float() + self.ffn(h).float() + self.mix * self.pool(h).float(), x.dtype)


class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, D)
        self.blocks = nn.Sequential(*(Block() for _ in range(3)))
        self.norm, self.head = nn.LayerNorm(D), nn.Linear(D, VOCAB, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.norm(self.blocks(self.embed(ids))))


def _build(name, seed):
    torch.manual_seed(seed)
    model, ids = Tiny().eval(), torch.randint(VOCAB, (1, LENGTH))
    block, culprit = model.blocks[1], None
    if name.startswith("layernorm"):
        offset = 6 if name == "layernorm_variance" else 12  # at 12 some variances collapse to 0
        block.norm2, culprit = OnePassNorm(D), "blocks.1.norm2"
        block.attn.out.bias.data += offset  # a common offset, which a correct norm removes
        block.ffn.down.bias.data -= offset
        for bias in (block.attn.out.bias, block.ffn.down.bias):  # or their cast is a second fault
            bias.data = bias.data.bfloat16().float()
    elif name in ("rope_positions", "rope_buffer"):
        block.attn.rope, culprit = Rope(name[5:]), "blocks.1.attn.rope"
    elif name == "running_sum":
        block.pool, culprit = RunningMean(narrow=True), "blocks.1.pool"
    elif name == "f16_overflow":
        for layer in (block.ffn.gate, block.ffn.up):
            layer.weight.data *= 256
        block.ffn.scale, culprit = 2.0**-16, "blocks.1.ffn"
    elif name == "truncating_cast":
        block.cast, culprit = Cast(truncate=True), "blocks.1.cast"
    elif name == "decoy":  # a worse own error in block 0, on a branch that hardly counts
        first = model.blocks[0]
        first.attn.rope = Rope("positions")
        first.attn.out.weight.data *= 1e-3
        block.pool, culprit = RunningMean(narrow=True), "blocks.1.pool"
    return Case(
        model, (ids,), torch.float16 if "f16" in name.split("_") else torch.bfloat16, culprit
    )


NAMES = (
    "clean_bf16",
    "clean_f16",
    "layernorm_variance",
    "layernorm_collapse",
    "rope_positions",
    "rope_buffer",
    "running_sum",
    "f16_overflow",
    "truncating_cast",
    "decoy",
)


def cases(seed=0):
    with torch.random.fork_rng(devices=[]):
        return {name: _build(name, seed) for name in NAMES}
