"""Know what a module is called, and which storages are parameters, gradients and the like."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import nn

from gradcost.engine.recorder import private
from gradcost.engine.recorder.storages import storages_of
from gradcost.printable import printable
from gradcost.profile import Category


class Claim(NamedTuple):
    category: Category
    module: str | None
    bytes: int


class Owners:
    def __init__(self, model: nn.Module | None = None, inputs: Iterable[torch.Tensor] = ()) -> None:
        self.has_model = model is not None
        self.paths: dict[int, str] = {}
        self.optimizers: set[torch.optim.Optimizer] = set()
        self._modules: list[nn.Module] = []
        self._inputs = list(inputs)
        if model is not None:
            self.add(model, "")

    def add(self, root: nn.Module, prefix: str) -> None:
        for path, module in root.named_modules(prefix=prefix):
            if id(module) not in self.paths:
                # Keyed by id, because a module may define equality. `_modules` keeps the id valid.
                self.paths[id(module)] = printable(path)
                self._modules.append(module)

    def devices(self) -> set[torch.device]:
        groups = (group for module in self._modules for group in private.own_tensors(module))
        return {tensor.device for group in groups for tensor in group if tensor is not None}

    def claims(self, device: torch.device, gradients_only: bool = False) -> dict[int, Claim]:
        """By address. A shared storage goes to its first owner, as in `named_parameters`."""
        claims: dict[int, Claim] = {}
        with private.without_torch_function():
            for tensor, category, path in self._gradients() if gradients_only else self._tensors():
                for storage in storages_of(tensor):
                    if storage.device == device:
                        claims.setdefault(storage.address, Claim(category, path, storage.bytes))
        return claims

    def _owned(self, buffers: bool = False) -> Iterator[tuple[torch.Tensor, str]]:
        for module in self._modules:
            for tensor in private.own_tensors(module)[buffers]:
                if tensor is not None:
                    yield tensor, self.paths[id(module)]

    def _gradients(self) -> Iterator[tuple[torch.Tensor, Category, str | None]]:
        for parameter, path in self._owned():
            if parameter.is_leaf and parameter.grad is not None:
                yield parameter.grad, "gradients", path
        for tensor in self._inputs:
            if tensor.is_leaf and tensor.grad is not None:
                yield tensor.grad, "gradients", None

    def _tensors(self) -> Iterator[tuple[torch.Tensor, Category, str | None]]:
        for parameter, path in self._owned():
            yield parameter, "parameters", path
            for optimizer in self.optimizers:
                for state in optimizer.state.get(parameter, {}).values():
                    if isinstance(state, torch.Tensor):
                        yield state, "optimizer", path
        yield from ((buffer, "buffers", path) for buffer, path in self._owned(buffers=True))
        yield from ((tensor, "inputs", None) for tensor in self._inputs)
        yield from self._gradients()
