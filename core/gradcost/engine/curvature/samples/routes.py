"""How each parameter gets its per-sample gradients: by rules where it meets the data, or alone."""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from gradcost.engine.curvature.graph import kinds, probes
from gradcost.engine.curvature.graph.network import Edge, Network, in_order
from gradcost.engine.curvature.graph.private import Node, kind_of, shape_of
from gradcost.engine.curvature.samples.layout import Layout, UnclearError
from gradcost.engine.curvature.samples.terms import Rule, Term, rule_for


class Tap(NamedTuple):
    """A place where a parameter, or something made of it, meets the data."""

    node: Node
    place: int
    operand: Edge
    rule: Rule
    leaf: Edge
    # None if the operand is computed, as under weight norm. Otherwise it has the same entries.
    is_transposed: bool | None

    @property
    def keeps_shape(self) -> bool:
        """Whether the operand is the parameter or its transpose."""
        is_same = self.is_transposed is False and shape_of(self.operand) == shape_of(self.leaf)
        return is_same or self.is_transposed is True

    def to_parameter(self, term: Term, part: slice) -> Tensor:
        rows = term.rows(part)
        if self.is_transposed is None:
            pulled = [probes.pull_one(self.operand, self.leaf, row) for row in rows]
            return torch.stack(pulled).to(rows.dtype)
        return rows.mT if self.is_transposed else rows.reshape(-1, *shape_of(self.leaf))


class Routes:
    def __init__(self, network: Network, layout: Layout) -> None:
        self.taps: dict[str, list[Tap]] = defaultdict(list)
        is_single = layout.samples == 1
        everything = ((n, i) for n in network.order for i, e in enumerate(network.operands[n]) if e)
        for node, place in everything if is_single else layout.crossings:
            self._add(network, node, place, is_single)
        # On one sample, autograd's own gradient is that sample's.
        self.general = {
            name: Edge(node, 0)
            for node, name in network.leaves.items()
            if is_single and not self._is_only_tapped(network, name)
        }
        self.taps = {name: taps for name, taps in self.taps.items() if name not in self.general}

    def only_tap(self, name: str) -> Tap | None:
        """Where an op reads the parameter as it is, and nothing else reads it."""
        taps = self.taps.get(name, [])
        return taps[0] if len(taps) == 1 and taps[0].is_transposed is not None else None

    def path(self, name: str) -> str:
        if name in self.taps:
            return "+".join(sorted({tap.rule for tap in self.taps[name]}))
        return "general" if name in self.general else "unused"

    def _add(self, network: Network, node: Node, place: int, is_single: bool) -> None:
        operand, rule = network.operands[node][place], rule_for(node, place)
        assert operand is not None
        *way, end = _way_to_leaf(network, operand.node)
        turns = [step for step in way if kind_of(step) == "T"]
        is_plain = not turns or (
            len(shape_of(operand)) == 2 and all(kind_of(step) in ("T", "ToCopy") for step in way)
        )
        if rule and end in network.leaves and is_plain:
            tap = Tap(node, place, operand, rule, Edge(end, 0), len(turns) % 2 == 1)
            self.taps[network.leaves[end]].append(tap)
        elif rule and not is_single:
            for leaf in filter(network.leaves.__contains__, in_order([operand.node])):
                tap = Tap(node, place, operand, rule, Edge(leaf, 0), None)
                self.taps[network.leaves[leaf]].append(tap)
        elif not is_single:
            raise UnclearError(node)

    def _is_only_tapped(self, network: Network, name: str) -> bool:
        taps = self.taps.get(name, [])
        ways = [_way_to_leaf(network, tap.operand.node) for tap in taps]
        alone = all(network.uses[step] == 1 for way in ways for step in way[:-1])
        return bool(taps) and alone and network.uses[taps[0].leaf.node] == len(taps)


def _way_to_leaf(network: Network, node: Node) -> list[Node]:
    way = [node]
    while kind_of(way[-1]) in kinds.RESHAPES or kind_of(way[-1]) == "T":
        way.append(network.edges_behind(way[-1])[0].node)
    return way
