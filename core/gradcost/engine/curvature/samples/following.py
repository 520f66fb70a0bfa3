"""Count the live bytes of a block of code, without a profiler."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from gradcost.engine.measure.recorder.devices import allocated_bytes
from gradcost.engine.ops.eager_mode import EagerMode


class Following(EagerMode):
    """The storages that ops make, for as long as they live."""

    def __init__(self) -> None:
        super().__init__()
        self.peak_bytes = self.largest_op_bytes = 0
        self._live: dict[int, tuple[int, object]] = {}
        self._live_bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        read, made = _storages((args, kwargs)), _storages(result)
        for key in made.keys() - read.keys() - self._live.keys():
            size = allocated_bytes(made[key].nbytes(), made[key].device)
            self._live[key] = size, weakref.ref(made[key], lambda _, key=key: self._free(key))  # type: ignore[misc]
            self._live_bytes += size
        touched = sum(self._live[key][0] for key in read | made if key in self._live)
        self.largest_op_bytes = max(self.largest_op_bytes, touched)
        self.peak_bytes = max(self.peak_bytes, self._live_bytes)
        return result

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)  # type: ignore[no-untyped-call]
        self._live.clear()

    def _free(self, key: int) -> None:
        self._live_bytes -= self._live.pop(key, (0, None))[0]


def _storages(nest: object) -> dict[int, torch.UntypedStorage]:
    tensors = (t for t in tree_leaves(nest) if isinstance(t, Tensor) and t.layout is torch.strided)
    return {id(storage): storage for storage in map(Tensor.untyped_storage, tensors)}
