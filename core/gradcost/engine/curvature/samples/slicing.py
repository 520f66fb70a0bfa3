"""Take a batch a few samples at a time, with losses that add up to the whole batch's."""

from dataclasses import replace

from gradcost.engine.curvature.forward import device_of
from gradcost.engine.models.workload import Workload, mapped, tensors_in
from gradcost.engine.slicing.batch import Batch, Rows
from gradcost.engine.slicing.weights import weigh
from gradcost.errors import CurvatureError


def samples_in(workload: Workload) -> int:
    """The length that an input shares with the target, or else the first one above 1."""
    lengths = [len(tensor) for tensor in tensors_in(workload.inputs) if tensor.dim()]
    if not lengths or not all(lengths[:1]):
        raise CurvatureError("No input has samples along its first axis. Give the model a batch.")
    shared = (len(t) for t in tensors_in(workload.target) if t.dim() and len(t) in lengths)
    return next(shared, next((length for length in lengths if length > 1), 1))


def picked(workload: Workload, rows: Rows) -> Workload:
    """The inputs are copies, which the model may change."""
    piece, shared = _batch(workload).take(rows), {id(tensor) for tensor in workload.tensors()}
    return replace(
        piece, inputs=mapped(piece.inputs, lambda t: t if id(t) in shared else t.clone())
    )


def slices(samples: int, size: int) -> list[range]:
    return [range(start, min(start + size, samples)) for start in range(0, samples, size)]


def loss_weights(workload: Workload, parts: list[range]) -> list[float]:
    weights = weigh(_batch(workload), parts, device_of(workload.model), "y")
    if weights.are_wrong:
        raise coupled("The loss")
    if weights.doubt:
        raise CurvatureError(f"The batch has to be taken in slices. {weights.notes[0]}")
    return weights.values


def coupled(what: str) -> CurvatureError:
    return CurvatureError(
        f"{what} couples the samples, which are taken to lie along the first axis, so they have "
        "no gradients of their own. Make each sample's loss depend on that sample alone."
    )


def _batch(workload: Workload) -> Batch:
    return Batch(workload, samples_in(workload))
