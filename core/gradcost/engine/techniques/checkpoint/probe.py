"""A quick look at a forward pass: whether it is like the last one, and what it changes."""

from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from gradcost.engine.ops.forms import leaves
from gradcost.engine.techniques.checkpoint.heap import Heap
from gradcost.engine.techniques.checkpoint.obstacles import DIFFERENTIATES, UnsupportedError
from gradcost.engine.techniques.checkpoint.runtime import private
from gradcost.engine.techniques.checkpoint.runtime.ops import Arguments, Keywords, Op
from gradcost.engine.techniques.checkpoint.runtime.tape import Choices, Tape
from gradcost.engine.techniques.checkpoint.state import State


class Probe(Tape):
    """It saves nothing. What it finds written or drawn from, the state can then put back."""

    def __init__(self, paths: Mapping[nn.Module, str], state: State, heap: Heap) -> None:
        super().__init__(Choices({}, None), paths)
        # Equal for two passes that ran the same ops on the same sizes.
        self.outline: list[tuple[str, str, list[int]]] = []
        self.saved_bytes = 0
        self._state, self._heap = state, heap
        # The storages that the pass has made, and whether each was saved.
        self._made: WeakKeyDictionary[torch.UntypedStorage, bool] = WeakKeyDictionary()

    def pack(self, tensor: Tensor) -> None:
        storage = private.storage_of(tensor)
        if storage is not None and self._made.get(storage) is False:
            self._made[storage] = True
            self.saved_bytes += storage.nbytes()
            self._heap.expect(self.saved_bytes)

    def unpack(self, packed: Any) -> Tensor:
        raise UnsupportedError(DIFFERENTIATES)

    def run(self, op: Op, args: Arguments, kwargs: Keywords) -> Any:
        if op.is_random:
            self._state.before_draw(op.generator(args, kwargs))
        written = op.written(args, kwargs) if op.writes else []
        for tensor in filter(private.is_plain, () if op.reshapes else written):
            if tensor.untyped_storage() not in self._made:
                self._state.before_write(tensor)
        result = op.call(*args, **kwargs)
        sizes = []
        for tensor in [result] if type(result) is Tensor else leaves(result, Tensor):
            if (storage := private.storage_of(tensor)) is not None:
                sizes.append(storage.nbytes())
                # Of other ops, the result may lie in a storage from before.
                if op.repeatable and not any(tensor is target for target in written):
                    self._made.setdefault(storage, False)
        self.outline.append((self.places.path, op.name, sizes))
        return result
