"""Whether the weighted losses of a batch's slices add up to the whole batch's.

They do not under batch norm, a contrastive or a Dice loss, or a sum that is taken for a mean. No op
gives those away, so the two sides are computed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import isclose, isfinite

import torch
from torch import Tensor

from gradcost.engine.models import Workload
from gradcost.engine.training.slices import Slice, first_axis, rows_of, weighted
from gradcost.engine.verify.determinism import NoDropout
from gradcost.engine.verify.generators import RandomState, all_generators

# Also for float64, since libraries take such a model's loss in float32.
_TOLERANCE = 1e-5
_HALF_TOLERANCE = 3e-2
# A GPU may multiply float32 numbers with 10 bits.
_CUDA_TOLERANCE = 1e-3
# A loss that cancels to nothing is all rounding, so it is held against this much.
_FLOOR = 0.1


@dataclass(frozen=True, kw_only=True)
class Totals:
    samples: int
    of_slices: float
    of_whole: float
    adds_up: bool

    @property
    def notes(self) -> list[str]:
        note = (
            f"On {self.samples} samples, the losses of the slices add up to {self.of_slices:.7g}, "
            f"but that of all at once is {self.of_whole:.7g}. The loss or the model mixes samples, "
            "or the loss is no mean over them, so slices do not train what the whole batch does."
        )
        return [] if self.adds_up else [note]


def against_whole(workload: Workload, of_slices: Tensor) -> Totals | None:
    """None if a loss is not finite, or if chance or the model's state may have parted them."""
    before = RandomState(all_generators(workload.model, of_slices.device))
    whole, total = float(_loss(workload)), float(of_slices)
    has_drawn = before.has_moved()
    if not (isfinite(whole) and isfinite(total)):
        return None
    tolerance = _tolerance(workload, of_slices)
    adds_up = _are_close(whole, total, tolerance)
    if not adds_up and (has_drawn or not _are_close(whole, float(_loss(workload)), tolerance / 10)):
        return None
    return Totals(samples=first_axis(workload), of_slices=total, of_whole=whole, adds_up=adds_up)


def on_few_samples(workload: Workload, slices: Sequence[Slice]) -> Totals | None:
    """The whole batch may not fit, and a few samples show more: their statistics differ most.

    It changes the model's buffers.
    """
    half = min(2, first_axis(slices[-1].workload))
    try:
        halves = weighted([rows_of(workload, start, start + half) for start in (0, half)])
        first, second = (_loss(piece) * weight for piece, weight in halves)
        return against_whole(rows_of(workload, 0, 2 * half), first + second)
    except Exception:  # The model need not take another batch than the job's, which is measured.
        return None


def _loss(workload: Workload) -> Tensor:
    # A model may write to its input.
    own = workload.with_tensors(Tensor.clone)
    with torch.compiler.set_stance("force_eager"), torch.no_grad(), NoDropout():
        return own.loss_of(own.forward())


def _tolerance(workload: Workload, loss: Tensor) -> float:
    tensors = (loss, *workload.model.parameters())
    if any(tensor.is_floating_point() and tensor.element_size() <= 2 for tensor in tensors):
        return _HALF_TOLERANCE
    return _CUDA_TOLERANCE if loss.is_cuda else _TOLERANCE


def _are_close(one: float, other: float, tolerance: float) -> bool:
    return isclose(one, other, rel_tol=tolerance, abs_tol=tolerance * _FLOOR)
