"""The forms in which the recursion keeps H, the curvature in one sample's outputs of a layer.

A matrix has (outputs)² entries. But H starts with the rank of the loss's Hessian, and Xᵀ H X has
no higher one, so a few rows hold it until a layer adds curvature of its own. After that it is kept
as the layers themselves: a product goes forward through them, and back.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from gradcost.engine.curvature.pace import paced

# Temporaries are cut to about so many entries, so that only the matrices count in a prediction.
TILE = 2**22

# Each row is one vector.
RowMap = Callable[[Tensor], Tensor]


class Jacobian(NamedTuple):
    """⟨X⟩, a layer's mean Jacobian, by its products."""

    inputs: int
    push: RowMap
    pull: RowMap
    tensors: Callable[[], Iterable[Tensor]]
    # The most entries that one row takes on the way.
    width: int
    # The layer's own curvature in its input.
    own: RowMap | None = None
    # Whether each row takes a pass of the whole batch through the graph.
    is_by_passes: bool = False


class Hessian(ABC):
    is_by_passes = False

    def __init__(self, size: int, like: Tensor) -> None:
        self.size = self.width = size
        self.dtype, self.device = like.dtype, like.device

    @abstractmethod
    def times(self, rows: Tensor) -> Tensor:
        """In the dtype of the rows."""

    @abstractmethod
    def tensors(self) -> Iterator[Tensor]: ...

    def to(self, dtype: torch.dtype) -> "Hessian":
        return self

    def behind(self, jacobian: Jacobian) -> "Hessian":
        """Xᵀ H X and the layer's own curvature, by products. It computes nothing yet."""
        return Products(self, [jacobian])

    def through(self, jacobian: Jacobian) -> "Hessian":
        """The same for a layer without curvature of its own. A factor stays one."""
        return self.behind(jacobian)

    def dense(self) -> Tensor:
        matrix = torch.empty(self.size, self.size, dtype=self.dtype, device=self.device)
        parts = matrix.split(1 if self.is_by_passes else rows_in_a_tile(self.width))
        start = 0
        for part in paced(parts, len(parts), f"parts of a matrix of {self.size:,} rows"):
            part.zero_().diagonal(start).fill_(1)
            part.copy_(self.times(part))
            start += len(part)
        return matrix


class Matrix(Hessian):
    def __init__(self, matrix: Tensor) -> None:
        super().__init__(len(matrix), matrix)
        self._matrix = matrix

    def times(self, rows: Tensor) -> Tensor:
        return (rows.to(self.dtype) @ self._matrix).to(rows.dtype)

    def to(self, dtype: torch.dtype) -> Hessian:
        return Matrix(self._matrix.to(dtype))

    def dense(self) -> Tensor:
        return self._matrix

    def tensors(self) -> Iterator[Tensor]:
        yield self._matrix


class Factor(Hessian):
    """Vᵀ C V. The core C may be indefinite, so it has no root that could be taken into V."""

    def __init__(self, core: Tensor, rows: Tensor) -> None:
        super().__init__(rows.shape[1], rows)
        self._core, self._rows = core, rows

    @classmethod
    def of(cls, matrix: Tensor) -> "Factor":
        return cls(matrix, torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device))

    def times(self, rows: Tensor) -> Tensor:
        return (rows.to(self.dtype) @ self._rows.T @ self._core @ self._rows).to(rows.dtype)

    def through(self, jacobian: Jacobian) -> Hessian:
        assert jacobian.own is None
        count = 1 if jacobian.is_by_passes else rows_in_a_tile(jacobian.width)
        return Factor(self._core, in_tiles(self._rows, jacobian.pull, jacobian.inputs, count))

    def dense(self) -> Tensor:
        return self._rows.T @ (self._core @ self._rows)

    def tensors(self) -> Iterator[Tensor]:
        yield from (self._core, self._rows)


class OfLoss(Hessian):
    """Σ_n Q_n, by products with the Hessian of the whole loss."""

    is_by_passes = True

    def __init__(
        self, size: int, like: Tensor, times: RowMap, tensors: Callable[[], Iterable[Tensor]]
    ) -> None:
        super().__init__(size, like)
        self._times, self._tensors = times, tensors

    def times(self, rows: Tensor) -> Tensor:
        return self._times(rows)

    def tensors(self) -> Iterator[Tensor]:
        yield from self._tensors()


class Products(Hessian):
    """`last` is H behind the layers, of which the first is the nearest."""

    def __init__(self, last: Hessian, layers: list[Jacobian]) -> None:
        self.size, self.dtype, self.device = layers[0].inputs, last.dtype, last.device
        self._last, self._layers = last, layers
        self.is_by_passes = last.is_by_passes or any(layer.is_by_passes for layer in layers)
        waiting = sum(layer.inputs for layer in layers if layer.own)
        self.width = waiting + max(last.width, *(layer.width for layer in layers))

    def times(self, rows: Tensor) -> Tensor:
        given, rows = rows.dtype, rows.to(self.dtype)
        owns = []
        for layer in self._layers:
            owns.append(layer.own(rows) if layer.own else None)
            rows = layer.push(rows)
        rows = self._last.times(rows)
        for layer in reversed(self._layers):
            own, rows = owns.pop(), layer.pull(rows)
            rows = rows if own is None else own.add_(rows)
        return rows.to(given)

    def behind(self, jacobian: Jacobian) -> Hessian:
        return Products(self._last, [jacobian, *self._layers])

    def tensors(self) -> Iterator[Tensor]:
        yield from self._last.tensors()
        for layer in self._layers:
            yield from layer.tensors()


def rows_in_a_tile(*sizes: int) -> int:
    return max(1, TILE // max(sizes))


def in_tiles(matrix: Tensor, times: RowMap, size: int, rows: int) -> Tensor:
    """`times` of at most so many rows at once. It gives `size` columns."""
    if len(matrix) <= rows:
        return times(matrix).to(matrix.dtype)
    product = matrix.new_empty(len(matrix), size)
    parts = list(zip(matrix.split(rows), product.split(rows), strict=True))
    for part, into in paced(parts, len(parts), f"parts of a matrix of {len(matrix):,} rows"):
        into.copy_(times(part))
    return product


def both_sides(matrix: Tensor, times: RowMap, size: int, rows: int) -> Tensor:
    """Xᵀ H X, where `times` multiplies rows by X. It is symmetric, and row-major this way round."""
    return in_tiles(in_tiles(matrix, times, size, rows).T, times, size, rows)


def row_by_row(times: Callable[[Tensor], Tensor]) -> RowMap:
    return lambda rows: torch.stack([times(row) for row in rows])
