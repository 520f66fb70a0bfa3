"""Make the optimizer that a spec names."""

from typing import Any

import torch
from torch import nn

from gradcost.engine.ops import estimating
from gradcost.errors import SpecError
from gradcost.spec import Optimizer

_CLASSES: dict[str, Any] = {
    "sgd": torch.optim.SGD,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
}
_FLAGS = {"loop": {"foreach": False}, "foreach": {"foreach": True}, "fused": {"fused": True}}


def implementation_of(section: Optimizer, device: torch.device) -> str | None:
    """The spec's choice, or torch's default for the device. They differ in their temporaries."""
    if section.kind == "none":
        return None
    return section.implementation or ("foreach" if estimating.kind_of(device) == "cuda" else "loop")


def make_optimizer(
    section: Optimizer, model: nn.Module, device: torch.device
) -> torch.optim.Optimizer | None:
    implementation = implementation_of(section, device)
    if implementation is None:
        return None
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not parameters:
        raise SpecError(f"optimizer: is {section.kind}, but no parameter is trained. Use none.")
    momentum = {"momentum": section.momentum} if section.momentum else {}
    optimizer: torch.optim.Optimizer = _CLASSES[section.kind](
        parameters, lr=section.lr, **momentum, **_FLAGS[implementation]
    )
    return optimizer
