"""Follow which of the model's modules is running. A plan names its ops by that."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

# The model itself has the path "". No module can have this one.
OUTSIDE = "."


class Places:
    def __init__(self, paths: Mapping[nn.Module, str]) -> None:
        self.path = OUTSIDE
        self._paths = {id(module): path for module, path in paths.items()}
        self._around: list[str] = []
        self._thread = threading.get_ident()

    @contextmanager
    def followed(self) -> Iterator[None]:
        with (
            register_module_forward_pre_hook(self._enter),
            register_module_forward_hook(self._leave, always_call=True),
        ):
            yield

    def _enter(self, module: nn.Module, _: Any) -> None:
        if threading.get_ident() == self._thread:
            self._around.append(self.path)
            self.path = self._paths.get(id(module), self.path)

    def _leave(self, *_: Any) -> None:
        if self._around and threading.get_ident() == self._thread:
            self.path = self._around.pop()
