"""Run a model without leaving a trace: on its buffers, or on any random state."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from gradcost.engine.techniques.pipeline.state import State
from gradcost.engine.verify.generators import generators_of, randomness_kept


@contextmanager
def buffers_kept(state: State) -> Iterator[None]:
    copies = {
        name: tensor.detach().clone()
        for name, tensor in state.read().items()
        if not (isinstance(tensor, nn.Parameter) or tensor.requires_grad)
    }
    with state.swapped(copies):
        yield


@contextmanager
def on_trial(state: State) -> Iterator[None]:
    """Without gradients, too."""
    try:
        with (
            randomness_kept(state.device, generators_of(state.model)),
            buffers_kept(state),
            torch.no_grad(),
        ):
            yield
    finally:
        # Weights that autocast cached here would have no gradient later.
        torch.clear_autocast_cache()
