"""Follow which of the model's modules is running. A plan names its ops by that."""

import threading
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from torch import nn

from gradcost.engine.measure.recorder.hooks import around_modules

# The model itself has the path "". No module can have this one.
OUTSIDE = "."


class Places:
    def __init__(self, paths: Mapping[nn.Module, str]) -> None:
        self.path = OUTSIDE
        self._paths = {id(module): path for module, path in paths.items()}
        self._around: list[str] = []
        self._thread = threading.get_ident()

    def followed(self) -> AbstractContextManager[None]:
        return around_modules(self._enter, self._leave)

    def _enter(self, module: nn.Module, _: Any) -> None:
        if threading.get_ident() == self._thread:
            self._around.append(self.path)
            self.path = self._paths.get(id(module), self.path)

    def _leave(self, *_: Any) -> None:
        if self._around and threading.get_ident() == self._thread:
            self.path = self._around.pop()
