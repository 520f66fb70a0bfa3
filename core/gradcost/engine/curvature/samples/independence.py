"""Before a batch is taken in slices, prove that the model does not notice.

The batch runs twice without gradients: in its slices, and in groups that give each sample other
neighbours. Neither needs more memory than a slice does, and the results have to agree.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradcost.engine.curvature.forward import random_state, same_forward, widened
from gradcost.engine.curvature.samples.slicing import coupled, picked, samples_in, slices
from gradcost.engine.models.workload import Workload, tensors_in
from gradcost.engine.out_of_memory import is_out_of_memory
from gradcost.errors import CurvatureError


class _Run(NamedTuple):
    # By output and sample, a projection of it and its norm.
    marks: Tensor
    eps: float


def require_independent_samples(workload: Workload, size: int, suspect: str) -> None:
    samples, model = samples_in(workload), workload.model
    count = -(-samples // max(2, size))
    others = [list(range(first, samples, count)) for first in range(count)]
    with failures_explained(), torch.no_grad():
        with same_forward(model):
            places = _outputs_by_sample(picked(workload, others[0]).run(), len(others[0]))
        if any(module.training for module in model.modules()):
            _compare_in_training(workload, others[0], places, suspect)
        with same_forward(model), _in_eval_mode(model):
            before = random_state(model)
            first = _run(workload, others, places)
            if before.has_moved():
                # It draws in eval mode too, so only runs of one shape can be compared.
                _compare_in_training(workload, others[0], places, suspect)
                return
            own = [[*part] for part in slices(samples, size)]
            second = _run(workload, own, places)
    _require_close(first.marks, second.marks, first.eps, suspect)


def _outputs_by_sample(output: Any, samples: int) -> list[int]:
    places = [
        place
        for place, tensor in enumerate(tensors_in(output))
        if tensor.is_floating_point() and tensor.dim() and tensor.numel()
        if len(tensor) == samples or (tensor.dim() <= 2 and len(tensor) % samples == 0)
    ]
    if not places:
        raise CurvatureError(
            "The model returns nothing with the samples along its first axis, so they cannot be "
            "told apart. Have it return its output, with the batch first."
        )
    return places


def _run(workload: Workload, groups: list[list[int]], places: list[int]) -> _Run:
    marks = torch.zeros(len(places), samples_in(workload), 2, dtype=torch.float64)
    for group in groups:
        marks[:, group], eps = _marks(picked(workload, group).run(), places, len(group))
    return _Run(marks, eps)


def _compare_in_training(
    workload: Workload, group: list[int], places: list[int], suspect: str
) -> None:
    """Under the same random numbers, a sample's output must not change with its neighbour."""
    found = []
    for pair in ([group[0], group[1]], [group[0]] * 2, [group[1]] * 2):
        with same_forward(workload.model):
            found.append(_marks(picked(workload, pair).run(), places, 2))
    (mixed, eps), (firsts, _), (seconds, _) = found
    _require_close(mixed, torch.stack([firsts[:, 0], seconds[:, 1]], 1), eps, suspect)


def _marks(output: Any, places: list[int], samples: int) -> tuple[Tensor, float]:
    tensors, marks = tensors_in(output), []
    for place in places:
        rows = tensors[place].reshape(samples, -1).nan_to_num(0, 0, 0)
        rows = rows.to(widened(rows.dtype))
        direction = torch.arange(1, rows.shape[1] + 1).to(rows).sin_()
        marks.append(torch.stack([rows @ direction, rows.norm(dim=1)], 1).double().cpu())
    device = tensors[places[0]].device.type
    # A model may compute in float32 inside, and a GPU's convolutions round that to ten bits.
    dtypes = {torch.float16 if device == "cuda" else torch.float32}
    dtypes |= {tensors[place].dtype for place in places}
    dtypes |= {torch.get_autocast_dtype(device)} if torch.is_autocast_enabled(device) else set()
    eps = max(torch.finfo(dtype).eps for dtype in dtypes)
    return torch.stack(marks), eps


def _require_close(first: Tensor, second: Tensor, eps: float, suspect: str) -> None:
    sizes = first[..., 1].amax(1)[:, None, None]
    if ((first - second).abs() > eps**0.5 * sizes).any():
        raise coupled(suspect)


@contextmanager
def _in_eval_mode(model: nn.Module) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


@contextmanager
def failures_explained() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, IndexError) as error:
        if is_out_of_memory(error):
            raise
        raise CurvatureError(
            "The batch has to be taken in slices, but the model or the loss fails on one. Every "
            "input whose first axis is as long as the batch is sliced, and no other: keep shared "
            f"tensors in the model, and avoid a bare squeeze(). {type(error).__name__}: {error}"
        ) from error
