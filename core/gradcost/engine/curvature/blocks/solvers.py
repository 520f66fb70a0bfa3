"""Solve (B + damping I) x = b, where B is known by its products alone."""

from collections.abc import Callable
from math import ceil, hypot, isfinite, log, nan, sqrt
from typing import NamedTuple

import torch
from torch import Tensor

from gradcost.engine.curvature.pace import open_ended

LinearMap = Callable[[Tensor], Tensor]


class Limits(NamedTuple):
    # On the norm of the residual, as a share of that of b.
    tolerance: float
    iterations: int
    # Whether a block may damp itself a little differently, where that makes its solve much cheaper.
    is_loose: bool = False


class Outcome(NamedTuple):
    solution: Tensor
    # False if the iterations ran out first.
    is_final: bool


def conjugate_gradients(
    times: LinearMap, b: Tensor, damping: float, limits: Limits, metric: LinearMap | None = None
) -> Outcome:
    """Truncated CG (Nocedal and Wright, algorithm 7.1): <x, b> is positive wherever it stops.

    With a `metric` M, inner products are <x, M y>, and B p is `times(M p)`.
    """
    # Of unit size, so that the squares below neither underflow nor overflow.
    scale = float(b.abs().max())
    x = torch.zeros_like(b)
    if scale == 0:
        return Outcome(x, True)
    residual = b / scale
    measured = metric(residual) if metric else residual
    size = _dot(residual, measured)
    goal = max(limits.tolerance, torch.finfo(b.dtype).eps) ** 2 * size
    path = residual.clone()
    measured_path = measured if metric else path
    first_size, count = size, 0

    def expected() -> int:
        """If the residual goes on falling as it has."""
        rate = log(size / first_size) / (count + 1)
        return (
            min(ceil(log(goal / first_size) / rate), limits.iterations)
            if rate < 0
            else limits.iterations
        )

    for count in open_ended(range(limits.iterations), expected, "products in one solve"):
        product = times(measured_path).add_(path, alpha=damping)
        curvature = _dot(measured_path, product)
        if not isfinite(curvature):
            return Outcome(x.fill_(nan), True)
        if curvature <= 0:
            return Outcome(x.mul_(scale) if count else b.clone(), True)
        x.add_(path, alpha=size / curvature)
        residual.sub_(product, alpha=size / curvature)
        del product
        measured = metric(residual) if metric else residual
        size, before = _dot(residual, measured), size
        if size <= goal:
            return Outcome(x.mul_(scale), True)
        path.mul_(size / before).add_(residual)
        if metric:
            measured_path.mul_(size / before).add_(measured)
    return Outcome(x.mul_(scale), False)


def minres(times: LinearMap, b: Tensor, damping: float, limits: Limits) -> Tensor:
    """MINRES (Paige and Saunders, 1975), which needs no positive definite matrix."""
    scale = float(b.abs().max())
    x = torch.zeros_like(b)
    if scale == 0:
        return x
    basis = b / scale
    norm = left = sqrt(_dot(basis, basis))
    basis, older_basis = basis.div_(norm), torch.zeros_like(b)
    path, older_path = torch.zeros_like(b), torch.zeros_like(b)
    # The last two Givens rotations, and the Lanczos matrix's entry above the diagonal.
    cos, sin, older_cos, older_sin, above = 1.0, 0.0, 1.0, 0.0, 0.0
    for _ in range(limits.iterations):
        fresh = times(basis).add_(basis, alpha=damping).sub_(older_basis, alpha=above)
        diagonal = _dot(basis, fresh)
        fresh.sub_(basis, alpha=diagonal)
        below = sqrt(_dot(fresh, fresh))
        far, near = older_sin * above, cos * older_cos * above + sin * diagonal
        rotated = cos * diagonal - sin * older_cos * above
        if not (pivot := hypot(rotated, below)) > 0:
            break
        older_cos, older_sin, cos, sin = cos, sin, rotated / pivot, below / pivot
        path, older_path = (basis - near * path - far * older_path) / pivot, path
        x.add_(path, alpha=cos * left)
        left *= -sin
        if abs(left) <= limits.tolerance * norm:
            break
        basis, older_basis, above = fresh.div_(below), basis, below
    return x.mul_(scale)


def _dot(first: Tensor, second: Tensor) -> float:
    return torch.dot(first.flatten(), second.flatten()).item()
