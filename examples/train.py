"""An ordinary training script, which knows nothing of gradcost. It has a leak."""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=1e-3)
parser.add_argument("--batch-size", type=int, default=128)
args = parser.parse_args()

torch.manual_seed(0)
data = TensorDataset(torch.randn(4096, 3, 32, 32), torch.randint(100, (4096,)))
model = nn.Sequential(
    nn.Conv2d(3, 32, 3, padding=1),
    nn.ReLU(),
    nn.Conv2d(32, 64, 3, stride=2, padding=1),
    nn.ReLU(),
    nn.Flatten(),
    nn.Linear(64 * 16 * 16, 100),
)
optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)

predictions = []
for _ in range(100):
    for images, labels in DataLoader(data, args.batch_size, shuffle=True):
        optimizer.zero_grad()
        logits = model(images)
        loss = nn.functional.cross_entropy(logits, labels)
        loss.backward()
        optimizer.step()
        predictions.append(logits.detach().softmax(dim=1))
