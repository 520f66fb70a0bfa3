"""Take a batch a few samples at a time, and prove that the model and the loss allow it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradcost.engine.curvature.evaluation import Evaluation
from gradcost.engine.curvature.forward import random_state, same_forward
from gradcost.engine.curvature.graph.network import edge_of
from gradcost.engine.curvature.graph.private import kind_of, saved
from gradcost.engine.models.workload import Workload, mapped, tensors_in
from gradcost.errors import CurvatureError

_MEAN = 1
_WHOLE_LOSSES = ("NllLoss", "NllLoss2D", "MseLoss", "BinaryCrossEntropyWithLogits")


def samples_in(workload: Workload) -> int:
    """The length that an input shares with the target, or else the first one above 1."""
    lengths = [len(tensor) for tensor in tensors_in(workload.inputs) if tensor.dim()]
    if not lengths or not all(lengths[:1]):
        raise CurvatureError("No input has samples along its first axis. Give the model a batch.")
    shared = (len(t) for t in tensors_in(workload.target) if t.dim() and len(t) in lengths)
    return next(shared, next((length for length in lengths if length > 1), 1))


def picked(workload: Workload, which: slice | list[int]) -> Workload:
    """A target may have several rows for each sample."""
    samples = samples_in(workload)
    inputs = mapped(workload.inputs, lambda t: t[which] if t.shape[:1] == (samples,) else t)
    target = mapped(workload.target, lambda t: _rows(t, samples, which))
    return replace(workload, inputs=inputs, target=target)


def slices(samples: int, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, samples)) for start in range(0, samples, size))


class Share(NamedTuple):
    """What a slice's loss is multiplied by. For a mean, the sum is then divided by all weights."""

    weight: float
    is_of_mean: bool


def share_of(evaluation: Evaluation, samples: int) -> Share | None:
    """None if the loss's last op does not tell."""
    last = edge_of(evaluation.loss).node
    if kind_of(last) not in _WHOLE_LOSSES:
        return None
    if saved(last, "reduction") != _MEAN:
        return Share(1, False)
    is_counted = kind_of(last).startswith("NllLoss")
    return Share(float(saved(last, "total_weight")) if is_counted else samples, True)


def loss_weights(workload: Workload, size: int) -> list[float]:
    """For any loss that sums over samples: by how much a slice's gradients are too large."""
    if workload.loss is None:
        raise CurvatureError(
            "The batch has to be taken in slices, but the model's own loss is no plain mean or "
            "sum. Give the loss as a function of the output."
        )
    samples = samples_in(workload)
    parts = list(slices(samples, size))
    with same_forward(workload.model), torch.no_grad():
        outputs = [picked(workload, part).forward() for part in parts]
        columns = zip(*map(tensors_in, outputs), strict=True)
        # Moved a little, so that no gradient is zero.
        joined = iter([_moved(torch.cat(list(map(torch.atleast_1d, c)))) for c in columns])
    whole = mapped(outputs[0], lambda _: next(joined))
    del outputs
    slopes, weights = _slopes(workload, whole), []
    for part in parts:
        own = _slopes(picked(workload, part), mapped(whole, lambda t, p=part: _rows(t, samples, p)))  # type: ignore[misc]
        ours = torch.cat([slope.flatten() for slope in own]).nan_to_num(0, 0, 0)
        theirs = torch.cat([_rows(slope, samples, part).flatten() for slope in slopes])
        weights.append(float(ours.double() @ theirs.double() / (ours.double().square().sum() or 1)))
        rounding = torch.finfo(ours.dtype).eps ** 0.5
        if not (ours * weights[-1] - theirs).norm() <= rounding * theirs.norm():
            raise coupled("The loss")
    return weights


def require_independent_samples(workload: Workload, suspect: str) -> None:
    """A sample's output must not change with its neighbour, under the same random numbers."""
    samples = samples_in(workload)
    batched = [tensor for tensor in tensors_in(workload.inputs) if tensor.shape[:1] == (samples,)]
    other = next((n for n in range(samples) if any((t[n] != t[0]).any() for t in batched)), 0)

    def outputs(*which: int) -> tuple[list[Tensor], bool]:
        with same_forward(workload.model), torch.no_grad():
            before = random_state(workload.model)
            found = tensors_in(picked(workload, list(which)).forward())
            drew = not torch.equal(before, random_state(workload.model))
        return [tensor for tensor in found if tensor.dim() and tensor.is_floating_point()], drew

    pair, drew = outputs(0, other)
    if not any(len(tensor) % 2 == 0 for tensor in pair):
        raise CurvatureError(
            "The model returns nothing with the samples along its first axis, so they cannot be "
            "told apart. Have it return its output, with the batch first."
        )
    for place, which in [(0, (0, 0)), (1, (other, other))] + [(0, (0,))] * (not drew):
        for mixed, alone in zip(pair, outputs(*which)[0], strict=True):
            if len(mixed) % 2 == 0 and alone.numel() * 2 == mixed.numel() * len(which):
                expected = alone.reshape(len(which), -1)[place].nan_to_num()
                error = (mixed.reshape(2, -1)[place].nan_to_num() - expected).abs().max()
                if error > torch.finfo(mixed.dtype).eps ** 0.5 * expected.abs().max():
                    raise coupled(suspect)


def coupled(what: str) -> CurvatureError:
    return CurvatureError(
        f"{what} couples the samples, which are taken to lie along the first axis, so they have "
        "no gradients of their own. Make each sample's loss depend on that sample alone."
    )


def _rows(tensor: Tensor, samples: int, which: slice | list[int]) -> Tensor:
    if not tensor.dim() or len(tensor) % samples:
        return tensor
    return torch.unflatten(tensor, 0, (samples, -1))[which].flatten(0, 1)


def _moved(tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point():
        return tensor
    return tensor * (1 - torch.rand_like(tensor) / 64) + (tensor == 0) / 64


def _slopes(workload: Workload, output: Any) -> list[Tensor]:
    output = mapped(output, lambda t: t.detach().requires_grad_(t.is_floating_point()))
    leaves = [tensor for tensor in tensors_in(output) if tensor.requires_grad]
    with torch.enable_grad():
        loss = workload.loss_of(mapped(output, Tensor.clone))
    return list(torch.autograd.grad(loss, leaves, materialize_grads=True))
