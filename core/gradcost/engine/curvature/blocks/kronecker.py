"""The block of a Linear layer's weight: H ⊗ A, which maps V to H V A.

A is a mean of outer products of the layer's inputs. While there are no more of them than they have
entries, A is kept as those inputs: a root R with A = Rᵀ R.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gradcost.engine.curvature.blocks.base import Block, Subject
from gradcost.engine.curvature.blocks.dense import Dense
from gradcost.engine.curvature.blocks.operator import rows_by_products
from gradcost.engine.curvature.blocks.solvers import Limits, conjugate_gradients
from gradcost.engine.curvature.blocks.symmetric import eigen, is_regular

# Up to this side, decomposing both factors is quicker than iterating.
_SMALL_FACTOR = 64


@dataclass(frozen=True, kw_only=True)
class Factors:
    outer: Tensor
    # R if `is_root`, and otherwise A.
    inner: Tensor
    is_root: bool
    # The weight is [in, out], as in `x @ weight`.
    is_transposed: bool = False
    # C, where the gradient is known to be Cᵀ R. A Newton step then stays in the span of R's rows.
    coefficients: Tensor | None = None


class Kronecker(Block):
    form = "kronecker"

    def __init__(self, subject: Subject, factors: Factors) -> None:
        super().__init__(subject)
        self._factors = factors

    def times(self, v: Tensor) -> Tensor:
        outer, inner, v = self._factors.outer, self._factors.inner, self._upright(v)
        return self._upright(
            outer @ (v @ inner.T) @ inner if self._factors.is_root else outer @ v @ inner
        )

    def inverse_times(self, g: Tensor, damping: float) -> Tensor | None:
        return self._by_eigenvectors(g, damping, only_positive=False)

    def descent(self, g: Tensor, damping: float, limits: Limits) -> Tensor:
        factors = self._factors
        if factors.is_root and len(factors.inner) == 1 and damping > 0:
            return self._upright(self._along_one_input(self._upright(g), damping, limits))
        iterated = None
        if max(len(factors.outer), len(factors.inner)) > _SMALL_FACTOR:
            iterated, is_final = self._iterated(g, damping, limits)
            if is_final:
                return iterated
        if (direct := self._by_eigenvectors(g, damping, only_positive=True)) is not None:
            return direct
        return self._iterated(g, damping, limits)[0] if iterated is None else iterated

    def matrix(self) -> Tensor:
        factors = self._factors
        inner = factors.inner.T @ factors.inner if factors.is_root else factors.inner
        first, second = (inner, factors.outer) if factors.is_transposed else (factors.outer, inner)
        return torch.kron(first.contiguous(), second.contiguous())

    def rows(self, rows: slice) -> Block:
        factors = self._factors
        if factors.is_transposed:
            return rows_by_products(self, rows)
        coefficients = None if factors.coefficients is None else factors.coefficients[:, rows]
        cut = replace(factors, outer=factors.outer[rows, rows], coefficients=coefficients)
        return Kronecker(self.subject.rows(rows), cut)

    def tensors(self) -> Iterator[Tensor]:
        yield from (self._factors.outer, self._factors.inner)

    def _upright(self, matrix: Tensor) -> Tensor:
        return matrix.T if self._factors.is_transposed else matrix

    def _along_one_input(self, g: Tensor, damping: float, limits: Limits) -> Tensor:
        """A = a aᵀ. Along a, this is a system of H's size. Across it, there is only the damping."""
        (a,) = self._factors.inner
        if (length := float(a @ a)) == 0:
            return g / damping
        along = (g @ a).div_(length)
        small = Dense(self.subject._replace(shape=along.shape), self._factors.outer, length)
        change = small.descent(along, damping, limits).sub_(along, alpha=1 / damping)
        return torch.addr(g, change, a, beta=1 / damping)

    def _iterated(self, g: Tensor, damping: float, limits: Limits) -> tuple[Tensor, bool]:
        factors = self._factors
        if factors.coefficients is None:
            return conjugate_gradients(self.times, g, damping, limits)
        # The same iterates, as coefficients of R's rows: vectors of [out, N] in place of [out, in].
        gram = factors.inner @ factors.inner.T
        solution, is_final = conjugate_gradients(
            lambda c: c @ factors.outer, factors.coefficients, damping, limits, gram.matmul
        )
        return self._upright(solution.T @ factors.inner), is_final

    def _by_eigenvectors(self, g: Tensor, damping: float, only_positive: bool) -> Tensor | None:
        factors, g = self._factors, self._upright(g)
        outer_values, outer_vectors = eigen(factors.outer, self.subject.name)
        if factors.is_root:
            _, roots, rows = torch.linalg.svd(factors.inner, full_matrices=False)
            inner_values, inner_vectors = roots.square(), rows.T
        else:
            inner_values, inner_vectors = eigen(factors.inner, self.subject.name)
        values = torch.outer(outer_values, inner_values).add_(damping)
        # Across the rows of R, the block is zero.
        has_rest = len(inner_values) < g.shape[1]
        spectrum = torch.cat([values.view(-1), values.new_full([has_rest + 0], damping)])
        if not is_regular(spectrum) or (only_positive and spectrum.min() < 0):
            return None
        inside = g @ inner_vectors
        solved = outer_vectors @ (outer_vectors.T @ inside).div_(values)
        if not has_rest:
            return self._upright(solved @ inner_vectors.T)
        rest = (g - inside @ inner_vectors.T).div_(damping)
        return self._upright(rest.addmm_(solved, inner_vectors.T))
