"""The Newton step of a Linear layer's weight, without its gradient or its direction as a matrix.

The gradient is Gᵀ X, with a row of G and of X for each sample, and A is made of the rows of X too.
So the direction is Cᵀ X for some C of G's size. Solving for C is less work, and the update then
takes the one product that the gradient would have taken.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from gradcost.engine.curvature.blocks.base import Subject
from gradcost.engine.curvature.blocks.kronecker import quickest, rank_one_change
from gradcost.engine.curvature.blocks.solvers import Limits, conjugate_gradients
from gradcost.engine.curvature.blocks.symmetric import eigen, is_regular


class Product(NamedTuple):
    """The matrix `left @ right`."""

    left: Tensor
    right: Tensor


@dataclass(frozen=True, kw_only=True)
class Span:
    subject: Subject
    # H, G and X
    outer: Tensor
    slopes: Tensor
    inputs: Tensor
    is_averaged: bool

    def gradient(self) -> Tensor:
        return self.slopes.T @ self.inputs

    def descent(self, groups: list[slice], damping: float, limits: Limits) -> Product:
        """As `Block.descent` for each group of rows. The damping is above zero."""
        if self.is_averaged:
            mean = self.inputs.mean(0)
            length, reach = float(mean @ mean), self.inputs @ mean
            parts = [self._averaged(rows, length, reach, damping, limits) for rows in groups]
        else:
            gram = (self.inputs @ self.inputs.T).div_(len(self.inputs))
            parts = [self._each(rows, gram, damping, limits) for rows in groups]
        return Product((parts[0] if len(parts) == 1 else torch.cat(parts, 1)).T, self.inputs)

    def _averaged(
        self, rows: slice, length: float, reach: Tensor, damping: float, limits: Limits
    ) -> Tensor:
        """The mean input has an even share of each row of X."""
        slopes, outer = self.slopes[:, rows], self.outer[rows, rows]
        change = rank_one_change(self.subject, outer, reach @ slopes, length, damping, limits)
        return torch.add(change.div_(len(slopes)), slopes, alpha=1 / damping)

    def _each(self, rows: slice, gram: Tensor, damping: float, limits: Limits) -> Tensor:
        """K C H + damping · C = G. In K's inner product, CG takes the steps of the large system."""
        slopes, outer = self.slopes[:, rows].contiguous(), self.outer[rows, rows]

        def decompose() -> Tensor | None:
            (lefts, left), (rights, right) = (eigen(m, self.subject.name) for m in (gram, outer))
            values = torch.outer(lefts.relu(), rights).add_(damping)
            if values.min() <= 0 or not is_regular(values):
                return None
            return left @ (left.T @ slopes @ right).div_(values) @ right.T

        return quickest(
            decompose,
            partial(conjugate_gradients, lambda c: c @ outer, slopes, damping, metric=gram.mm),
            max(len(outer), len(gram)),
            limits,
        )
