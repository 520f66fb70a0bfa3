"""How far rounding alone takes the slices' loss and gradients from the whole batch's."""

from collections.abc import Collection
from math import isclose
from typing import NamedTuple

import torch

# Gradients that cancel to nothing are all rounding, so their norm counts as at least this.
LEAST_NORM = 1e-3
# The same for a loss.
_LEAST_LOSS = 0.1


class Tolerances(NamedTuple):
    """A gradient's is a share of its norm."""

    loss: float
    # Of the last layer's gradient: between batches of one shape, which round alike, and any two.
    same_shape: float
    any_shape: float
    # Of all gradients. Another batch size can tip a ReLU, so single entries cannot be compared.
    all_gradients: float

    def losses_agree(self, one: float, other: float) -> bool:
        return isclose(one, other, rel_tol=self.loss, abs_tol=self.loss * _LEAST_LOSS)


# By the bytes of the coarsest float.
_TOLERANCES = {
    8: Tolerances(1e-11, 1e-9, 1e-9, 1e-9),
    4: Tolerances(1e-5, 1e-4, 3e-2, 1e-3),
    2: Tolerances(3e-2, 2e-2, 0.25, 0.25),
}
# A GPU may multiply float32 numbers with 10 bits.
_TF32 = Tolerances(1e-3, 5e-3, 3e-2, 3e-2)


def tolerances_of(dtypes: Collection[torch.dtype], device: torch.device) -> Tolerances:
    found = _TOLERANCES[max(2, min((dtype.itemsize for dtype in dtypes), default=4))]
    is_tf32 = device.type == "cuda" and torch.float32 in dtypes
    return Tolerances(*map(max, found, _TF32)) if is_tf32 else found
