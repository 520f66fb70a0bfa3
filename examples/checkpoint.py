"""Train a transformer in a third of its memory: python examples/checkpoint.py"""

import torch
from torch import nn

import gradcost

layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
model = nn.TransformerEncoder(layer, num_layers=6)
optimizer = torch.optim.AdamW(model.parameters())
x, y = torch.randn(2, 8, 128, 128)
loss_fn = nn.MSELoss()

plan = gradcost.plan_checkpoints(model, lambda: loss_fn(model(x), y), step_budget="33%")
print(plan)

for step in range(3):
    with plan:
        loss = loss_fn(model(x), y)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.4f}")
