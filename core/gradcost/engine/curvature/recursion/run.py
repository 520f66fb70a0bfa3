"""Pass H from the loss to the first trainable layer (Dangel, Harmeling and Hennig, 2020)."""

from collections.abc import Iterator

import torch
from torch import Tensor

from gradcost.engine.curvature.blocks.base import Block
from gradcost.engine.curvature.blocks.span import Span
from gradcost.engine.curvature.evaluation import Evaluation
from gradcost.engine.curvature.graph.network import Edge
from gradcost.engine.curvature.graph.private import Node
from gradcost.engine.curvature.memory import matrix_words, require_memory
from gradcost.engine.curvature.recursion.chain import layers_of
from gradcost.engine.curvature.recursion.layer import Setting
from gradcost.engine.measure.recorder import scope, span_for_module
from gradcost.spec.techniques.curvature import Curvature

_WAY_OUT = (
    "Use exact blocks, which need no matrix, or freeze this layer and those before it, or give "
    "the model smaller inputs."
)


class Recursion:
    def __init__(self, evaluation: Evaluation, curvature: Curvature, with_spans: bool) -> None:
        network = evaluation.network
        self._evaluation = evaluation
        self._setting = Setting(network, evaluation.samples, curvature, with_spans)
        self._layers = list(layers_of(self._setting))
        self.spanned = {layer.spanned for layer in self._layers}
        # Filled along with the blocks.
        self.spans: dict[str, Span] = {}
        is_double = any(p.dtype == torch.float64 for p in network.parameters.values())
        self._dtype = torch.float64 if is_double else torch.float32
        self.needed_bytes = self._most_entries() * self._dtype.itemsize
        self._require_memory()

    def edges(self) -> list[Edge]:
        """Where it needs the gradient of the loss."""
        return [layer.output for layer in self._layers if layer.needs_gradient]

    def blocks(self, gradients: dict[Edge, Tensor]) -> Iterator[Block]:
        """Runs once. It lets go of each layer and each gradient when it is past them."""
        matrix = self._loss_hessian()
        while self._layers:
            layer = self._layers.pop(0)
            if layer.needs_gradient:
                layer.take(gradients.pop(layer.output))
            with span_for_module(f"hbp {layer.call.class_name}", layer.call.path, "curvature"):
                found = list(layer.blocks(matrix))
                if span := layer.span(matrix):
                    self.spans[span.subject.name] = span
                if layer.input is not None:
                    matrix = layer.pull(matrix)
            yield from found

    def output_factors(self) -> Iterator[tuple[Node, Tensor]]:
        """In place of `blocks`: H at each Linear and convolution op, summed over positions."""
        matrix = self._loss_hessian()
        for layer in self._layers:
            with span_for_module(f"hbp {layer.call.class_name}", layer.call.path, "curvature"):
                factor = layer.output_factor(matrix)
                if layer.input is not None:
                    matrix = layer.pull(matrix)
            if factor is not None:
                yield layer.output.node, factor

    def _loss_hessian(self) -> Tensor:
        evaluation = self._evaluation
        assert evaluation.hessian
        with scope("loss Hessian"):
            matrix = evaluation.hessian.summed(evaluation.samples, self._dtype)
        return matrix.to(evaluation.network.device).contiguous()

    def _most_entries(self) -> int:
        kept = most = 0
        for layer in self._layers:
            most = max(most, kept + layer.outputs**2 + layer.working_entries())
            kept += layer.kept_entries()
        return most

    def _require_memory(self) -> None:
        if self.needed_bytes:
            # The layer that puts out the largest matrix is the one to change.
            layer = max(reversed(self._layers), key=lambda layer: layer.outputs)
            what = (
                f"{layer.call} puts out {layer.outputs:,} numbers a sample, so the averaged "
                f"recursion needs {matrix_words(layer.outputs, self._dtype)} there."
            )
            device = self._setting.network.device
            require_memory(self.needed_bytes, device, what, _WAY_OUT)
