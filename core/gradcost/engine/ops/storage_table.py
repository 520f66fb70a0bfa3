"""Keep a value for each of some storages, without keeping their memory.

A storage goes by its id, since a Python object for it would keep autograd from accumulating into it
in place. A weak reference keeps the id from being reused. Without one, a new tensor would now and
then pass for a dead one, as the heap happened to lie.
"""

from typing import Generic, TypeVar

from torch import Tensor

from gradcost.engine.ops import private

V = TypeVar("V")
_FEWEST_TO_SWEEP = 4096


class StorageTable(Generic[V]):
    def __init__(self) -> None:
        self._rows: dict[int, tuple[private.WeakStorage, V]] = {}
        self._sweep_at = _FEWEST_TO_SWEEP

    def __contains__(self, key: int | None) -> bool:
        return key in self._rows

    def get(self, key: int) -> V | None:
        row = self._rows.get(key)
        return None if row is None else row[1]

    def put(self, key: int, tensor: Tensor, value: V) -> None:
        """`tensor` is any that lies on the storage."""
        row = self._rows.get(key)
        self._rows[key] = private.weak_storage(tensor) if row is None else row[0], value
        if len(self._rows) > self._sweep_at:
            self._sweep()

    def discard(self, key: int) -> None:
        self._rows.pop(key, None)

    def live_values(self) -> list[V]:
        self._sweep()
        return [value for _, value in self._rows.values()]

    def _sweep(self) -> None:
        self._rows = {key: row for key, row in self._rows.items() if not row[0].expired()}
        self._sweep_at = 2 * len(self._rows) + _FEWEST_TO_SWEEP
