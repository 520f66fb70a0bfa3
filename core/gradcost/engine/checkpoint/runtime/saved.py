"""What autograd is given in place of a tensor that it saves."""

import torch
from torch import Tensor

from gradcost.engine.checkpoint.runtime import private
from gradcost.engine.checkpoint.runtime.replay import Witness, recompute
from gradcost.engine.checkpoint.runtime.storages import Slot, Storages
from gradcost.engine.checkpoint.runtime.values import View
from gradcost.engine.recorder import scope

_NOTHING = torch.empty(0, device="cpu")


class Saved:
    """Autograd skips its check for in-place changes when hooks save a tensor, so it is made here."""

    __slots__ = ("_alias", "_slot", "_version", "_view")

    def __init__(self, tensor: Tensor, storages: Storages) -> None:
        self._slot: Slot | None = None
        self._version = private.version_of(tensor)
        if not private.is_plain(tensor):
            self._alias = tensor.detach()
            return
        self._alias = private.alias_of(tensor)
        storage = tensor.untyped_storage()
        slot = storages.dropped.get(id(storage))
        if slot is None:
            return
        if slot.value.is_blank or not storage.resizable():
            storages.keep(tensor)
            return
        self._slot, self._view = slot, View(tensor)
        # The alias lets go of the memory, and still counts versions.
        with private.without_modes():
            self._alias.data = _NOTHING

    def unpack(self, witness: Witness | None = None) -> Tensor:
        slot = self._slot
        if (version := private.version_of(self._alias)) != self._version:
            shape = self._alias.shape if slot is None else self._view.size
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a tensor of shape {tuple(shape)} is at version {version}; "
                f"expected version {self._version} instead."
            )
        if slot is None:
            return self._alias
        base = slot.value.tensor
        if base is not None:
            return self._view.on(base).detach()
        with scope("recompute", phase="recompute"), private.below_autograd():
            return self._view.on(recompute(slot.value, witness))
