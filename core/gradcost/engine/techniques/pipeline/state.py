"""The tensors that a model holds, by name: parameters, buffers and plain attributes."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradcost.engine.techniques.pipeline import private

Tensors = dict[str, Tensor]


class Slot(NamedTuple):
    path: str
    # One of the module's own dicts.
    holder: dict[str, Any]
    key: str


class State:
    """Reads the model at each call, so it follows `to` and `load_state_dict`.

    A tied tensor has several slots and one name, which is the one in `named_parameters`.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.slots: dict[str, list[Slot]] = {}
        names: dict[int, str] = {}
        for path, module in model.named_modules(remove_duplicate=False):
            for holder in (*map(vars(module).__getitem__, private.TABLES), vars(module)):
                for key, tensor in holder.items():
                    if isinstance(tensor, Tensor):
                        name = names.setdefault(id(tensor), f"{path}.{key}".lstrip("."))
                        self.slots.setdefault(name, []).append(Slot(path, holder, key))

    @property
    def device(self) -> torch.device:
        return next((tensor.device for tensor in self.read().values()), torch.device("cpu"))

    def read(self, names: Iterable[str] | None = None) -> Tensors:
        slots = self.slots
        return {
            name: slots[name][0].holder[slots[name][0].key]
            for name in (slots if names is None else names)
        }

    def write(self, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            for _, holder, key in self.slots[name]:
                holder[key] = tensor

    def within(self, path: str) -> list[str]:
        """The names of all that a module and those inside it hold."""
        return [
            name
            for name, slots in self.slots.items()
            if any(f"{slot.path}.".startswith(f"{path}.") for slot in slots)
        ]

    @contextmanager
    def swapped(self, tensors: Tensors) -> Iterator[None]:
        """Let the model use these tensors. What it assigns in their place ends up in `tensors`."""
        own = self.read(tensors)
        self.write(tensors)
        try:
            yield
        finally:
            tensors.update(self.read(tensors))
            self.write(own)

    def move(self, names: Iterable[str], change: Callable[[Tensor], Tensor]) -> None:
        """A parameter stays the same object where it can, as under `Module.to`."""
        for name, tensor in self.read(names).items():
            moved = change(tensor.detach())
            if isinstance(tensor, nn.Parameter) and not moved.is_meta:
                tensor.data = moved
            else:
                self.write({name: like(tensor, moved)})
        for module in self.model.modules():
            if isinstance(module, nn.RNNBase):
                # It keeps a list of its weights, beside the slots.
                private.refresh_weights(module)


def like(original: Tensor, data: Tensor) -> Tensor:
    """`data` as a leaf that is trained if the original is."""
    if isinstance(original, nn.Parameter):
        return nn.Parameter(data, original.requires_grad)
    return data.requires_grad_(is_trained(original))


def is_trained(tensor: Tensor) -> bool:
    return tensor.requires_grad and tensor.is_leaf


def lent(tensors: Tensors, device: torch.device, changing: Container[str]) -> Tensors:
    """For a trial on that device: with gradients of their own, and copied if it changes them."""
    return {n: like(t, t.detach().to(device, copy=n in changing)) for n, t in tensors.items()}
