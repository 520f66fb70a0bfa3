"""Direct solves with a symmetric matrix that is at hand."""

import torch
from torch import Tensor

from gradcost.engine.curvature.memory import matrix_words, require_memory
from gradcost.engine.curvature.pace import NotFiniteError


def is_regular(values: Tensor) -> bool:
    """Whether none of these eigenvalues is lost in the rounding of the largest."""
    sizes = values.abs()
    return bool(sizes.min() > 8 * torch.finfo(values.dtype).eps * sizes.max())


def require_finite(factor: Tensor, owner: str) -> None:
    if not factor.isfinite().all():
        raise NotFiniteError(
            f"The block of {owner} is not finite. Check the batch and the weights."
        )


def eigen(matrix: Tensor, owner: str) -> tuple[Tensor, Tensor]:
    _require_copies(4, matrix, owner)
    require_finite(matrix, owner)
    try:
        values, vectors = torch.linalg.eigh(matrix)
    except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
        # LAPACK gives up on the underflowing entries that saturated units leave.
        size = matrix.abs().max()
        kept = matrix.abs() > torch.finfo(matrix.dtype).eps ** 2 * size
        values, vectors = torch.linalg.eigh(matrix.double() * kept)
    return values.to(matrix.dtype), vectors.to(matrix.dtype)


def cholesky_solve(
    matrix: Tensor, scale: float, damping: float, b: Tensor, owner: str
) -> Tensor | None:
    """(scale · matrix + damping I)⁻¹ b, or None if that is not positive definite."""
    _require_copies(1, matrix, owner)
    # Column-major, as LAPACK wants it, so that it is factored where it lies.
    factor = (matrix * scale).contiguous().T
    factor.diagonal().add_(damping)
    failed = torch.empty((), dtype=torch.int32, device=b.device)
    torch.linalg.cholesky_ex(factor, out=(factor, failed))
    if failed or not is_regular(factor.diagonal().square()):
        return None
    half = torch.linalg.solve_triangular(factor, b.reshape(len(b), -1), upper=False)
    solution: Tensor = torch.linalg.solve_triangular(factor.T, half, upper=True)
    return solution.reshape(b.shape)


def _require_copies(count: int, matrix: Tensor, owner: str) -> None:
    what = f"Solving the block of {owner} factors {matrix_words(len(matrix), matrix.dtype)}."
    way_out = "Cut it with sub_blocks, or use exact blocks."
    require_memory(count * matrix.nbytes, matrix.device, what, way_out)
