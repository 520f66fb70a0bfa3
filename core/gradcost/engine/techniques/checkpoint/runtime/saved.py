"""What autograd is given in place of a tensor that it saves.

Autograd skips its check for in-place changes when hooks do the saving, so that is made here.
"""

import torch
from torch import Tensor

from gradcost.engine.measure.recorder import scope
from gradcost.engine.measure.recorder.private import without_torch_function
from gradcost.engine.ops.private import version_of
from gradcost.engine.techniques.checkpoint.runtime import private
from gradcost.engine.techniques.checkpoint.runtime.replay import Observer, recompute
from gradcost.engine.techniques.checkpoint.runtime.storages import Slot, Storages
from gradcost.engine.techniques.checkpoint.runtime.values import View

# A tensor and its version. For a dropped one: a tensor without memory that still counts its
# versions, and then where the real one lies. A tuple, because there are thousands in a step.
Saved = tuple[Tensor, int, Slot | None, View | None]

_NOTHING = torch.empty(0, device="cpu")


def pack(storages: Storages, tensor: Tensor) -> Saved:
    version = version_of(tensor)
    storage = private.storage_of(tensor)
    if storage is None:
        return tensor.detach(), version, None, None
    slot = storages.dropped.get(id(storage))
    if slot is not None and (
        slot.value.is_blank
        or not (storages.is_intact(slot, tensor, storage) and private.is_plain(tensor))
    ):
        storages.keep(tensor)
        slot = None
    if slot is None and tensor.is_leaf:
        return tensor, version, None, None
    with private.without_modes():
        # A node that held its own result would never be freed.
        alias = private.detached(tensor)
        if slot is None:
            return alias, version, None, None
        alias.data = _NOTHING
    return alias, version, slot, View(tensor)


def unpack(saved: Saved, observer: Observer | None = None) -> Tensor:
    tensor, version, slot, view = saved
    if version_of(tensor) != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: a tensor of shape {tuple(view.size if view else tensor.shape)} is at "
            f"version {version_of(tensor)}; expected version {version} instead."
        )
    if slot is None or view is None:
        return tensor
    base = slot.value.tensor
    if base is None:
        with scope("recompute", phase="recompute"), private.below_autograd():
            base = recompute(slot.value, observer)
    with without_torch_function():
        return view.on(base)
