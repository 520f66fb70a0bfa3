"""Curvature diagonals of a perceptron: Linear layers and activations in a row.

Its backward passes are so short that running them one by one is mostly overhead. Here all columns
of a few samples go through each layer in one matrix product.
"""

from collections.abc import Mapping, Sequence
from typing import Self

import torch
from torch import Tensor

from gradcost.engine.curvature.forward import widened
from gradcost.engine.curvature.graph.activations import Activation, activation_at
from gradcost.engine.curvature.graph.network import Edge
from gradcost.engine.curvature.graph.private import Node, kind_of, saved, shape_of
from gradcost.engine.curvature.pace import paced
from gradcost.engine.curvature.samples.sums import Outer, Place, Squares, parts
from gradcost.engine.curvature.samples.sweep import Sweep
from gradcost.engine.curvature.samples.terms import inputs_of, is_weight
from gradcost.engine.measure.recorder import span_for_module

Sinks = Mapping[str, Sequence[Squares]]


class Perceptron:
    def __init__(self, sweep: Sweep, links: list[Activation | Node]) -> None:
        """The links are activations and the nodes of Linear layers, the last first."""
        self._sweep, self._links = sweep, links
        self._layers: list[Node] = [link for link in links if not isinstance(link, Activation)]
        self._activations = [link for link in links if isinstance(link, Activation)]

    @classmethod
    def of(cls, sweep: Sweep) -> Self | None:
        network, routes = sweep.network, sweep.routes
        taps = [routes.only_tap(name) for name in network.leaves.values()]
        if not all(tap and tap.rule == "linear" and tap.keeps_shape for tap in taps):
            return None
        links: list[Activation | Node] = []
        edge: Edge | None = network.outputs[0]
        while edge is not None:
            shape, kind = shape_of(edge), kind_of(edge.node)
            if len(shape) != 2 or shape[0] != sweep.layout.samples:
                return None
            if kind == "Mm" or (kind == "Addmm" and saved(edge.node, "alpha") == 1):
                links.append(edge.node)
                edge = network.operands[edge.node][kind == "Addmm"]
            elif activation := activation_at(network, edge.node, network.operands):
                links.append(activation)
                edge = activation.input
            else:
                return None
        found = cls(sweep, links)
        return found if {tap.node for tap in taps if tap} <= set(found._layers) else None

    def add(
        self, columns: Tensor | None, bends: Mapping[Edge, Tensor], sinks: Sinks, at: Place
    ) -> None:
        """The diagonal from `columns`, [samples, count, outputs], and the activations' `bends`."""
        sweep, first = self._sweep, next(iter(self._sweep.network.parameters.values()))
        dtype = widened(first.dtype)
        slopes = {a.output: a.slopes().to(dtype) for a in self._activations}
        diagonals = {n: first.new_zeros(shape_of(Edge(n, 0)), dtype=dtype) for n in self._layers}
        widths = [diagonal.shape[1] for diagonal in diagonals.values()]
        count = sum(widths[:-2]) * bool(bends) + (0 if columns is None else columns.shape[1])
        some = list(parts(sweep.layout.samples, count * max(widths), sweep.tile))
        for part in paced(some, len(some), "groups of samples"):
            curvature = _Columns(None if columns is None else columns[part].to(dtype))
            for link in self._links:
                if isinstance(link, Activation):
                    own = bends.get(link.output)
                    curvature.activate(
                        slopes[link.output][part], None if own is None else own[part]
                    )
                else:
                    self._through(link, curvature, diagonals[link][part])
        for name, (tap,) in sweep.routes.taps.items():
            squares = diagonals[tap.node]
            for sink in sinks[name]:
                if is_weight(tap.node, tap.place):
                    inputs = inputs_of(tap.node).to(dtype)
                    sink.add_squared_slopes(Outer(squares, inputs, not tap.is_transposed), at)
                else:
                    sink.add_squares(squares.reshape(-1, *shape_of(tap.leaf)), at)

    def _through(self, layer: Node, curvature: "_Columns", diagonal: Tensor) -> None:
        with span_for_module(
            "columns", self._sweep.network.calls.maker_of(layer).path, "curvature"
        ):
            curvature.add_diagonal_to(diagonal)
            if layer is not self._layers[-1]:
                weight = saved(layer, "mat2").T.to(diagonal.dtype)
                curvature.pull(weight, layer is self._layers[-2])


class _Columns:
    """For each sample, the matrix diag(diagonal) + Σ_k weights_k v_k v_kᵀ."""

    def __init__(self, columns: Tensor | None) -> None:
        self._diagonal: Tensor | None = None
        self._groups = [] if columns is None else [(torch.ones_like(columns[..., 0]), columns)]

    def activate(self, slopes: Tensor, bends: Tensor | None) -> None:
        self._groups = [(weights, v * slopes[:, None]) for weights, v in self._groups]
        if self._diagonal is not None:
            self._diagonal = self._diagonal * slopes.square()
        if bends is not None:
            bends = bends.to(slopes.dtype)
            self._diagonal = bends if self._diagonal is None else self._diagonal + bends

    def add_diagonal_to(self, total: Tensor) -> None:
        if self._diagonal is not None:
            total.add_(self._diagonal)
        for weights, v in self._groups:
            total.add_((weights[:, None] @ v.square())[:, 0])

    def pull(self, weight: Tensor, is_last: bool) -> None:
        """After the last pull only the diagonal is read, so no columns are made for it."""
        self._groups = [(weights, v @ weight) for weights, v in self._groups]
        if self._diagonal is not None and is_last:
            self._diagonal = self._diagonal @ weight.square()
        elif self._diagonal is not None:
            self._groups.append((self._diagonal, weight[None]))
            self._diagonal = None
