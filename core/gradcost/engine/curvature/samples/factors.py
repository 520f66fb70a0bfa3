"""Kronecker factors: G over a layer's outputs, and A over its inputs or their patches."""

from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from gradcost.engine.curvature.evaluation import Evaluation
from gradcost.engine.curvature.forward import plain_arithmetic, widened
from gradcost.engine.curvature.graph.network import Edge, Network
from gradcost.engine.curvature.graph.private import Node, kind_of, saved, shape_of
from gradcost.engine.curvature.recursion.run import Recursion
from gradcost.engine.curvature.samples.layout import Layout
from gradcost.engine.curvature.samples.patches import Geometry, transposed_windows, windows
from gradcost.engine.curvature.samples.routes import Routes, Tap
from gradcost.engine.curvature.samples.sums import parts
from gradcost.engine.curvature.samples.terms import bias_slopes, inputs_of, is_weight
from gradcost.engine.measure.recorder import scope, span_for_module
from gradcost.spec.techniques.curvature import Curvature, Quantity


class Factors:
    """Sums over the slices of a batch. The parameters of one layer share its G."""

    def __init__(self, samples: int, tile: int) -> None:
        self._samples, self._tile = samples, tile
        self._outers: dict[tuple[Quantity, str], Tensor] = {}
        self._inners: dict[str, Tensor] = {}
        # For each parameter, the name under which its layer's G is kept.
        self._keys: dict[str, str] = {}
        self._flipped: set[str] = set()
        self._counts: Counter[str] = Counter()
        self._layers: dict[Node, str] = {}

    def begin_slice(self, network: Network, routes: Routes, samples: int) -> None:
        self._layers = {}
        for name, tap in covered(network, routes):
            key = self._layers.setdefault(tap.node, name)
            self._counts[name] += samples * (self._keys.setdefault(name, key) == key)
            if kind_of(tap.node) != "Convolution" and not tap.is_transposed:
                self._flipped.add(name)

    def add_slopes(
        self, names: Sequence[Quantity], layout: Layout, node: Node, slopes: Tensor
    ) -> None:
        if node in self._layers:
            rows = bias_slopes(layout, node, slopes)
            for name in names:
                if (total := self._outers.get((name, self._layers[node]))) is None:
                    self._outers[name, self._layers[node]] = rows.T @ rows
                else:
                    total.addmm_(rows.T, rows)

    def add_recursion(self, evaluation: Evaluation) -> None:
        """kfra's G is the averaged recursion's H over the whole batch, summed over positions."""
        network = evaluation.network
        with plain_arithmetic(network.device), scope("kfra", phase="curvature"):
            found = dict(recursion_for_kfra(evaluation).output_factors())
        for name, tap in covered_anywhere(network):
            if tap.node in found and name in self._keys:
                self._outers["kfra", self._keys[name]] = found[tap.node]

    def end_slice(self, network: Network, routes: Routes) -> None:
        for name, tap in covered(network, routes):
            if is_weight(tap.node, tap.place):
                with span_for_module("input factor", name.rpartition(".")[0], "curvature"):
                    self._add_inputs(name, tap.node)
        self._layers = {}

    def covers(self, name: str) -> bool:
        return self._counts[name] == self._samples

    def result(self, quantity: Quantity) -> dict[str, list[Tensor]]:
        found = {}
        for name, key in self._keys.items():
            if self.covers(name) and (quantity, key) in self._outers:
                factors = [self._outers[quantity, key]]
                factors += [self._inners[name]] if name in self._inners else []
                found[name] = factors[::-1] if name in self._flipped else factors
        return found

    def _add_inputs(self, name: str, node: Node) -> None:
        for rows in _patches(node, self._tile):
            if not (is_begun := name in self._inners):
                self._inners[name] = rows.new_empty(rows.shape[1], rows.shape[1])
            self._inners[name].addmm_(rows.T, rows, beta=int(is_begun), alpha=1 / self._samples)


def recursion_for_kfra(evaluation: Evaluation) -> Recursion:
    flags = Curvature(average_input_jacobian=False, average_parameter_jacobian=False)
    return Recursion(evaluation, flags, with_spans=False)


def covered(network: Network, routes: Routes) -> Iterator[tuple[str, Tap]]:
    for name in network.parameters:
        tap = routes.only_tap(name)
        if tap and tap.rule in ("linear", "convolution") and tap.keeps_shape:
            is_grouped = tap.rule == "convolution" and saved(tap.node, "groups") > 1
            is_vector = shape_of(tap.leaf) == shape_of(Edge(tap.node, 0))[1:2]
            # Which ops a recurrent layer runs depends on the device and the dtype.
            is_recurrent = network.calls.maker_of(tap.node).is_recurrent
            if not (is_grouped or is_recurrent) and (is_weight(tap.node, tap.place) or is_vector):
                yield name, tap


def covered_anywhere(network: Network) -> Iterator[tuple[str, Tap]]:
    """The same without following the samples, which that of a single one never needs."""
    return covered(network, Routes(network, Layout(network, 1)))


def factor_entries(network: Network, routes: Routes, quantities: int) -> int:
    entries, layers = 0, set()
    for _, tap in covered(network, routes):
        outputs = shape_of(Edge(tap.node, 0))[1]
        entries += quantities * outputs**2 * (tap.node not in layers)
        entries += (shape_of(tap.leaf).numel() // outputs) ** 2 * is_weight(tap.node, tap.place)
        layers.add(tap.node)
    return entries


def _patches(node: Node, tile: int) -> Iterator[Tensor]:
    inputs = inputs_of(node)
    inputs = inputs.to(widened(inputs.dtype))
    if kind_of(node) != "Convolution":
        yield inputs
        return
    geometry, positions = Geometry.of(node), shape_of(Edge(node, 0))[2:]
    width = inputs.shape[1] * torch.Size(geometry.kernel).numel()
    take = transposed_windows if saved(node, "transposed") else windows
    for part in parts(len(inputs), positions.numel() * width, tile):
        yield take(inputs[part], geometry, positions).reshape(-1, width)
