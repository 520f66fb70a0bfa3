"""Each quantity: the backward passes that feed it, and what it keeps of them."""

from typing import Literal, NamedTuple

from gradcost.engine.curvature.samples import sums
from gradcost.engine.curvature.samples.variance import Variance
from gradcost.spec.techniques.curvature import Quantity

# What a pass starts from: the loss's gradient, a column of its Hessian's root, or a random one.
Feed = Literal["gradient", "exact", "sampled"]


class Entry(NamedTuple):
    feed: Feed | None
    # None for Kronecker factors.
    kept: type[sums.Sum] | None


TABLE: dict[Quantity, Entry] = {
    "grad": Entry("gradient", sums.Total),
    "batch_grad": Entry("gradient", sums.Stack),
    "batch_l2": Entry("gradient", sums.Norms),
    "sum_grad_squared": Entry("gradient", sums.Squares),
    "variance": Entry("gradient", Variance),
    "diag_ggn": Entry("exact", sums.Squares),
    "diag_ggn_mc": Entry("sampled", sums.Squares),
    "batch_diag_ggn": Entry("exact", sums.SquaresBySample),
    "diag_hessian": Entry("exact", sums.Squares),
    "batch_diag_hessian": Entry("exact", sums.SquaresBySample),
    "sqrt_ggn": Entry("exact", sums.StackByColumn),
    "kfac": Entry("sampled", None),
    "kflr": Entry("exact", None),
    "kfra": Entry(None, None),
}

HESSIANS: tuple[Quantity, ...] = ("diag_hessian", "batch_diag_hessian")
KRONECKERS: tuple[Quantity, ...] = ("kfac", "kflr", "kfra")
