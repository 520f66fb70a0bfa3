"""The residual networks of He et al. (2015): 56 layers for CIFAR, 101 for ImageNet."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from gradcost.engine.models.zoo.parts import classifier, conv_norm


class Residual(nn.Module):
    def __init__(self, body: list[nn.Module], c_in: int, c_out: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(*body)
        same = c_in == c_out and stride == 1
        self.skip = nn.Identity() if same else nn.Sequential(*conv_norm(c_in, c_out, 1, stride))

    def forward(self, x: Tensor) -> Tensor:
        y = self.body(x)
        y += self.skip(x)
        return functional.relu(y, inplace=True)


def _basic(c_in: int, c_out: int) -> Residual:
    stride = 1 if c_in == c_out else 2
    body = [*conv_norm(c_in, c_out, 3, stride), nn.ReLU(inplace=True), *conv_norm(c_out, c_out)]
    return Residual(body, c_in, c_out, stride)


def _bottleneck(c_in: int, width: int, stride: int) -> Residual:
    body = [
        *conv_norm(c_in, width, 1), nn.ReLU(inplace=True),
        *conv_norm(width, width, 3, stride), nn.ReLU(inplace=True),
        *conv_norm(width, 4 * width, 1),
    ]  # fmt: skip
    return Residual(body, c_in, 4 * width, stride)


def _head(channels: int, classes: int) -> nn.Module:
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes))


def resnet56(batch_size: int = 32) -> dict[str, Any]:
    widths = [16] * 10 + [32] * 9 + [64] * 9
    stem = nn.Sequential(*conv_norm(3, 16), nn.ReLU(inplace=True))
    model = nn.Sequential(stem, *map(_basic, widths, widths[1:]), _head(64, 10))
    return classifier(model, (batch_size, 3, 32, 32), 10)


def resnet101(batch_size: int = 8, size: int = 224, classes: int = 1000) -> dict[str, Any]:
    stem = nn.Sequential(*conv_norm(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1))
    blocks, channels = [], 64
    for width, count in ((64, 3), (128, 4), (256, 23), (512, 3)):
        for index in range(count):
            blocks.append(_bottleneck(channels, width, 2 if index == 0 and width > 64 else 1))
            channels = 4 * width
    model = nn.Sequential(stem, *blocks, _head(channels, classes))
    return classifier(model, (batch_size, 3, size, size), classes)
