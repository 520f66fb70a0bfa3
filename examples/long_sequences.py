"""A script that runs out of memory when it meets a batch of very long sequences."""

import torch
from torch import nn


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        scores = q @ k.mT / q.size(-1) ** 0.5
        return scores.softmax(dim=-1) @ v


model = nn.Sequential(nn.Embedding(100, 16), Attention(16), nn.Linear(16, 100))
optimizer = torch.optim.AdamW(model.parameters())
for length in [128, 256, 128, 8192, 128]:
    tokens = torch.randint(100, (4, 1, length))
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(tokens).flatten(0, 2), tokens.flatten()).backward()
    optimizer.step()
