"""Each quantity: the backward passes that feed it, and what it keeps of them."""

from typing import Literal, NamedTuple

from gradcost.engine.curvature.samples import sums
from gradcost.engine.curvature.samples.variance import Variance
from gradcost.spec.strategies import Quantity

# What a pass starts from: the loss's gradient, a column of its Hessian's root, or a random one.
Feed = Literal["gradient", "exact", "sampled"]


class Entry(NamedTuple):
    feed: Feed | None
    # None for Kronecker factors.
    kept: type[sums.Sum] | None
    # It grows with this power of the loss's scale.
    power: float


TABLE: dict[Quantity, Entry] = {
    "grad": Entry("gradient", sums.Total, 1),
    "batch_grad": Entry("gradient", sums.Stack, 1),
    "batch_l2": Entry("gradient", sums.Norms, 2),
    "sum_grad_squared": Entry("gradient", sums.Squares, 2),
    "variance": Entry("gradient", Variance, 2),
    "diag_ggn": Entry("exact", sums.Squares, 1),
    "diag_ggn_mc": Entry("sampled", sums.Squares, 1),
    "batch_diag_ggn": Entry("exact", sums.SquaresBySample, 1),
    "diag_hessian": Entry("exact", sums.Squares, 1),
    "batch_diag_hessian": Entry("exact", sums.SquaresBySample, 1),
    "sqrt_ggn": Entry("exact", sums.StackByColumn, 0.5),
    "kfac": Entry("sampled", None, 1),
    "kflr": Entry("exact", None, 1),
    "kfra": Entry(None, None, 1),
}

HESSIANS: tuple[Quantity, ...] = ("diag_hessian", "batch_diag_hessian")
KRONECKERS: tuple[Quantity, ...] = ("kfac", "kflr", "kfra")
