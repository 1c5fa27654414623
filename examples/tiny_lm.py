"""Calls a small model with random weights once, for `bf16 trace` to quantise."""

from collections import OrderedDict

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(64, 128), nn.Linear(128, 64)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(x)))


torch.manual_seed(0)
layers = nn.Sequential(*(Block() for _ in range(6)))
parts = OrderedDict(embed=nn.Embedding(256, 64), layers=layers, lm_head=nn.Linear(64, 256))
model = nn.Sequential(parts)
for weight in layers.parameters():
    nn.init.normal_(weight, std=0.05)
# As in real models, one layer matters more than the others.
nn.init.normal_(layers[5].down.weight, std=0.4)
model(torch.randint(256, (1, 256)))
