"""Columns S with S Sᵀ = Q, the loss's Hessian, for all samples at once.

Whatever is linear in a log-softmax is a cross-entropy with some weight at each position. That takes
in ignored labels, class weights, label smoothing and soft targets, and autograd tells the weights.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor

from gradcost.engine.curvature.evaluation import Evaluation
from gradcost.engine.curvature.forward import widened
from gradcost.engine.curvature.graph import kinds, probes
from gradcost.engine.curvature.graph.network import (
    Edge,
    edge_of,
    in_order,
    is_linear,
    operands_of,
    pull,
)
from gradcost.engine.curvature.graph.private import (
    Node,
    dtype_of,
    kind_of,
    saved,
    shape_of,
    signed_dim,
)
from gradcost.errors import CurvatureError


class Root(ABC):
    """A column has the shape of `edge`, which is what the loss's one curved op reads."""

    def __init__(self, evaluation: Evaluation, core: Node, edge: Edge, samples: int) -> None:
        self.edge = edge
        self._evaluation, self._core, self._samples = evaluation, core, samples
        self._dtype = widened(dtype_of(edge))

    def keeps_samples_first(self) -> bool:
        (inlet,), shape = self._evaluation.inlets, shape_of(self.edge)
        if self._samples == 1 or self.edge == inlet:
            return True
        if not shape or shape[0] % self._samples:
            return False
        between = in_order([self.edge.node], frozenset([inlet]))
        device = self._evaluation.network.device
        return all(kind_of(node) in kinds.RESHAPES for node in between) or (
            probes.has_diagonal_jacobian(self.edge, inlet, self._samples, device)
        )

    @abstractmethod
    def count(self, is_square: bool) -> int: ...

    @abstractmethod
    def exact(self, weight: float, is_square: bool) -> Iterator[tuple[int, Tensor]]:
        """Numbered columns, without those that are zero. A square root is BackPACK's."""

    @abstractmethod
    def sampled(self, weight: float, draws: "Draws") -> Iterator[Tensor]:
        """Random columns whose outer products sum to Q on average."""


class _CrossEntropy(Root):
    def count(self, is_square: bool) -> int:
        shape = shape_of(self.edge)
        classes = shape[self._axis()]
        return shape.numel() // (self._samples * classes) * (classes - (not is_square))

    def exact(self, weight: float, is_square: bool) -> Iterator[tuple[int, Tensor]]:
        probabilities, scales = self._parts(weight)
        classes = probabilities.shape[2]
        for position in range(probabilities.shape[1]):
            p, scale = probabilities[:, position], scales[:, position]
            for index in range(classes - (not is_square)) if scale.any() else ():
                column = torch.zeros_like(probabilities)
                column[:, position] = scale * (_square if is_square else _triangular)(p, index)
                yield position * classes + index, self._shaped(column)

    def sampled(self, weight: float, draws: "Draws") -> Iterator[Tensor]:
        probabilities, scales = self._parts(weight / draws.count)
        for uniform in draws.each(self._samples, probabilities.shape[1], probabilities.device):
            column = probabilities.cumsum(2)
            labels = torch.searchsorted(column, uniform[..., None].to(column) * column[..., -1:])
            column.copy_(probabilities).scatter_add_(2, labels, column.new_full(labels.shape, -1))
            yield self._shaped(column.mul_(scales))

    def _axis(self) -> int:
        return signed_dim(saved(self._core, "dim"), len(shape_of(self.edge)))

    def _parts(self, weight: float) -> tuple[Tensor, Tensor]:
        """p as [samples, positions, classes], and the root of each position's weight."""
        loss, axis = self._evaluation.loss, self._axis()
        slopes = probes.pull_one(edge_of(loss), Edge(self._core, 0), torch.ones_like(loss))
        weights = slopes.sum(axis, dtype=self._dtype).reshape(self._samples, -1, 1) * -weight
        del slopes
        logs = saved(self._core, "result").movedim(axis, -1).to(self._dtype)
        return logs.exp().reshape(self._samples, weights.shape[1], -1), _root_of(weights)

    def _shaped(self, column: Tensor) -> Tensor:
        shape, axis = shape_of(self.edge), self._axis()
        return column.reshape(*shape[:axis], *shape[axis + 1 :], -1).movedim(-1, axis)


