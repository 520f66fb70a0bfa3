"""Weigh the micro-batches in a process that does not have the whole model on its device."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from gradcost.engine.models.workload import Workload, mapped
from gradcost.engine.ops.forms import frozen
from gradcost.engine.slicing.batch import Batch, Rows
from gradcost.engine.slicing.placeholder import Placeholder
from gradcost.engine.slicing.reading import Tapes
from gradcost.engine.slicing.weights import Weights, weigh
from gradcost.engine.techniques.pipeline.state import State


def on_device(workload: Workload, device: torch.device) -> Workload:
    """The target moves there at once, and the inputs when the model is called."""
    move = partial(mapped, change=lambda tensor: tensor.to(device))

    def call(*args: Any, **kwargs: Any) -> Any:
        return workload.model(*move(args), **move(kwargs))

    return replace(workload, target=move(workload.target), call=call)


def weights_of(
    batch: Batch,
    slices: Sequence[Rows],
    state: State,
    device: torch.device,
    known: Tapes | None = None,
) -> Weights:
    """`batch` is of a workload from `on_device`."""
    lent = {name: _lent(t, device) for name, t in state.read().items() if t.device != device}
    with state.swapped(lent):
        return weigh(batch, slices, device, "microbatches", known)


def _lent(tensor: Tensor, device: torch.device) -> Tensor:
    """A weight is on the device only while an op reads it."""
    if not (tensor.is_meta or tensor.requires_grad or isinstance(tensor, torch.nn.Parameter)):
        return tensor.to(device)
    fetch = (
        partial(_made_up, tensor, device) if tensor.is_meta else partial(tensor.detach().to, device)
    )
    return Placeholder(frozen(tensor), device, fetch).requires_grad_(tensor.requires_grad)


def _made_up(tensor: Tensor, device: torch.device) -> Tensor:
    """For another stage's. Whether samples affect each other does not depend on the weights."""
    made = torch.empty_like(tensor.detach(), device=device)
    if not made.is_floating_point():
        return made.fill_(made.dtype == torch.bool)
    generator = torch.Generator(device).manual_seed(0)
    if made.dim() < 2:  # It may be a variance.
        return made.uniform_(0.1, 1, generator=generator)
    return made.normal_(0, max(1, prod(made.shape[1:])) ** -0.5, generator=generator)
