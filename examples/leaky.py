"""A model that keeps one number from every step. The report names the line."""

import torch
from torch import nn


class Leaky(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.hidden = nn.Linear(width, width)
        self.head = nn.Linear(width, 10)
        self.norms = []

    def forward(self, x):
        x = self.hidden(x).relu()
        self.norms.append(x.detach().norm())
        return self.head(x)


def build(width, batch_size):
    return {
        "model": Leaky(width),
        "inputs": torch.randn(batch_size, width),
        "target": torch.randint(10, (batch_size,)),
        "loss": nn.CrossEntropyLoss(),
    }
