"""Know, during a forward pass, which value each storage holds."""

import weakref
from collections.abc import Container, Iterable

import torch
from torch import Tensor, nn

from gradcost.engine.measure.recorder.private import dense_parts
from gradcost.engine.ops.private import version_of
from gradcost.engine.techniques.checkpoint.runtime import private
from gradcost.engine.techniques.checkpoint.runtime.values import Value, bytes_of, copy_of


class Slot(weakref.ref):  # type: ignore[type-arg]
    """A storage whose content is dropped, and its latest value.

    Autograd is given the slot and not the value, because plain autograd, too, sees a write that
    is made to a tensor after it was saved.
    """

    __slots__ = ("key", "value", "writes")

    key: int
    value: Value
    # The writes in place that the tape has seen.
    writes: int


class Storages:
    """Storages go by their id. torch keeps one Python object for each, as long as it lives."""

    def __init__(self) -> None:
        self.dropped: dict[int, Slot] = {}
        # Set where the tape is not on for every op.
        self.checks_versions = False
        # Storages that some recipe reads, and that must be copied before they are written.
        self._held: dict[int, weakref.ref[Value]] = {}
        # Storages that were written outside any graph, as a module's own are.
        self._written: set[int] = set()

    def drop(self, storage: torch.UntypedStorage, value: Value) -> None:
        slot = self.dropped.get(id(storage))
        if slot is None:
            slot = self.dropped[id(storage)] = Slot(storage, self._forget)
            slot.key, slot.writes = id(storage), 0
        else:
            slot.writes += 1
        slot.value = value

    def is_intact(self, slot: Slot, tensor: Tensor, storage: torch.UntypedStorage) -> bool:
        """Whether the storage is sure to hold what its recipe makes."""
        if self.checks_versions and version_of(tensor) > slot.writes:
            return False
        # `numpy()` forbids resizing, and NumPy can write unseen.
        return storage.resizable()

    def knows(self, storage: torch.UntypedStorage) -> bool:
        """Whether a recipe's result lies in one of its inputs, and so is no new value."""
        reference = self._held.get(id(storage))
        return id(storage) in self.dropped or (reference is not None and reference() is not None)

    def read(self, tensor: Tensor, storage: torch.UntypedStorage) -> Value:
        """The value that a recipe takes as its input."""
        slot = self.dropped.get(id(storage))
        if slot is not None:
            if self.is_intact(slot, tensor, storage):
                return slot.value
            self.keep(tensor)
        reference = self._held.get(id(storage))
        value = None if reference is None else reference()
        if value is None:
            value = Value(None)
            value.hold(tensor)
            self._held[id(storage)] = weakref.ref(value)
        return value

    def keep(self, tensor: Tensor) -> None:
        """From here on the storage's content has no recipe."""
        slot = self.dropped.pop(id(tensor.untyped_storage()), None)
        if slot is not None:
            slot.value = Value(None)
            slot.value.tensor = bytes_of(tensor.untyped_storage())

    def checkpoint(self, values: Container[Value | None]) -> int:
        """Keep a copy of those of the values that still have their storage. Returns its bytes."""
        kept_bytes = 0
        for slot in list(self.dropped.values()):
            if slot.value in values and (storage := slot()) is not None:
                slot.value.tensor, slot.value.recipe = copy_of(storage), None
                kept_bytes += storage.nbytes()
        return kept_bytes

    def before_write(self, tensor: Tensor) -> None:
        """An op that will not run again is about to write to the tensor."""
        storage = private.storage_of(tensor)
        if storage is None:
            for part in dense_parts(tensor):
                if private.storage_of(part) is not None:
                    self.before_write(part)
            return
        key = id(storage)
        if tensor.is_leaf:
            self._written.add(key)
        if key in self._held:
            self.spare_readers(tensor)
        if key in self.dropped:
            self.keep(tensor)

    def spare_readers(self, tensor: Tensor) -> None:
        reference = self._held.pop(id(tensor.untyped_storage()), None)
        if reference is not None and (value := reference()) is not None:
            value.copy_aside()

    def close(self, modules: Iterable[nn.Module]) -> None:
        """What a module wrote of its own, the next pass writes too, perhaps before backward."""
        for module in modules if not self._written.isdisjoint(self._held) else ():
            for tensor in private.own_tensors(module):
                if id(private.storage_of(tensor)) in self._written:
                    self.spare_readers(tensor)
        self.dropped.clear()
        self._held.clear()

    def _forget(self, slot: Slot) -> None:
        if self.dropped.get(slot.key) is slot:
            del self.dropped[slot.key]
