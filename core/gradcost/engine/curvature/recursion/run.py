"""Pass H from the loss to the first trainable layer (Dangel, Harmeling and Hennig, 2020)."""

from collections.abc import Iterator

import torch
from torch import Tensor

from gradcost.engine.curvature.blocks.base import Block
from gradcost.engine.curvature.blocks.span import Span
from gradcost.engine.curvature.evaluation import Evaluation
from gradcost.engine.curvature.graph.network import Edge, edge_of
from gradcost.engine.curvature.graph.private import Node, shape_of
from gradcost.engine.curvature.graph.region import fresh
from gradcost.engine.curvature.memory import matrix_words, require_memory
from gradcost.engine.curvature.recursion.chain import NoRecursionError, layers_of
from gradcost.engine.curvature.recursion.forms import Form, forms_of
from gradcost.engine.curvature.recursion.hessians import Factor, Hessian, Matrix, OfLoss, row_by_row
from gradcost.engine.curvature.recursion.layer import Layer, Setting
from gradcost.engine.measure.recorder import scope, span_for_module
from gradcost.engine.measure.recorder.live_tensors import kept_by
from gradcost.errors import CurvatureError
from gradcost.spec.techniques.curvature import Curvature

_WAY_OUT = (
    "Use exact blocks, which need no matrix, or freeze this layer and those before it, or give "
    "the model smaller inputs."
)
_BY_AVERAGING = " With average_input_jacobian, the recursion needs no such matrix either."


class Recursion:
    """Making one raises `NoRecursionError` if the model has none, or if it would not fit."""

    def __init__(self, evaluation: Evaluation, curvature: Curvature, with_spans: bool) -> None:
        network = evaluation.network
        self._evaluation = evaluation
        self._setting = Setting(network, evaluation.samples, curvature, with_spans)
        self._layers = list(layers_of(self._setting))
        assert evaluation.hessian
        if not evaluation.hessian.is_by_sample(evaluation.samples):
            raise NoRecursionError(
                "The loss is no sum over the samples, so it has no Hessian for each of them.",
                "Use exact blocks, or supply an output_hessian.",
            )
        self._forms = forms_of(self._layers, curvature.average_input_jacobian)
        self.is_deferred = "products" in self._forms
        self.spanned = {layer.spanned for layer in self._layers}
        # Filled along with the blocks.
        self.spans: dict[str, Span] = {}
        is_double = any(p.dtype == torch.float64 for p in network.parameters.values())
        self._dtype = torch.float64 if is_double else torch.float32
        self.needed_bytes = self._most_entries() * self._dtype.itemsize
        self._require_memory()

    def is_small(self) -> bool:
        """Whether H is a matrix of no great size at every layer, whatever the flags."""
        return set(forms_of(self._layers, averages_inputs=True)) <= {"matrix"}

    def edges(self) -> list[Edge]:
        """Where it needs the gradient of the loss."""
        return [layer.output for layer in self._layers if layer.needs_gradient]

    def blocks(self, gradients: dict[Edge, Tensor]) -> Iterator[Block]:
        """Runs once. It lets go of each layer and each gradient when it is past them."""
        hessian = self._loss_hessian()
        while self._layers:
            layer, form = self._layers.pop(0), self._forms.pop(0)
            if layer.needs_gradient:
                layer.take(gradients.pop(layer.output))
            with span_for_module(f"hbp {layer.call.class_name}", layer.call.path, "curvature"):
                whole = Matrix(hessian.dense()) if layer.needs_matrix else hessian
                found = list(layer.blocks(whole))
                if span := layer.span(whole):
                    self.spans[span.subject.name] = span
                if layer.input is not None:
                    goes_on = form == self._forms[0] == "factor"
                    hessian = _pulled(layer, hessian if goes_on else whole, self._forms[0])
                del whole
            yield from found

    def output_factors(self) -> Iterator[tuple[Node, Tensor]]:
        """In place of `blocks`: H at each Linear and convolution op, summed over positions."""
        matrix = self._loss_hessian().dense()
        for layer in self._layers:
            with span_for_module(f"hbp {layer.call.class_name}", layer.call.path, "curvature"):
                factor = layer.output_factor(matrix)
                if layer.input is not None:
                    matrix = layer.pull(matrix)
            if factor is not None:
                yield layer.output.node, factor

    def _loss_hessian(self) -> Hessian:
        evaluation, device = self._evaluation, self._evaluation.network.device
        hessian, samples, dtype = evaluation.hessian, evaluation.samples, self._dtype
        assert hessian
        if self._forms[0] == "matrix" or hessian.is_supplied:
            with scope("loss Hessian"):
                matrix = hessian.summed(samples, dtype)
            return Matrix(matrix.to(device).contiguous())
        shape, last = shape_of(evaluation.network.outputs[0]), edge_of(evaluation.loss).node

        def times(row: Tensor) -> Tensor:
            with fresh():
                (product,) = hessian.multiply([row.expand(samples, -1).reshape(shape)])
            return product.reshape(samples, -1).sum(0, dtype=row.dtype)

        like = torch.empty(0, dtype=dtype, device=device)
        return OfLoss(self._layers[0].outputs, like, row_by_row(times), lambda: kept_by([last]))

    def _with_matrices(self) -> list[Layer]:
        layers = zip(self._layers, self._forms, strict=True)
        return [layer for layer, form in layers if form == "matrix" or layer.needs_matrix]

    def _most_entries(self) -> int:
        kept = most = 0
        pulled = {a for a, b in zip(self._layers, self._forms[1:], strict=False) if b == "matrix"}
        for layer in self._with_matrices():
            working = layer.working_entries() if layer in pulled else 0
            most = max(most, kept + layer.outputs**2 + working)
            kept += layer.kept_entries()
        return most

    def _require_memory(self) -> None:
        if not self.needed_bytes:
            return
        # The layer that puts out the largest matrix is the one to change.
        layer = max(reversed(self._with_matrices()), key=lambda layer: layer.outputs)
        what = (
            f"{layer.call} puts out {layer.outputs:,} numbers a sample, so the averaged "
            f"recursion needs {matrix_words(layer.outputs, self._dtype)} there."
        )
        try:
            require_memory(self.needed_bytes, self._setting.network.device, what, "")
        except CurvatureError as error:
            could_average = not (
                self._setting.curvature.average_input_jacobian or layer.needs_matrix
            )
            way_out = _WAY_OUT + _BY_AVERAGING * could_average
            raise NoRecursionError(str(error).strip(), way_out) from None


def _pulled(layer: Layer, hessian: Hessian, form: Form) -> Hessian:
    if form == "matrix":
        return Matrix(layer.pull(hessian.dense()))
    if form == "factor" and not isinstance(hessian, Factor):
        hessian = Factor.of(hessian.dense())
    jacobian = layer.jacobian(hessian.dtype)
    return hessian.through(jacobian) if form == "factor" else hessian.behind(jacobian)
