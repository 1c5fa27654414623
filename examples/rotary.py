"""A small attention model with a common fault, for `bf16 trace` to find."""

import torch
from torch import nn


class Rotary(nn.Module):
    def forward(self, x):
        positions = torch.arange(x.shape[-2]).to(x.dtype)
        angles = positions[:, None].float() * 100 ** -torch.linspace(0, 1, x.shape[-1] // 2)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        even, odd = x.chunk(2, -1)
        return torch.cat([even * cos - odd * sin, even * sin + odd * cos], -1)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.rotary, self.out = nn.Linear(32, 96), Rotary(), nn.Linear(32, 32)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        scores = self.rotary(q) @ self.rotary(k).mT
        return self.out(scores.softmax(-1) @ v)


if __name__ == "__main__":
    torch.manual_seed(0)
    model = Model().to(torch.bfloat16)
    model(torch.randn(1, 1024, 32).bfloat16())
