"""Clip by the whole model's norm. torch's function would see one stage's."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, distributed, nn

from gradcost.engine.techniques.pipeline.cutting import Cutting
from gradcost.engine.techniques.pipeline.runtime.sums import sum_over


def clip_over_stages(
    cutting: Cutting,
    parameters: Sequence[Tensor],
    max_norm: float,
    device: torch.device,
    around: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> Tensor:
    """Returns the norm before clipping. `around` surrounds the work, and not the wait."""
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    tied = cutting.tied(ranks)
    copies = {*cutting.state.read(name for name in tied if tied[name][0] != rank).values()}
    with around():
        gradients = [p.grad for p in parameters if p not in copies and p.grad is not None]
        squares = nn.utils.get_total_norm(gradients).to(device, torch.float64).square()
    sum_over(squares, range(ranks))
    with around():
        nn.utils.clip_grads_with_norm_(list(parameters), max_norm, norm := squares.sqrt())
    return norm