class _Diagonal(Root):
    def count(self, is_square: bool) -> int:
        return shape_of(self.edge).numel() // self._samples

    def exact(self, weight: float, is_square: bool) -> Iterator[tuple[int, Tensor]]:
        roots = self._roots(weight)
        for index in range(roots.shape[1]):
            column = torch.zeros_like(roots)
            column[:, index] = roots[:, index]
            yield index, column.view(shape_of(self.edge))

    def sampled(self, weight: float, draws: "Draws") -> Iterator[Tensor]:
        roots = self._roots(weight / draws.count)
        # Signs have the variance of a normal number, and the least noise.
        for uniform in draws.each(len(roots), roots.shape[1], roots.device):
            yield torch.where(uniform < 0.5, roots, -roots).view(shape_of(self.edge))

    def _roots(self, weight: float) -> Tensor:
        loss = self._evaluation.loss
        (first,) = pull([loss], [self.edge], [torch.ones_like(loss)], differentiable=True)
        assert first is not None
        second = probes.pull_one(edge_of(first), self.edge, torch.ones_like(first))
        return _root_of(second.to(self._dtype).reshape(self._samples, -1) * weight)


class Draws:
    """Uniform numbers that depend on a seed and a sample's index, and not on how it was sliced."""

    def __init__(self, seed: int, count: int, start: int) -> None:
        self._seed, self.count, self._start = seed, count, start

    def each(self, samples: int, width: int, device: torch.device) -> Iterator[Tensor]:
        rows = _mixed(torch.arange(self._start, self._start + samples, device=device) + self._seed)
        for draw in range(self.count):
            places = torch.arange(draw * width, (draw + 1) * width, device=device)
            bits = _mixed(rows[:, None] + places * -0x61C8864680B583EB)
            yield ((bits >> 8 & 2**23 - 1) + 0.5) / 2**23


def root_of(evaluation: Evaluation, samples: int) -> Root | None:
    """None if the loss is not one of the three, with only linear ops around it."""
    last = edge_of(evaluation.loss)
    if len(evaluation.inlets) != 1 or last in evaluation.inlets:
        return None
    curved = [n for n in in_order([last.node], frozenset(evaluation.inlets)) if not is_linear(n)]
    if len(curved) != 1 or kind_of(core := curved[0]) not in kinds.LOSS_CORES:
        return None
    edge, *others = filter(None, operands_of(core))
    if others or (kind_of(core) == "LogSoftmax" and not shape_of(edge)):
        return None
    if kind_of(core) != "LogSoftmax":
        return _Diagonal(evaluation, core, edge, samples)
    is_over_samples = signed_dim(saved(core, "dim"), len(shape_of(edge))) == 0 and samples > 1
    return None if is_over_samples else _CrossEntropy(evaluation, core, edge, samples)


def _root_of(weights: Tensor) -> Tensor:
    if weights.min() < 0:
        raise CurvatureError(
            "The loss has a negative weight, so its Hessian has no square root. Use its negative."
        )
    return weights.sqrt_()


def _square(p: Tensor, index: int) -> Tensor:
    """√p_c (e_c - p)"""
    column = -p
    column[:, index] += 1
    return column.mul_(p[:, index, None].sqrt())


def _triangular(p: Tensor, index: int) -> Tensor:
    """A column of the Cholesky factor of diag p - p pᵀ. Its last one is zero."""
    own, later = p[:, index, None], p[:, index + 1 :]
    tail = later.sum(1, keepdim=True).clamp_min(torch.finfo(p.dtype).tiny)
    column = torch.cat([torch.zeros_like(p[:, :index]), torch.ones_like(own), -later / tail], 1)
    return column.mul_((own / (own + tail) * tail).sqrt())


def _mixed(bits: Tensor) -> Tensor:
    """SplitMix64's finaliser, in signed integers."""
    bits = (bits ^ bits >> 30 & 2**34 - 1) * -0x40A7B892E31B1A47
    bits = (bits ^ bits >> 27 & 2**37 - 1) * -0x6B2FB644ECCEEE15
    return bits ^ bits >> 31 & 2**33 - 1
