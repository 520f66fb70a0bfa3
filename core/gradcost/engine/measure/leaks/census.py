"""All that is alive between two steps: storages with their holders, graphs and host objects."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from gradcost.engine.measure.collector import instances_of
from gradcost.engine.measure.leaks.reach import Holder, Reach
from gradcost.engine.measure.leaks.roots import Named
from gradcost.engine.measure.recorder import private
from gradcost.engine.measure.recorder.live_tensors import (
    live_storages,
    nodes_behind,
)
from gradcost.engine.measure.recorder.storages import storages_of

_UNKNOWN_GRAPH = "an autograd graph"


class Census:
    """It keeps what it found alive, so drop it before the program goes on."""

    def __init__(
        self, device: torch.device, roots: Iterable[Named], first_node: int, with_frozen: bool
    ) -> None:
        """A graph's nodes are old if their numbers are below `first_node`.

        `with_frozen` counts what `gc.freeze` hides too, which in a job is all that came before it.
        """
        self.reach = Reach(roots)
        self._device = device
        reached = [tensor for tensor, _ in self.reach.tensors.values() if with_frozen]
        tensors = list(
            {id(tensor): tensor for tensor in [*reached, *instances_of(torch.Tensor)]}.values()
        )
        # By address.
        self.storages = {s.address: s for s in live_storages(tensors) if s.device == device}
        self.holders: dict[int, Holder] = {}
        # By holder: how many, and the address of a tensor that they hang on.
        self.old_nodes: Counter[str] = Counter()
        self.graph_tensors: dict[str, int] = {}
        self._on_host: set[int] = set()
        with private.without_torch_function():
            for tensor, holder in self.reach.tensors.values():
                self._hold(tensor, holder)
            self._follow_graphs(tensors, first_node)

    def _hold(self, tensor: torch.Tensor, holder: Holder) -> None:
        for storage in storages_of(tensor):
            if storage.device == self._device:
                known = self.holders.get(storage.address)
                if known is None or (holder.collection and not known.collection):
                    self.holders[storage.address] = holder
            elif storage.device.type == "cpu" and storage.address not in self._on_host:
                self._on_host.add(storage.address)
                self.reach.count(tensor, storage.bytes, holder)

    def _follow_graphs(self, tensors: list[torch.Tensor], first_node: int) -> None:
        seen: set[Any] = set()
        # The earliest named tensor on a chain is the one that links a step to the last.
        ends = sorted(_ends(tensors), key=lambda e: (id(e[1]) not in self.reach.tensors, e[0]))
        for _, tensor, last in ends:
            holder = self.reach.tensors.get(id(tensor), (None, None))[1]
            words = _UNKNOWN_GRAPH
            if holder is not None:
                words = f"the autograd graph of {holder.collection or holder.path}"
            graph = Holder(words, words, holder is not None and holder.is_bounded)
            counted = self.old_nodes[graph.words]
            for node in nodes_behind([last], seen):
                if private.node_number(node) < first_node and not graph.is_bounded:
                    self.old_nodes[graph.words] += 1
                leaves = [node.variable] if type(node).__name__ == "AccumulateGrad" else []
                for saved in (*private.saved_tensors(node), *leaves):
                    for storage in storages_of(saved):
                        self.holders.setdefault(storage.address, graph.then(f" {node.name()}"))
            # Only a tensor that leads to old nodes tells their line. A weight's view would not.
            if self.old_nodes[graph.words] > counted:
                for storage in storages_of(tensor):
                    self.graph_tensors[graph.words] = storage.address


def _ends(tensors: list[torch.Tensor]) -> Iterator[tuple[int, torch.Tensor, Any]]:
    for tensor in tensors:
        try:
            node = tensor.grad_fn
        except RuntimeError:  # A view whose base was changed in place has no usable history.
            continue
        if node is not None:
            yield private.node_number(node), tensor, node
