"""Take each micro-batch's weighted loss on the last stage, and add them up."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradcost.engine.measure.recorder import scope
from gradcost.engine.models import Workload
from gradcost.engine.slicing.weights import weighted
from gradcost.errors import PipelineError, SpecError

_NOT_HERE = (
    "The loss uses a tensor of the model that another stage holds. Have the model compute that "
    "term, or use the optimizer's weight decay."
)


class Losses:
    def __init__(self, pieces: Sequence[Workload], weights: Sequence[float] = ()) -> None:
        self.total: Tensor | None = None
        self.weights, self._pieces = weights, pieces

    def finish(self, index: int, output: Any) -> Tensor:
        with scope("loss"):
            loss = weighted(_loss_of(self._pieces[index], output), self.weights[index])
        if torch.is_grad_enabled() and not loss.requires_grad:
            raise SpecError(
                "backward: the loss depends on no trainable parameter. "
                "To run the forward pass alone, set backward to false, or use torch.no_grad."
            )
        return loss

    def collect(self, index: int, loss: Tensor) -> None:
        self.total = loss if self.total is None else self.total + loss


def _loss_of(piece: Workload, output: Any) -> Tensor:
    try:
        loss = piece.loss_of(piece.observed(output))
    except RuntimeError as error:
        if "meta" in str(error):
            raise PipelineError(_NOT_HERE) from error
        raise
    if loss.is_meta:
        raise PipelineError(_NOT_HERE)
    return loss
