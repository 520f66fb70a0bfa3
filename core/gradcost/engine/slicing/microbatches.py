"""`gradcost.microbatches`: gradient accumulation in the user's own loop."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from gradcost.engine.models.workload import Workload, initialise_lazy_layers, mapped
from gradcost.engine.slicing.batch import Batch
from gradcost.engine.slicing.reading import Tapes
from gradcost.engine.slicing.weights import weigh, weighted
from gradcost.errors import SlicingWarning, SpecError

# By model: what the tapes depend on beside shapes, and the tapes.
_static: WeakKeyDictionary[nn.Module, tuple[object, Tapes]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Microbatch:
    # The slice, in the form in which the batch was given.
    batch: Any
    weight: float
    _workload: Workload = field(repr=False)

    def loss(self) -> Tensor:
        """`compute_loss` on the slice, times its weight."""
        return weighted(self._workload.loss_of(self._workload.run()), self.weight)


def microbatches(
    model: nn.Module,
    batch: Any,
    count: int,
    compute_loss: Callable[..., Any] | None = None,
    *,
    static_graph: bool = False,
) -> list[Microbatch]:
    """Cut a batch into slices whose losses add up to the whole batch's, and so do their gradients.

        for piece in gradcost.microbatches(model, (x, y), 4, lambda x, y: loss_fn(model(x), y)):
            piece.loss().backward()

    `batch` is a tensor, a tuple or list of arguments, or a dict of keyword arguments, for
    `compute_loss` or else for the model. That returns the loss, or something with a `loss`.

    A batch with fewer samples than `count` gives fewer slices. Where no weights can give the whole
    batch's gradients, or that cannot be told, there is a `SlicingWarning`.

    To find the weights, `compute_loss` is also called on tensors that hold no data. `static_graph`
    promises that it runs the same code in every step, so that this is done once for each shape.
    """
    if not isinstance(model, nn.Module) or not (compute_loss is None or callable(compute_loss)):
        raise TypeError(
            "microbatches() takes an nn.Module, a batch, a count and a function that computes the "
            f"loss, but got {type(model).__name__} and {type(compute_loss).__name__}."
        )
    if type(count) is not int or count < 1:
        raise SpecError(f"count: should be a number of slices, 1 or more, but is {count!r}.")
    inputs = dict(batch) if isinstance(batch, Mapping) else batch
    whole = Batch(
        Workload(
            model=model, inputs=tuple(batch) if type(batch) is list else inputs, call=compute_loss
        )
    )
    whole.require_no_history()
    slices = whole.split(min(count, whole.size or count), "count")
    pieces = whole.pieces(slices)
    initialise_lazy_layers(pieces[0])
    tensors = (*model.parameters(), *whole.whole.tensors())
    device = next((t.device for t in tensors if t.device.type != "cpu"), torch.device("cpu"))
    known = _tapes_for(whole.whole, device) if static_graph else None
    weights = weigh(whole, slices, device, "batch", known)
    for note in weights.notes:
        warnings.warn(note, SlicingWarning, stacklevel=2)
    pairs = zip(pieces, weights.values, strict=True)
    return [Microbatch(piece.inputs, weight, piece) for piece, weight in pairs]


def _tapes_for(workload: Workload, device: torch.device) -> Tapes:
    setting = (
        getattr(inspect.unwrap(workload.call or id), "__code__", None),
        repr(mapped(workload.inputs, lambda _: Ellipsis)),  # type: ignore[arg-type,return-value]
        [module.training for module in workload.model.modules()],
        torch.is_autocast_enabled(device.type),
    )
    if _static.get(workload.model, [None])[0] != setting:
        _static[workload.model] = setting, {}
    return _static[workload.model][1]
