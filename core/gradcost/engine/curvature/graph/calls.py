"""Tell which module made a node. Autograd numbers its nodes in the order of their making."""

import threading
from bisect import bisect_right
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from torch import nn

from gradcost.engine.curvature.graph import private
from gradcost.engine.curvature.graph.private import Node
from gradcost.engine.measure.recorder.hooks import around_modules


@dataclass(frozen=True, eq=False)
class ModuleCall:
    path: str
    class_name: str
    has_children: bool
    is_recurrent: bool = False

    def __str__(self) -> str:
        return f"{self.path or 'the model'} ({self.class_name})"


class ModuleCalls:
    def __init__(self, model: nn.Module) -> None:
        self._paths = {id(module): path for path, module in model.named_modules()}
        self._open = [ModuleCall("", type(model).__name__, True)]
        self._thread = threading.get_ident()
        # From each number on, nodes belong to the call at the same index.
        self._numbers = [-1]
        self._calls = self._open.copy()

    def maker_of(self, node: Node) -> ModuleCall:
        return self._calls[bisect_right(self._numbers, private.sequence_number(node)) - 1]

    def followed(self) -> AbstractContextManager[None]:
        return around_modules(self._enter, self._leave)

    def _enter(self, module: nn.Module, _: Any) -> None:
        if self._is_ours(module):
            path, name = self._paths[id(module)], type(module).__name__
            is_recurrent = isinstance(module, nn.RNNBase)
            self._open.append(ModuleCall(path, name, private.has_children(module), is_recurrent))
            self._note()

    def _leave(self, module: nn.Module, *_: Any) -> None:
        if self._is_ours(module) and len(self._open) > 1:
            self._open.pop()
            self._note()

    def _is_ours(self, module: nn.Module) -> bool:
        return id(module) in self._paths and threading.get_ident() == self._thread

    def _note(self) -> None:
        self._numbers.append(private.next_sequence_number())
        self._calls.append(self._open[-1])
