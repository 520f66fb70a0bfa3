"""Look at a model's curvature, and train it with Newton steps: python examples/hbp.py"""

import torch
from torch import nn

import gradcost

torch.manual_seed(0)
model = nn.Sequential(
    nn.Linear(16, 32), nn.Sigmoid(), nn.Linear(32, 32), nn.Sigmoid(), nn.Linear(32, 4)
)
loss_fn = nn.CrossEntropyLoss()
x = torch.randn(256, 16)
y = (x[:, 0] * x[:, 1] > 0) + 2 * (x[:, 2] > 0)

newton = gradcost.NewtonCG(model, loss_fn, alpha="auto")
for step in range(31):
    loss = newton.step(x, y)
    if step % 10 == 0:
        print(f"step {step}: loss {loss:.4f}")

blocks = gradcost.hbp(model, loss_fn, x, y, mode="hessian", exact=True)
print(blocks)
print(
    "largest eigenvalue of 2.weight:", torch.linalg.eigvalsh(blocks["2.weight"].dense())[-1].item()
)
