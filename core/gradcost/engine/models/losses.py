"""Give a model that has no loss of its own the spec's, with a random target."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gradcost.engine.models.workload import Workload, tensors_in
from gradcost.errors import SpecError
from gradcost.spec import Spec

_LOSSES = {"cross_entropy": nn.CrossEntropyLoss, "mse": nn.MSELoss}


@dataclass(frozen=True)
class OverHeads:
    """Sums a loss over the outputs of a model with auxiliary heads, such as Inception."""

    loss: nn.Module
    reduction: str

    def __call__(self, output: Any, target: Tensor) -> Tensor:
        first, *others = (self.loss(head, target) for head in tensors_in(output))
        return sum(others, first)  # type: ignore[no-any-return]


def supervised(
    model: nn.Module, inputs: Tensor, output_shape: tuple[int, ...], spec: Spec, heads: bool = False
) -> Workload:
    if not spec.backward:
        return Workload(model=model, inputs=inputs)
    assert spec.loss and spec.reduction
    loss = _LOSSES[spec.loss](reduction=spec.reduction)
    return Workload(
        model=model,
        inputs=inputs,
        target=_target(output_shape, spec.loss),
        loss=OverHeads(loss, spec.reduction) if heads else loss,
    )


def _target(shape: tuple[int, ...], loss: str) -> Tensor:
    if loss == "mse":
        return torch.randn(shape)
    if len(shape) < 2:
        raise SpecError(
            f"loss: cross_entropy needs an output of shape (batch, classes, ...), but the model "
            f"gives {shape}. End it with a Linear layer, or use mse."
        )
    return torch.randint(shape[1], (shape[0], *shape[2:]))
