"""A block that is kept as its matrix, as that of a bias is."""

from collections.abc import Iterator

import torch
from torch import Tensor

from gradcost.engine.curvature.blocks.base import Block, Subject
from gradcost.engine.curvature.blocks.solvers import Limits, conjugate_gradients
from gradcost.engine.curvature.blocks.symmetric import cholesky_solve, eigen, is_regular

# Factoring a matrix takes about as long as one product with it for each so many of its rows.
_ROWS_A_PRODUCT = 32


class Dense(Block):
    form = "dense"

    def __init__(self, subject: Subject, matrix: Tensor, scale: float = 1.0) -> None:
        super().__init__(subject)
        self._matrix, self._scale = matrix, scale

    def times(self, v: Tensor) -> Tensor:
        flat = v.flatten()
        product = torch.addmv(flat, self._matrix, flat, beta=0, alpha=self._scale)
        return product if v.dim() == 1 else product.view(v.shape)

    def inverse_times(self, g: Tensor, damping: float) -> Tensor | None:
        if (solution := self._if_positive(g, damping)) is not None:
            return solution
        values, vectors = eigen(self._matrix, self.subject.name)
        values = values * self._scale + damping
        if not is_regular(values):
            return None
        return (vectors @ (g.reshape(-1) @ vectors / values)).view(g.shape)

    def descent(self, g: Tensor, damping: float, limits: Limits) -> Tensor:
        """To rounding wherever the damped block is positive definite, whatever the limits."""
        if (iterations := self.size // _ROWS_A_PRODUCT) >= 8 and damping > 0:
            # Where the damping dominates, a few products get as far as factoring does.
            to_rounding = Limits(4 * torch.finfo(g.dtype).eps, iterations)
            solution, is_final = conjugate_gradients(self.times, g, damping, to_rounding)
            if is_final:
                return solution
        if (direct := self._if_positive(g, damping)) is not None:
            return direct
        return conjugate_gradients(self.times, g, damping, limits).solution

    def matrix(self) -> Tensor:
        return self._matrix * self._scale

    def rows(self, rows: slice) -> Block:
        return Dense(self.subject.rows(rows), self._matrix[rows, rows], self._scale)

    def tensors(self) -> Iterator[Tensor]:
        yield self._matrix

    def _if_positive(self, g: Tensor, damping: float) -> Tensor | None:
        flat = cholesky_solve(self._matrix, self._scale, damping, g.reshape(-1), self.subject.name)
        return None if flat is None else flat.reshape(g.shape)
