"""Trains a router under f16 autocast. Its softmax overflows once the temperature drops."""

import torch
from torch import nn


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 8)

    def forward(self, x, temperature):
        weights = (self.linear(x) / temperature).exp()
        return weights / weights.sum(-1, keepdim=True)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.out = Router(), nn.Linear(8, 1)

    def forward(self, x, temperature):
        return self.out(self.router(x, temperature))


torch.manual_seed(0)
model = Model()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(30):
    x = torch.randn(64, 16)
    with torch.autocast("cpu", torch.float16):
        output = model(x, temperature=1 if step < 20 else 0.1)
    loss = nn.functional.mse_loss(output.float(), x[:, :1])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
