"""Remember the line that gave a module each of its parameters and buffers.

A job casts the model or moves it to a GPU after it is built. The blocks that it then holds were
allocated by gradcost, and would have no source.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import ref

from torch import nn
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.nn.parameter import is_lazy

from gradcost.engine.measure.recorder.ledger import Ledger
from gradcost.engine.measure.recorder.private import buffers_of, parameters_of
from gradcost.engine.measure.recorder.sources import Sources
from gradcost.engine.measure.recorder.storages import storages_of


class Registrations:
    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        self._lines: dict[tuple[int, str], tuple[ref[nn.Module], str | None]] = {}

    @contextmanager
    def watched(self) -> Iterator[None]:
        with (
            register_module_parameter_registration_hook(self._note),
            register_module_buffer_registration_hook(self._note),
        ):
            yield

    def name_sources(self, ledger: Ledger) -> None:
        for (_, name), (reference, source) in self._lines.items():
            if (module := reference()) is not None:
                tensor = parameters_of(module).get(name, buffers_of(module).get(name))
                for storage in () if tensor is None or is_lazy(tensor) else storages_of(tensor):
                    if block := ledger.live.get(at := storage.address) or ledger.adopted.get(at):
                        block.source = block.source or source

    def _note(self, module: nn.Module, name: str, _: object) -> None:
        self._lines[id(module), name] = ref(module), self._sources.of(sys._getframe(1))
