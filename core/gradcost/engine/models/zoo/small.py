"""Chains and plain stacks of layers, whose costs can be worked out by hand."""

from typing import Any

import torch
from torch import Tensor, nn

from gradcost.engine.models.zoo.parts import classifier


class Chain(nn.Module):
    """`n` nodes of 10^6 bytes each; the first is the parameter."""

    def __init__(self, n: int, residual: bool) -> None:
        super().__init__()
        self.first = nn.Parameter(torch.ones(250_000))
        self.n, self.residual = n, residual

    def forward(self) -> Tensor:
        a: Tensor = self.first
        for _ in range(self.n - 1):
            a = a + a.tanh() if self.residual else a.tanh()
        return a.sum()


def chain(n: int = 100, residual: bool = False) -> dict[str, Any]:
    return {"model": Chain(n, residual), "inputs": ()}


def deep_mlp(batch_size: int = 1024, layers: int = 16, width: int = 512) -> dict[str, Any]:
    blocks = [nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(layers)]
    x, y = torch.randn(2, batch_size, width)
    return {"model": nn.Sequential(*blocks), "inputs": x, "target": y, "loss": nn.MSELoss()}


def sigmoid_mlp(batch_size: int = 128) -> dict[str, Any]:
    model = nn.Sequential(
        nn.Linear(784, 512), nn.Sigmoid(), nn.Linear(512, 256), nn.Sigmoid(),
        nn.Linear(256, 128), nn.Sigmoid(), nn.Linear(128, 10),
    )  # fmt: skip
    return classifier(model, (batch_size, 784), 10)


def cifar_3c3d(batch_size: int = 32, classes: int = 10) -> dict[str, Any]:
    model = nn.Sequential(
        nn.Conv2d(3, 64, 5), nn.ReLU(), nn.MaxPool2d(3, 2, 1),
        nn.Conv2d(64, 96, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1),
        nn.Conv2d(96, 128, 3, padding=1), nn.ReLU(), nn.MaxPool2d(3, 2, 1),
        nn.Flatten(), nn.Linear(1152, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(),
        nn.Linear(256, classes),
    )  # fmt: skip
    return classifier(model, (batch_size, 3, 32, 32), classes)
