"""Count the tensors that are alive now."""

import gc
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from gradcost.engine.measure.collector import instances_of
from gradcost.engine.measure.recorder import private
from gradcost.engine.measure.recorder.storages import Storage, storages_of
from gradcost.units import format_bytes

_MOST_COLLECTIONS = 5


@dataclass(frozen=True, kw_only=True)
class MemoryReport:
    elements: int
    bytes: int
    storages: int

    def __str__(self) -> str:
        size = format_bytes(self.bytes)
        return f"{self.elements:,} elements, {size}, in {self.storages:,} storages"


def memory_report(device: torch.device | str | None = None) -> MemoryReport:
    """Count live tensors, each storage once, on all devices or on one.

    Gradients and the tensors that a live graph keeps for its backward pass are included.
    A view counts as its whole storage, because that is what it keeps alive.
    """
    # Garbage that is held through native code, such as a graph's node, needs a further pass.
    for _ in range(_MOST_COLLECTIONS):
        if not gc.collect():
            break
    storages = live_storages()
    if device is not None:
        wanted = torch.device(device)
        storages = [
            storage
            for storage in storages
            if storage.device.type == wanted.type
            and (wanted.index is None or wanted.index == (storage.device.index or 0))
        ]
    return MemoryReport(
        elements=sum(storage.bytes // storage.element_bytes for storage in storages),
        bytes=sum(storage.bytes for storage in storages),
        storages=len(storages),
    )


def live_storages(tensors: list[torch.Tensor] | None = None) -> list[Storage]:
    """Of these tensors or all, of their gradients, and of what their graphs keep."""
    with private.without_torch_function():
        every = _with_dependants(instances_of(torch.Tensor) if tensors is None else tensors)
        found = [storage for tensor in every for storage in storages_of(tensor)]
    # Addresses are unique only within one device. Of two storages at one, the larger is kept.
    found.sort(key=lambda storage: (storage.bytes, storage.element_bytes))
    return list({(storage.device, storage.address): storage for storage in found}.values())


def _with_dependants(tensors: list[torch.Tensor]) -> Iterator[torch.Tensor]:
    nodes: list[Any] = []
    for tensor in tensors:
        yield tensor
        try:
            nodes.append(tensor.grad_fn)
            grad = tensor.grad if tensor.is_leaf or tensor.retains_grad else None
        except RuntimeError:  # A view whose base was changed in place has no usable history.
            continue
        if grad is not None:
            yield grad
    yield from kept_by(nodes)


def kept_by(nodes: list[Any]) -> Iterator[torch.Tensor]:
    """What these backward nodes, and all that are behind them, have saved."""
    for node in nodes_behind(nodes):
        yield from private.saved_tensors(node)


def nodes_behind(nodes: list[Any], seen: set[Any] | None = None) -> Iterator[Any]:
    """They themselves too. It uses the list up."""
    seen = set() if seen is None else seen
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            nodes.extend(following for following, _ in node.next_functions)
