"""Number the values that a surveyed forward pass makes, and tell which cannot be made again.

A value's fingerprint is taken when its op has run. Another one at a later read means that something
wrote it unseen, and another one after a recompute means that the op does not repeat.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradcost.engine.measure.recorder.devices import allocated_bytes
from gradcost.engine.techniques.checkpoint.obstacles import UNSEEN, fingerprint_of
from gradcost.engine.techniques.checkpoint.planner.graph import Graph, Happening, Node
from gradcost.engine.techniques.checkpoint.runtime.values import Recipe
from gradcost.engine.techniques.checkpoint.timeline import Mark, ours


class Cell(weakref.ref):  # type: ignore[type-arg]
    """A storage that the forward pass made, and its latest value."""

    __slots__ = ("fingerprint", "is_blank", "key", "readers", "value")

    key: int
    value: int
    is_blank: bool
    fingerprint: int
    readers: list[Node]


class Cells:
    """A new value is made by the graph's last node."""

    def __init__(self, graph: Graph, device: torch.device, mark: Callable[[Mark], None]) -> None:
        # By the id of their storage.
        self.alive: dict[int, Cell] = {}
        self._graph, self._device, self._mark = graph, device, mark
        # By node, the fingerprints of its outputs. And the nodes that gave others on a repeat.
        self._fingerprints: defaultdict[int, dict[int, int]] = defaultdict(dict)
        self._spoiled: set[int] = set()

    def of(self, tensor: Tensor) -> Cell | None:
        return self.alive.get(id(tensor.untyped_storage()))

    def add(self, storage: torch.UntypedStorage, is_blank: bool) -> int:
        cell = self.alive[id(storage)] = Cell(storage, self._let_go)
        cell.key = id(storage)
        return self._new_value(cell, storage, is_blank)

    def overwrite(self, cell: Cell, storage: torch.UntypedStorage) -> int:
        # Parts of the old value may not have been written yet.
        self._fingerprints[self._graph.makers[cell.value]].pop(cell.value, None)
        return self._new_value(cell, storage, is_blank=False)

    def maker_of(self, cell: Cell) -> Node:
        return self._graph.nodes[self._graph.makers[cell.value]]

    def pin(self, cell: Cell) -> None:
        self.maker_of(cell).is_pinned = True

    def refresh(self, cell: Cell, storage: torch.UntypedStorage) -> None:
        with ours(self._mark):
            cell.fingerprint = fingerprint_of(storage)

    def inspect(self, cell: Cell, storage: torch.UntypedStorage) -> None:
        """If the content is not what its op left, that op and its readers cannot be repeated."""
        expected = cell.fingerprint
        self.refresh(cell, storage)
        if cell.fingerprint != expected:
            self._graph.obstacles.add(UNSEEN)
            self.pin(cell)
            for reader in cell.readers:
                reader.is_pinned = True
        if not storage.resizable():
            self.pin(cell)

    def compare(self, recipe: Recipe, tensor: Tensor) -> None:
        """Pin an op that gives another result from the same inputs."""
        index = recipe.index - 1
        node = self._graph.nodes[index]
        if any(self._graph.makers[value] in self._spoiled for value in node.inputs):
            self._spoiled.add(index)
            return
        expected = self._fingerprints[index]
        is_whole = len(expected) == len(node.outputs + node.side_outputs)
        # Workspaces come as bytes, and have gaps that are never written.
        if not is_whole or tensor.dtype == torch.uint8:
            return
        if fingerprint_of(tensor.untyped_storage()) not in expected.values():
            self._spoiled.add(index)
            self._graph.obstacles.add(f"{node.op} gives other bits when it runs again")
            # Its other calls may lie behind this one, or not be repeated in this survey.
            for other in self._graph.nodes:
                other.is_pinned |= other.op == node.op

    def _new_value(self, cell: Cell, storage: torch.UntypedStorage, is_blank: bool) -> int:
        graph = self._graph
        size = storage.nbytes() if storage.device == self._device else 0
        cell.value, cell.is_blank, cell.readers = len(graph.sizes), is_blank, []
        self.refresh(cell, storage)
        maker = len(graph.nodes) - 1
        if not is_blank:
            self._fingerprints[maker][cell.value] = cell.fingerprint
        graph.sizes.append(allocated_bytes(size, self._device))
        graph.makers.append(maker)
        return cell.value

    def _let_go(self, cell: Any) -> None:
        self.alive.pop(cell.key, None)
        self._mark((Happening.LET_GO, cell.value))
