"""Which storages are on the card, and on which side new ones are being made."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from gradcost.engine.measure.recorder.devices import CUDA_BLOCK_BYTES
from gradcost.engine.measure.recorder.placement import mark_side
from gradcost.engine.ops import private as ops
from gradcost.engine.ops.storage_table import StorageTable
from gradcost.engine.script.emulation import private


def storage_key(tensor: Tensor) -> int | None:
    try:
        return ops.storage_id(tensor)
    except RuntimeError:  # It is sparse, or wrapped by a function transform.
        inner = private.unwrapped(tensor)
        return None if inner is tensor else storage_key(inner)


class Storages:
    """A set of storages, which keeps none of them alive."""

    def __init__(self) -> None:
        self._sizes = StorageTable[int]()

    def __contains__(self, tensor: Tensor) -> bool:
        return storage_key(tensor) in self._sizes

    def add(self, tensor: Tensor) -> None:
        key = storage_key(tensor)
        if key is not None and key not in self._sizes and not tensor.is_meta:
            self._sizes.put(key, private.unwrapped(tensor), tensor.nbytes)

    def discard(self, tensor: Tensor) -> None:
        self._sizes.discard(storage_key(tensor) or 0)

    def allocated_bytes(self) -> int:
        return sum(size + -size % CUDA_BLOCK_BYTES for size in self._sizes.live_values())


class EmulatedCard:
    def __init__(self) -> None:
        self.storages = Storages()
        # Whether the torch call that is running works on the card. None between calls.
        self.is_working: bool | None = None
        # The number by which the script knows it. None until it has used one.
        self.index: int | None = None
        self.is_used = False
        # Of the steps so far.
        self.peak_bytes = 0
        # What cuBLAS keeps for itself.
        self.workspace: Tensor | None = None

    @property
    def device(self) -> torch.device:
        return torch.device("cuda", self.index or 0)

    @contextmanager
    def working(self, on_card: bool) -> Iterator[None]:
        before, self.is_working = self.is_working, on_card
        if is_change := on_card != bool(before):
            mark_side(on_card)
        try:
            yield
        finally:
            self.is_working = before
            if is_change:
                mark_side(bool(before))
