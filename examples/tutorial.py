"""The tutorial's script: a classifier of residual blocks. It has a memory leak."""

import argparse

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--width", type=int, default=64)
parser.add_argument("--batch-size", type=int, default=1024)
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(x)))


blocks = [Block(args.width) for _ in range(4)]
model = nn.Sequential(nn.Linear(32, args.width), *blocks, nn.Linear(args.width, 100)).to(device)
optimizer = torch.optim.AdamW(model.parameters())

confidences = []
for _ in range(10_000):
    x = torch.randn(args.batch_size, 32).to(device)
    y = torch.randint(100, (args.batch_size,)).to(device)
    optimizer.zero_grad()
    logits = model(x)
    loss = nn.functional.cross_entropy(logits, y)
    loss.backward()
    optimizer.step()
    confidences.append(logits.detach().softmax(dim=1))
