"""Fine-tunes a model whose weights are in bf16. Most of each update is too small to arrive."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(64, 32), nn.Linear(32, 64)).to(torch.bfloat16)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, betas=(0.9, 0.95))
for _ in range(400):
    tokens = torch.randint(64, (128,))
    loss = nn.functional.cross_entropy(model(tokens).float(), (tokens + 1) % 64)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
