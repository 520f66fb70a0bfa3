"""The block of a Linear layer's weight: H ⊗ A, which maps V to H V A.

A is a mean of outer products of the layer's inputs. While there are no more of them than they have
entries, A is kept as those inputs: a root R with A = Rᵀ R.
"""

from collections.abc import Callable, Iterator
from functools import partial
from math import sqrt

import torch
from torch import Tensor

from gradcost.engine.curvature.blocks.base import Block, Subject
from gradcost.engine.curvature.blocks.dense import Dense
from gradcost.engine.curvature.blocks.operator import rows_by_products
from gradcost.engine.curvature.blocks.solvers import Limits, Outcome, conjugate_gradients
from gradcost.engine.curvature.blocks.symmetric import (
    cholesky_solve,
    eigen,
    is_regular,
    require_finite,
)

_SMALL_FACTOR = 64
_MOST_FACTORED = 2048
_ROWS_AN_ITERATION = 8


class Kronecker(Block):
    form = "kronecker"

    def __init__(
        self, subject: Subject, outer: Tensor, inner: Tensor, *, is_root: bool, is_transposed: bool
    ) -> None:
        """`inner` is R if `is_root`, or else A. A transposed weight is [in, out], as in `x @ w`."""
        super().__init__(subject)
        self._outer, self._inner = outer, inner
        self._is_root, self._is_transposed = is_root, is_transposed

    def times(self, v: Tensor) -> Tensor:
        outer, inner, v = self._outer, self._inner, self._upright(v)
        return self._upright(outer @ (v @ inner.T) @ inner if self._is_root else outer @ v @ inner)

    def inverse_times(self, g: Tensor, damping: float) -> Tensor | None:
        return self._by_eigenvectors(g, damping, only_positive=False)

    def descent(self, g: Tensor, damping: float, limits: Limits) -> Tensor:
        if self._is_root and len(self._inner) == 1 and damping > 0:
            (a,), g = self._inner, self._upright(g)
            length = float(a @ a)
            change = rank_one_change(self.subject, self._outer, g @ a, length, damping, limits)
            return self._upright((g / damping).addr_(change, a))
        if limits.is_loose and (direction := self._by_factors(g, damping)) is not None:
            return direction
        return quickest(
            lambda: self._by_eigenvectors(g, damping, only_positive=True),
            partial(conjugate_gradients, self.times, g, damping),
            max(len(self._outer), len(self._inner)),
            limits,
        )

    def matrix(self) -> Tensor:
        inner = self._inner.T @ self._inner if self._is_root else self._inner
        first, second = (inner, self._outer) if self._is_transposed else (self._outer, inner)
        return torch.kron(first.contiguous(), second.contiguous())

    def rows(self, rows: slice) -> Block:
        if self._is_transposed:
            return rows_by_products(self, rows)
        subject, outer = self.subject.rows(rows), self._outer[rows, rows]
        return Kronecker(subject, outer, self._inner, is_root=self._is_root, is_transposed=False)

    def tensors(self) -> Iterator[Tensor]:
        yield from (self._outer, self._inner)

    def _upright(self, matrix: Tensor) -> Tensor:
        return matrix.T if self._is_transposed else matrix

    def _by_factors(self, g: Tensor, damping: float) -> Tensor | None:
        """Damp H and A each by itself (Martens and Grosse 2015, section 6.3)."""
        outer, inner, name = self._outer, self._inner, self.subject.name
        if max(len(outer), inner.shape[1]) > _MOST_FACTORED:
            return None
        inner = inner.T @ inner if self._is_root else inner
        sizes = [float(factor.diagonal().mean()) for factor in (outer, inner)]
        if not min(sizes) > 0:
            return None
        share = sqrt(damping / (sizes[0] * sizes[1]))
        half = cholesky_solve(outer, 1, share * sizes[0], self._upright(g), name)
        whole = None if half is None else cholesky_solve(inner, 1, share * sizes[1], half.T, name)
        return None if whole is None else self._upright(whole.T)

    def _by_eigenvectors(self, g: Tensor, damping: float, only_positive: bool) -> Tensor | None:
        g = self._upright(g)
        outer_values, outer_vectors = eigen(self._outer, self.subject.name)
        if self._is_root:
            require_finite(self._inner, self.subject.name)
            _, roots, rows = torch.linalg.svd(self._inner, full_matrices=False)
            inner_values, inner_vectors = roots.square(), rows.T
        else:
            inner_values, inner_vectors = eigen(self._inner, self.subject.name)
        values = torch.outer(outer_values, inner_values).add_(damping)
        # Across the rows of R, the block is zero.
        has_rest = len(inner_values) < g.shape[1]
        spectrum = torch.cat([values.view(-1), values.new_full([int(has_rest)], damping)])
        if not is_regular(spectrum) or (only_positive and spectrum.min() < 0):
            return None
        inside = g @ inner_vectors
        solved = outer_vectors @ (outer_vectors.T @ inside).div_(values)
        if not has_rest:
            return self._upright(solved @ inner_vectors.T)
        rest = (g - inside @ inner_vectors.T).div_(damping)
        return self._upright(rest.addmm_(solved, inner_vectors.T))


def rank_one_change(
    subject: Subject, outer: Tensor, along: Tensor, length: float, damping: float, limits: Limits
) -> Tensor:
    """For A = a aᵀ the direction is Γ / damping + w aᵀ. This is w, from Γ a and |a|²."""
    if length == 0:
        return torch.zeros_like(along)
    along = along / length
    small = Dense(subject._replace(shape=along.shape), outer, length)
    return small.descent(along, damping, limits).sub_(along, alpha=1 / damping)


def quickest(
    decompose: Callable[[], Tensor | None],
    iterate: Callable[[Limits], Outcome],
    side: int,
    limits: Limits,
) -> Tensor:
    """Iterate for as long as decomposing factors of this side would take, and then decompose."""
    if side > _SMALL_FACTOR:
        iterations = min(limits.iterations, side // _ROWS_AN_ITERATION)
        solution, is_final = iterate(limits._replace(iterations=iterations))
        if is_final:
            return solution
    direct = decompose()
    return iterate(limits).solution if direct is None else direct
