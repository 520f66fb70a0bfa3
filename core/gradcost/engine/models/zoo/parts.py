"""Pieces that several zoo models are made of."""

from typing import Any

import torch
from torch import nn


def conv_norm(c_in: int, c_out: int, kernel: int = 3, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(c_in, c_out, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(c_out)]


def classifier(model: nn.Module, shape: tuple[int, ...], classes: int) -> dict[str, Any]:
    target = torch.randint(classes, shape[:1])
    inputs = torch.randn(shape)
    return {"model": model, "inputs": inputs, "target": target, "loss": nn.CrossEntropyLoss()}
