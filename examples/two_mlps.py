"""A gated MLP, and a port with one fused projection and the wrong GELU.

bf16 diff 'two_mlps.py reference' 'two_mlps.py port'
"""

import sys
from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import nn


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(64, 128, False), nn.Linear(64, 128, False)
        self.act, self.down = nn.GELU("tanh"), nn.Linear(128, 64, False)

    def forward(self, x):
        gate = self.gate(x)
        active = self.act(gate)
        return self.down(active * self.up(x))


class Fused(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = nn.Parameter(weight)

    def forward(self, x):
        gate, value = F.linear(x, self.weight).chunk(2, -1)
        return F.gelu(gate) * value


torch.manual_seed(0)
model, x = Reference(), 2 * torch.randn(16, 64)
if sys.argv[1] == "port":
    fused = Fused(torch.cat([model.gate.weight, model.up.weight]))
    model = nn.Sequential(OrderedDict(fused=fused, back=model.down))
model.bfloat16()(x.bfloat16())
