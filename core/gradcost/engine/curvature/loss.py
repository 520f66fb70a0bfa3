"""The Hessian of the loss in the model's outputs."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, Protocol

import torch
from torch import Tensor

from gradcost.engine.curvature.graph import private, probes
from gradcost.engine.curvature.graph.network import Edge, edge_of, operands_of, pull
from gradcost.engine.curvature.graph.private import kind_of, saved, shape_of
from gradcost.errors import CurvatureError

# A matrix, or a function of the output and the target that gives one.
OutputHessian = Tensor | Callable[[Any, Any], Tensor]


class LossHessian(Protocol):
    is_supplied: bool

    def is_by_sample(self, samples: int) -> bool:
        """Whether the loss is a sum over the samples, so that each has a Q_n of its own."""

    def multiply(self, tangents: list[Tensor]) -> list[Tensor]:
        """Q u, with one tensor for each output."""

    def summed(self, samples: int, dtype: torch.dtype) -> Tensor:
        """Σ_n Q_n over a single output, as a new tensor."""


class AutogradHessian:
    """Of any loss. The sums for cross-entropy and squared error have closed forms."""

    is_supplied = False

    def __init__(self, loss: Tensor, outputs: list[Edge]) -> None:
        self._loss, self._outputs = loss, outputs

    def multiply(self, tangents: list[Tensor]) -> list[Tensor]:
        curved = {i: s for i, s in enumerate(self._slopes) if s is not None and s.requires_grad}
        if not curved:
            return [torch.zeros_like(tangent) for tangent in tangents]
        found = pull(list(curved.values()), self._outputs, [tangents[i] for i in curved])
        return [
            torch.zeros_like(t) if f is None else f for f, t in zip(found, tangents, strict=True)
        ]

    def is_by_sample(self, samples: int) -> bool:
        if self._closed_form(samples):
            return True
        vector = probes.noise(self._outputs[0], self._loss.device)
        return probes.keeps_apart(partial(self._by_rows, samples), vector, samples)

    def summed(self, samples: int, dtype: torch.dtype) -> Tensor:
        last, shape = edge_of(self._loss).node, shape_of(self._outputs[0])
        first, kind = (operands_of(last) or [None])[0], self._closed_form(samples)
        if kind == "MseLoss":
            scale = 1 / shape.numel() if private.is_mean(last) else 1
            identity = torch.eye(shape.numel() // samples, dtype=dtype, device=self._loss.device)
            return identity.mul_(2 * scale * samples)
        if kind == "NllLoss" and first:
            (slopes, *_) = private.partials(last, [torch.ones_like(self._loss)])
            assert slopes is not None
            probabilities = saved(first.node, "result").to(dtype).exp()
            return _cross_entropy(probabilities, -slopes.to(dtype).sum(1, keepdim=True))
        return self._summed_by_columns(samples, dtype)

    @cached_property
    def _slopes(self) -> tuple[Tensor | None, ...]:
        return pull([self._loss], self._outputs, [torch.ones_like(self._loss)], True)

    def _closed_form(self, samples: int) -> str | None:
        (output,), last = self._outputs, edge_of(self._loss).node
        kind, (first, *others) = kind_of(last), operands_of(last) or [None]
        if kind == "MseLoss" and first == output and not any(others):
            return kind
        if kind == "NllLoss" and first and _is_log_softmax_of(first.node, output, samples):
            return kind
        return None

    def _by_rows(self, samples: int, tangent: Tensor) -> Tensor:
        return self.multiply([tangent.reshape(shape_of(self._outputs[0]))])[0].reshape(samples, -1)

    def _summed_by_columns(self, samples: int, dtype: torch.dtype) -> Tensor:
        (output,) = self._outputs
        like = self._loss.new_empty(0, dtype=private.dtype_of(output))
        size = shape_of(output).numel() // samples
        matrix = like.new_empty(size, size, dtype=dtype)
        for index, unit in enumerate(probes.units(like, samples, size)):
            matrix[index] = self._by_rows(samples, unit).sum(0, dtype=dtype)
        return matrix


class SuppliedHessian:
    """The user's: a matrix for each sample, or their sum, of which each has an even share."""

    is_supplied = True

    def __init__(self, matrix: object, outputs: list[Edge], samples: int) -> None:
        if len(outputs) != 1:
            raise CurvatureError(
                f"output_hessian is for a model with one output, but this has {len(outputs)}. "
                "Leave it out, and the loss's own Hessian is used."
            )
        size = shape_of(outputs[0]).numel() // samples
        shapes = [(size, size), (samples, size, size)]
        if not isinstance(matrix, Tensor) or matrix.shape not in shapes:
            found = tuple(matrix.shape) if isinstance(matrix, Tensor) else type(matrix).__name__
            raise CurvatureError(
                f"output_hessian should have the shape {shapes[0]}, summed over the samples, or "
                f"{shapes[1]}, one for each, but is {found}."
            )
        self._matrix, self._samples = matrix.detach(), samples
        if (self._matrix - self._matrix.mT).abs().max() > 1e-3 * self._matrix.abs().max():
            raise CurvatureError("output_hessian is not symmetric. Pass (H + H.mT) / 2.")

    def is_by_sample(self, samples: int) -> bool:
        return True

    def multiply(self, tangents: list[Tensor]) -> list[Tensor]:
        (tangent,) = tangents
        product = tangent.reshape(self._samples, 1, -1) @ self._matrix.to(tangent)
        shares = 1 if self._matrix.dim() == 3 else self._samples
        return [product.div_(shares).reshape(tangent.shape)]

    def summed(self, samples: int, dtype: torch.dtype) -> Tensor:
        matrix = self._matrix.to(dtype, copy=True)
        return matrix.sum(0) if matrix.dim() == 3 else matrix


def _is_log_softmax_of(node: private.Node, output: Edge, samples: int) -> bool:
    shape = shape_of(output)
    is_over_output = kind_of(node) == "LogSoftmax" and operands_of(node) == [output]
    is_table = len(shape) == 2 and shape[0] == samples
    return is_over_output and is_table and private.signed_dim(saved(node, "dim"), 2) == 1


def _cross_entropy(probabilities: Tensor, weights: Tensor) -> Tensor:
    """Σ_n s_n (diag p_n - p_n p_nᵀ)"""
    matrix = (probabilities * -weights).T @ probabilities
    # Each row sums to zero. p - p² would cancel to noise, of either sign, for a confident sample.
    diagonal = matrix.diagonal().zero_()
    diagonal.copy_(-matrix.sum(1))
    return matrix
