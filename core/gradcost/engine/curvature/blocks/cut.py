"""A block cut by the rows of its parameter. What lay between the groups of rows is dropped."""

from collections.abc import Iterator

import torch
from torch import Tensor

from gradcost.engine.curvature.blocks.base import Block
from gradcost.engine.curvature.blocks.operator import rows_by_products
from gradcost.engine.curvature.blocks.solvers import Limits


class Cut(Block):
    def __init__(self, whole: Block, count: int) -> None:
        """Groups of ceil(rows / count) rows. The last may be shorter, and there may be fewer."""
        super().__init__(whole.subject)
        length = whole.subject.shape[0]
        step = -(-length // count)
        self._whole = whole
        self.groups = [slice(at, min(at + step, length)) for at in range(0, length, step)]
        self.form = whole.form

    def times(self, v: Tensor) -> Tensor:
        return torch.cat([self._whole.rows(rows).times(v[rows]) for rows in self.groups])

    def inverse_times(self, g: Tensor, damping: float) -> Tensor | None:
        solution = torch.zeros_like(g)
        for rows in (rows for rows in self.groups if g[rows].any()):
            if (part := self._whole.rows(rows).inverse_times(g[rows], damping)) is None:
                return None
            solution[rows] = part
        return solution

    def descent(self, g: Tensor, damping: float, limits: Limits) -> Tensor:
        solution = torch.empty_like(g)
        for rows in self.groups:
            solution[rows] = self._whole.rows(rows).descent(g[rows], damping, limits)
        return solution

    def matrix(self) -> Tensor:
        matrix = self._whole.matrix()
        width = self.subject.shape[1:].numel()
        for rows in self.groups:
            start, stop = rows.start * width, rows.stop * width
            matrix[start:stop, :start] = matrix[start:stop, stop:] = 0
        return matrix

    def rows(self, rows: slice) -> Block:
        return rows_by_products(self, rows)

    def tensors(self) -> Iterator[Tensor]:
        return self._whole.tensors()
