"""Take a batch a few samples at a time, with losses that add up to the whole batch's."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradcost.engine.curvature.forward import same_forward
from gradcost.engine.curvature.graph.network import edge_of, operands_of
from gradcost.engine.curvature.graph.private import is_mean, kind_of, saved, shape_of
from gradcost.engine.models.workload import Workload, mapped, tensors_in
from gradcost.errors import CurvatureError

_WHOLE_LOSSES = ("NllLoss", "NllLoss2D", "MseLoss", "BinaryCrossEntropyWithLogits")


def samples_in(workload: Workload) -> int:
    """The length that an input shares with the target, or else the first one above 1."""
    lengths = [len(tensor) for tensor in tensors_in(workload.inputs) if tensor.dim()]
    if not lengths or not all(lengths[:1]):
        raise CurvatureError("No input has samples along its first axis. Give the model a batch.")
    shared = (len(t) for t in tensors_in(workload.target) if t.dim() and len(t) in lengths)
    return next(shared, next((length for length in lengths if length > 1), 1))


def picked(workload: Workload, which: slice | list[int]) -> Workload:
    """The inputs are copies, which the model may change. A target may have rows for each sample."""
    samples = samples_in(workload)
    inputs = mapped(workload.inputs, lambda t: t[which].clone() if t.shape[:1] == (samples,) else t)
    target = mapped(workload.target, lambda t: _rows(t, samples, which))
    return replace(workload, inputs=inputs, target=target)


def slices(samples: int, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, samples)) for start in range(0, samples, size))


class Share(NamedTuple):
    """What a slice's loss is multiplied by. For a mean, the sum is then divided by all weights."""

    weight: float
    is_of_mean: bool


class SlicedLoss:
    """The whole batch's loss, as a weighted sum of its slices' losses times `scale`."""

    def __init__(self, workload: Workload, size: int, is_told: bool) -> None:
        """`is_told` says that each slice's last op can be trusted for its share."""
        self._workload, self._size, self._is_told = workload, size, is_told
        self._terms: list[Tensor] = []
        self._weights: list[float] = []
        self._divisor = 0.0

    @property
    def scale(self) -> float:
        return 1 / self._divisor if self._divisor else 1.0

    def add(self, loss: Tensor) -> float:
        """Returns the slice's weight."""
        share = share_of(loss) if self._is_told else None
        if self._size == samples_in(self._workload):
            share = Share(1, False)
        elif share is None:
            self._weights = self._weights or loss_weights(self._workload, self._size)
            share = Share(self._weights[len(self._terms)], False)
        self._divisor += share.weight * share.is_of_mean
        # A slice that has only ignored labels has no loss.
        loss = loss.detach().reshape(())
        self._terms.append(loss * share.weight if share.weight else torch.zeros_like(loss))
        return share.weight

    def value(self) -> Tensor:
        return torch.stack(self._terms).sum() * self.scale


def share_of(loss: Tensor) -> Share | None:
    """None if the loss's last op does not tell."""
    last = edge_of(loss).node
    if kind_of(last) not in _WHOLE_LOSSES:
        return None
    if not is_mean(last):
        return Share(1, False)
    if kind_of(last).startswith("NllLoss"):
        return Share(float(saved(last, "total_weight")), True)
    return Share(shape_of(next(filter(None, operands_of(last)))).numel(), True)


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
        joined = iter([torch.cat(list(map(torch.atleast_1d, column))) for column in columns])
        whole = mapped(outputs[0], lambda _: next(joined))
        del outputs
        # Also at other outputs, where a gradient may not be zero. Under a root, the two differ.
        first, second = (_ratios(workload, at, parts) for at in (whole, mapped(whole, _moved)))
    eps = max(torch.finfo(t.dtype).eps for t in tensors_in(whole) if t.is_floating_point())
    # A hinge may be flat at one of the two.
    if any(a and b and abs(a - b) > eps**0.5 * abs(a) for a, b in zip(first, second, strict=True)):
        raise coupled("The loss")
    return [a or b for a, b in zip(first, second, strict=True)]


def _ratios(workload: Workload, whole: Any, parts: list[slice]) -> list[float]:
    samples, slopes, weights = samples_in(workload), _slopes(workload, whole), []
    for part in parts:
        own = _slopes(picked(workload, part), mapped(whole, lambda t, p=part: _rows(t, samples, p)))  # type: ignore[misc]
        ours = torch.cat([slope.flatten() for slope in own]).nan_to_num(0, 0, 0)
        theirs = torch.cat([_rows(slope, samples, part).flatten() for slope in slopes])
        weights.append(float(ours.double() @ theirs.double() / (ours.double().square().sum() or 1)))
        rounding = torch.finfo(ours.dtype).eps ** 0.5
        if not (ours * weights[-1] - theirs).norm() <= rounding * theirs.norm():
            raise coupled("The loss")
    return weights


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
    return tensor * (1 - torch.rand_like(tensor) / 2) + (tensor == 0) / 64


def _slopes(workload: Workload, output: Any) -> list[Tensor]:
    output = mapped(output, lambda t: t.detach().requires_grad_(t.is_floating_point()))
    leaves = [tensor for tensor in tensors_in(output) if tensor.requires_grad]
    with torch.enable_grad():
        loss = workload.loss_of(mapped(output, Tensor.clone))
    return list(torch.autograd.grad(loss, leaves, materialize_grads=True))
