"""One backward pass, reduced as it goes.

A hook on each tapped node takes the gradient that arrives there. Autograd is asked only for what
arrives at the earliest taps, so it visits them all and computes no gradient of a weight.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor

from gradcost.engine.curvature.forward import widened
from gradcost.engine.curvature.graph.network import Edge, Network
from gradcost.engine.curvature.graph.private import Node
from gradcost.engine.curvature.samples.layout import Layout
from gradcost.engine.curvature.samples.routes import Routes, Tap
from gradcost.engine.curvature.samples.sums import Outer, Place, Sum, parts
from gradcost.engine.curvature.samples.terms import Term, term_of
from gradcost.engine.measure.recorder import span_for_module

# For each parameter, what takes its per-sample gradients.
Sinks = Mapping[str, Sequence[Sum]]
Watcher = Callable[[Node, Tensor], None]


class Sweep:
    def __init__(self, network: Network, layout: Layout, routes: Routes, tile: int) -> None:
        self.network, self.layout, self.routes, self.tile = network, layout, routes, tile
        self._dtypes = {n: widened(p.dtype) for n, p in network.parameters.items()}
        self._taps: dict[Node, list[tuple[str, Tap]]] = defaultdict(list)
        for name, taps in routes.taps.items():
            for tap in taps:
                self._taps[tap.node].append((name, tap))
        leads_to_tap: dict[Node, bool] = {}
        for node in reversed(network.order):
            behind = (edge.node for edge in network.edges_behind(node))
            leads_to_tap[node] = any(n in self._taps or leads_to_tap[n] for n in behind)
        self._earliest = [Edge(node, 0) for node in self._taps if not leads_to_tap[node]]

    def run(
        self,
        starts: Mapping[Edge, Tensor],
        sinks: Sinks,
        at: Place,
        *,
        watcher: Watcher | None = None,
        also: Sequence[Edge] = (),
        is_last: bool = False,
    ) -> dict[Edge, Tensor | None]:
        """Returns the gradients at `also`. The last pass frees the graph as it goes."""
        general = {name: leaf for name, leaf in self.routes.general.items() if sinks.get(name)}
        wanted = [*self._earliest, *general.values(), *also]
        waiting: dict[str, list[tuple[Tap, Term]]] = defaultdict(list)
        unseen = set(self._taps)

        def arrive(node: Node, gradients: Sequence[Tensor | None]) -> None:
            if node in unseen and gradients[0] is not None:
                unseen.remove(node)
                self._reduce(node, gradients[0], waiting, sinks, at, watcher)

        with ExitStack() as stack:
            for node in self._taps:
                stack.enter_context(node.register_prehook(partial(arrive, node)))
            ends, cotangents = list(starts), list(starts.values())
            # A computed weight's own graph is run again for each sample.
            keeps = not is_last or any(
                t.is_transposed is None for ts in self._taps.values() for _, t in ts
            )
            found = torch.autograd.grad(ends, wanted, cotangents, keeps, allow_unused=True)
        arrived = dict(zip(wanted, found, strict=True))
        for edge in self._earliest:
            arrive(edge.node, [arrived[edge]])
        for name, terms in waiting.items():
            self._deliver(terms, sinks[name], at)
        for name, leaf in general.items():
            if (gradient := arrived[leaf]) is not None:
                with span_for_module("general path", name.rpartition(".")[0], "curvature"):
                    for sink in sinks[name]:
                        sink.add(gradient.to(self._dtypes[name])[None], at)
        return {edge: arrived[edge] for edge in also}

    def _reduce(
        self,
        node: Node,
        slopes: Tensor,
        waiting: dict[str, list[tuple[Tap, Term]]],
        sinks: Sinks,
        at: Place,
        watcher: Watcher | None,
    ) -> None:
        first, tap = self._taps[node][0]
        with span_for_module(
            f"{tap.rule} rule", self.network.calls.maker_of(node).path, "curvature"
        ):
            slopes = slopes.to(self._dtypes[first])
            if watcher is not None:
                watcher(node, slopes)
            for name, tap in self._taps[node]:
                if sinks.get(name):
                    term = term_of(self.layout, node, tap.place, tap.operand, slopes)
                    waiting[name].append((tap, term))
                    # The uses of a shared weight are summed before anything is squared.
                    if len(waiting[name]) == len(self.routes.taps[name]):
                        self._deliver(waiting.pop(name), sinks[name], at)

    def _deliver(self, terms: list[tuple[Tap, Term]], sinks: Sequence[Sum], at: Place) -> None:
        (tap, term), *others = terms
        name = self.network.leaves[tap.leaf.node]
        if term.factors and tap.keeps_shape and self.routes.only_tap(name):
            inputs, slopes = term.factors
            for sink in sinks:
                sink.add_outer(Outer(slopes, inputs, not tap.is_transposed), at)
            return
        for part in parts(self.layout.samples, max(t.entries for _, t in terms), self.tile):
            rows = tap.to_parameter(term, part)
            for other_tap, other in others:
                rows = rows + other_tap.to_parameter(other, part)
            for sink in sinks:
                sink.add(rows, at.within(part))
