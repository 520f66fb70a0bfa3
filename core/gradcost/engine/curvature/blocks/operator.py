"""A block that is known by its products alone."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from gradcost.engine.curvature.blocks.base import Block, Form, Subject
from gradcost.engine.curvature.blocks.dense import Dense
from gradcost.engine.curvature.blocks.solvers import Limits, LinearMap, conjugate_gradients, minres
from gradcost.engine.curvature.pace import paced

# Up to this size, a solve that iterating does not finish is done on the matrix.
_MOST_FORMED = 2048
_MOST_ITERATIONS = 2000


class Operator(Block):
    form: Form = "operator"

    def __init__(
        self, subject: Subject, times: LinearMap, tensors: Callable[[], Iterable[Tensor]]
    ) -> None:
        super().__init__(subject)
        self._times, self._tensors = times, tensors

    def times(self, v: Tensor) -> Tensor:
        return self._times(v)

    def inverse_times(self, g: Tensor, damping: float) -> Tensor | None:
        eps = torch.finfo(g.dtype).eps
        is_small = self.size <= _MOST_FORMED
        limits = Limits(4 * eps, self.size if is_small else _MOST_ITERATIONS)
        solution = minres(self.times, g, damping, limits)
        # The method's own estimate goes on falling when the true residual no longer does.
        scale = g.abs().max()
        residual = self.times(solution).add_(solution, alpha=damping).sub_(g)
        share = (residual / scale).norm() / (g / scale).norm()
        if share <= (eps**0.75 if is_small else eps**0.5):
            return solution
        return self.formed().inverse_times(g, damping) if is_small else None

    def descent(self, g: Tensor, damping: float, limits: Limits) -> Tensor:
        if self.size <= limits.iterations:
            # Forming it takes no more products than iterating may.
            return self.formed().descent(g, damping, limits)
        return conjugate_gradients(self.times, g, damping, limits).solution

    def formed(self) -> Dense:
        return Dense(self.subject, self.dense())

    def matrix(self) -> Tensor:
        matrix = self.subject.zeros(self.size, self.size)
        rows = paced(matrix, self.size, f"products with the block of {self.subject.name}")
        for index, row in enumerate(rows):
            row[index] = 1
            row.copy_(self.times(row.view(self.subject.shape)).reshape(-1))
        return matrix

    def rows(self, rows: slice) -> Block:
        return rows_by_products(self, rows)

    def tensors(self) -> Iterator[Tensor]:
        yield from self._tensors()


class Zero(Operator):
    """Of a parameter that the loss does not depend on."""

    form = "zero"

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject, torch.zeros_like, tuple)


def rows_by_products(block: Block, rows: slice) -> Operator:
    def times(v: Tensor) -> Tensor:
        whole = v.new_zeros(block.subject.shape)
        whole[rows] = v
        return block.times(whole)[rows].clone()

    return Operator(block.subject.rows(rows), times, block.tensors)
