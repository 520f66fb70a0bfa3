"""What the model's own curvature adds to the Gauss-Newton diagonal.

An activation adds J_aᵀ diag(r) J_a, which takes a backward pass for each of its units. In a
perceptron those passes are a few matrix products. Any other curvature takes a Hessian-vector
product for each entry of each parameter.
"""

import torch
from torch import Tensor

from gradcost.engine.curvature.backprop import exact_blocks
from gradcost.engine.curvature.evaluation import Evaluation
from gradcost.engine.curvature.graph import probes
from gradcost.engine.curvature.graph.activations import Activation, activations_in
from gradcost.engine.curvature.graph.network import Edge
from gradcost.engine.curvature.graph.private import shape_of
from gradcost.engine.curvature.pace import paced
from gradcost.engine.curvature.samples.layout import by_sample, from_samples
from gradcost.engine.curvature.samples.perceptron import Perceptron, Sinks
from gradcost.engine.curvature.samples.sums import Place
from gradcost.engine.curvature.samples.sweep import Sweep
from gradcost.engine.measure.recorder import span_for_module


class OwnCurvature:
    def __init__(self, evaluation: Evaluation, sweep: Sweep, perceptron: Perceptron | None) -> None:
        self._evaluation, self._sweep, self._perceptron = evaluation, sweep, perceptron
        network, layout = sweep.network, sweep.layout
        found = list(activations_in(network, network.order))
        self._activations = [a for a in found if isinstance(a, Activation) and not a.is_flat]
        others = [node for node in found if not isinstance(node, Activation)]
        self.is_by_entries = (
            bool(network.complex_node())
            or any(layout.outer(a.input) is None for a in self._activations)
            or any(probes.is_curved(network, node) for node in others)
        )

    def passes(self) -> int:
        if self.is_by_entries:
            return sum(parameter.numel() for parameter in self._sweep.network.parameters.values())
        units = sum(shape_of(activation.input).numel() for activation in self._activations)
        return 0 if self._perceptron else units // self._sweep.layout.samples

    def add(self, sinks: Sinks, at: Place, weight: float) -> None:
        """By entries, this adds the whole diagonal, and else all but the Gauss-Newton part."""
        if self.is_by_entries:
            self._by_entries(sinks, at, weight)
            return
        gradients = self._evaluation.gradients([a.output for a in self._activations])
        bends = {a.output: a.bends(gradients.pop(a.output)) * weight for a in self._activations}
        if self._perceptron and bends:
            self._perceptron.add(None, bends, sinks, at)
            return
        for activation in self._activations:
            self._by_units(activation.input, bends.pop(activation.output), sinks, at)

    def _by_entries(self, sinks: Sinks, at: Place, weight: float) -> None:
        for block in exact_blocks(self._evaluation, "hessian"):
            name, shape, *_ = block.subject
            diagonal, unit = block.subject.zeros(block.size), block.subject.zeros(block.size)
            with span_for_module("Hessian by entries", name.rpartition(".")[0], "curvature"):
                for index in paced(range(block.size), block.size, f"entries of {name}"):
                    unit[index] = weight
                    diagonal[index] = block.times(unit.view(shape)).reshape(-1)[index]
                    unit[index] = 0
            for sink in sinks[name]:
                sink.add_squares(diagonal.view(1, *shape), at)

    def _by_units(self, edge: Edge, bends: Tensor, sinks: Sinks, at: Place) -> None:
        layout = self._sweep.layout
        outer = layout.outer(edge) or 1
        bends = by_sample(bends, outer, layout.samples)
        units = bends.any(0).nonzero()[:, 0].tolist()
        for unit in paced(units, len(units), "backward passes from an activation's units"):
            column = torch.zeros_like(bends)
            column[:, unit] = 1
            starts = {edge: from_samples(column, outer, shape_of(edge))}
            self._sweep.run(starts, sinks, at._replace(weights=bends[:, unit]))
