"""Put back what a step changed, so that planning leaves no trace and a step can be run twice.

A plan knows tensors by their storages, so the model cannot be given copies, as it is elsewhere.
The content of each storage that a step writes is saved instead.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gradcost.engine.measure.recorder.private import buffers_of
from gradcost.engine.ops.eager_mode import EagerMode
from gradcost.engine.techniques.checkpoint.runtime import private
from gradcost.engine.techniques.checkpoint.runtime.ops import op_of
from gradcost.engine.techniques.checkpoint.runtime.values import bytes_of, copy_of
from gradcost.engine.verify.generators import (
    RandomState,
    defaults_of_python,
    defaults_of_torch,
    generators_of,
)
from gradcost.engine.verify.state import Restore, may_change, saved_attributes


class State:
    """Module attributes, random generators, and each tensor that a step is seen to write."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.device = device
        # Those of torch that a step may draw from.
        self.generators: list[torch.Generator] = []
        self._model = model
        # By id, a way to save each thing that was met in a step, and its state when it was met.
        self._met: dict[int, tuple[Callable[[], Restore], Restore]] = {}
        for generator in defaults_of_torch(device):
            self.before_draw(generator)
        # Compiled code writes unseen.
        for buffer in filter(private.is_plain, model.buffers()):
            if may_change(buffer):
                self.before_write(buffer)

    def before_draw(self, generator: torch.Generator) -> None:
        if (key := private.identity_of(generator)) not in self._met:
            self.generators.append(generator)
            self._meet(key, lambda: RandomState([generator]).rewind)

    def before_write(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        key, met = id(storage), self._met
        if key not in met:
            reference = weakref.ref(storage, lambda _: met.pop(key, None))
            self._meet(key, partial(_saved_storage, reference))

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Find what a pass writes of the modules' own tensors, where there is no survey to."""
        storages = {id(tensor.untyped_storage()) for tensor in self._owned()}
        with torch.compiler.set_stance("force_eager"), _Writes(storages, self.before_write):
            yield

    def saved(self) -> Restore:
        restores = saved_modules(self._model)
        restores += [partial(_rebind, tensor, tensor.data) for tensor in self._owned()]
        now = {key: (save, save()) for key, (save, _) in list(self._met.items())}

        def restore() -> None:
            for action in restores:
                action()
            for key, (save, first) in list(self._met.items()):
                # What was met later had not changed until then.
                then = now.get(key)
                (then[1] if then and then[0] is save else first)()

        return restore

    def buffer_storages(self) -> list[torch.UntypedStorage]:
        """Of all tensors that modules hold, other than their parameters."""
        return [t.untyped_storage() for t in self._owned() if not isinstance(t, nn.Parameter)]

    def detach_attributes(self) -> bool:
        """As a loop does with a recurrent state that a module keeps. True if there was any."""
        found = False
        for module in self._model.modules():
            for table in (buffers_of(module), vars(module)):
                for name, value in table.items():
                    if isinstance(value, Tensor) and value.grad_fn is not None:
                        table[name], found = value.detach(), True
        return found

    def _owned(self) -> Iterator[Tensor]:
        for module in self._model.modules():
            yield from filter(private.is_plain, private.own_tensors(module))

    def _meet(self, key: int, save: Callable[[], Restore]) -> None:
        self._met[key] = (save, save())


class _Writes(EagerMode):
    def __init__(self, storages: set[int], before_write: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._storages, self._before_write = storages, before_write

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in op_of(func).written(args, kwargs or {}):
            if id(private.storage_of(tensor)) in self._storages:
                self._before_write(tensor)
        return func(*args, **(kwargs or {}))


def saved_modules(model: nn.Module) -> list[Restore]:
    """All that they hold but the content of their tensors, and Python's generators."""
    generators = RandomState([*defaults_of_python(), *generators_of(model)])
    return [generators.rewind, saved_attributes(model)]


def _rebind(tensor: Tensor, data: Tensor) -> None:
    """Undo `tensor.data = …`, which no dispatcher sees."""
    if not tensor.is_set_to(data):
        tensor.data = data


def _saved_storage(reference: "weakref.ref[torch.UntypedStorage]") -> Restore:
    storage = reference()
    content = None if storage is None else copy_of(storage).cpu()

    def restore() -> None:
        # Through the storage, so that no version counter moves.
        if content is not None and (storage := reference()) is not None:
            if storage.nbytes() < len(content):
                storage.resize_(len(content))
            bytes_of(storage)[: len(content)].copy_(content)

    return restore
