"""Measure a step of your own training loop: python examples/record.py"""

import torch
from torch import nn

import gradcost

model = nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 10))
optimizer = torch.optim.AdamW(model.parameters())
x, y = torch.randn(256, 784), torch.randint(10, (256,))

with gradcost.record(model) as recording:
    with gradcost.scope("augment"):
        noisy = x + 0.1 * torch.randn_like(x)
    nn.functional.cross_entropy(model(noisy), y).backward()
    optimizer.step()

print(recording)
print(f"\nAlive now: {gradcost.memory_report()}")
