"""A U-Net: its skips keep early activations alive across most of the network."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from gradcost.engine.models.zoo.parts import conv_norm
from gradcost.errors import SpecError


def _block(c_in: int, c_out: int) -> nn.Module:
    return nn.Sequential(
        *conv_norm(c_in, c_out), nn.ReLU(inplace=True),
        *conv_norm(c_out, c_out), nn.ReLU(inplace=True),
    )  # fmt: skip


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        widths = (16, 32, 64, 128)
        self.down = nn.ModuleList(map(_block, (3, *widths), widths))
        self.up = nn.ModuleList(_block(widths[k] + widths[k + 1], widths[k]) for k in (2, 1, 0))
        self.head = nn.Conv2d(widths[0], 3, 1)

    def forward(self, x: Tensor) -> Tensor:
        *descent, bottom = self.down
        skips = []
        for block in descent:
            x = block(x)
            skips.append(x)
            x = functional.max_pool2d(x, 2)
        x = bottom(x)
        for block in self.up:
            x = block(torch.cat([functional.interpolate(x, scale_factor=2.0), skips.pop()], 1))
        output: Tensor = self.head(x)
        return output


def unet(batch_size: int = 4, size: int = 128) -> dict[str, Any]:
    if size % 8:
        raise SpecError(f"model.args.size: is {size}, and is halved thrice. Use a multiple of 8.")
    images = torch.randn(batch_size, 3, size, size)
    return {"model": UNet(), "inputs": images, "target": images, "loss": nn.MSELoss()}
