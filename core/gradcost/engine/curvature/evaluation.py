"""One forward pass, cut in two where the model ends and the loss begins."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gradcost.engine.curvature.forward import twice_differentiable
from gradcost.engine.curvature.graph import private, probes
from gradcost.engine.curvature.graph.calls import ModuleCalls
from gradcost.engine.curvature.graph.network import Edge, Network, edge_of, in_order, pull
from gradcost.engine.curvature.graph.private import shape_of
from gradcost.engine.curvature.loss import (
    AutogradHessian,
    LossHessian,
    OutputHessian,
    SuppliedHessian,
)
from gradcost.engine.curvature.outputs import apart, before_log_softmax, own_outputs, those_read
from gradcost.engine.measure.recorder import scope
from gradcost.engine.models.workload import Workload, mapped, tensors_in
from gradcost.errors import CurvatureError


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    model: nn.Module
    loss: Tensor
    network: Network
    # None where the network ends in the loss itself.
    hessian: LossHessian | None
    samples: int
    # What the loss reads in place of each of the network's outputs. Mostly the output itself.
    inlets: list[Edge]
    # The differentiable tensors that the model returned.
    returned: list[Edge]

    def require_second_derivative_of_loss(self) -> None:
        last = edge_of(self.loss)
        nodes = [] if last in self.inlets else in_order([last.node], frozenset(self.inlets))
        probes.require_second_derivatives(self.network, nodes, in_operands=True)

    def output_gradients(self) -> dict[Edge, Tensor]:
        found = pull([self.loss], self.inlets, [torch.ones_like(self.loss)])
        return self._or_zeros(self.network.outputs, found)

    def gradients(self, edges: Sequence[Edge]) -> dict[Edge, Tensor]:
        """One backward pass, as far as these edges need it."""
        if not edges:
            return {}
        if self.inlets == self.network.outputs:
            found = pull([self.loss], edges, [torch.ones_like(self.loss)])
        else:
            found = pull(self.network.outputs, edges, list(self.output_gradients().values()))
        return self._or_zeros(edges, found)

    def _or_zeros(
        self, edges: Sequence[Edge], found: Sequence[Tensor | None]
    ) -> dict[Edge, Tensor]:
        return {
            edge: self.loss.new_zeros(shape_of(edge)) if gradient is None else gradient
            for edge, gradient in zip(edges, found, strict=True)
        }


def evaluate(
    workload: Workload,
    cut: bool,
    supplied: OutputHessian | None = None,
    fuses_attention: bool = False,
) -> Evaluation:
    """Without `cut`, the loss counts as part of the network."""
    model = workload.model
    calls = ModuleCalls(model)
    with twice_differentiable(model, fuses_attention) as substitutes:
        with scope("forward"), calls.followed():
            output = workload.forward()
        with scope("loss"):
            roots = [tensor for tensor in tensors_in(output) if tensor.requires_grad]
            read, inlets = apart(output, roots) if cut and workload.loss else (output, {})
            loss = workload.loss_of(read)
    # Only now, because lazy layers make their parameters in forward.
    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    _require_trainable(loss, parameters)
    if not cut:
        inlets = {edge_of(loss): edge_of(loss)}
    elif workload.loss is None:
        inlets = own_outputs(loss)
    elif supplied is None:
        inlets = before_log_softmax(loss, inlets)
    inlets = those_read(loss, inlets, parameters)
    network = Network(list(inlets), parameters, calls, loss.device, [loss, *roots])
    _require_trainable(loss, network.leaves)
    if substitutes.saw_checkpoint:
        _refuse_custom_functions(network)
    ends = [inlets[edge] for edge in network.outputs]
    samples = _samples(workload, network.outputs[0])
    hessian: LossHessian | None = AutogradHessian(loss, ends) if cut else None
    if supplied is not None:
        matrix = (
            supplied(mapped(output, Tensor.detach), workload.target)
            if callable(supplied)
            else supplied
        )
        hessian = SuppliedHessian(matrix, network.outputs, samples)
    return Evaluation(
        model=model,
        loss=loss,
        network=network,
        hessian=hessian,
        samples=samples,
        inlets=ends,
        returned=list(map(edge_of, roots)),
    )


def _samples(workload: Workload, output: Edge) -> int:
    """An output may have several rows for each sample, as that of a language model has."""
    shape = shape_of(output)
    if not shape.numel():
        raise CurvatureError("The model's output is empty. Give it at least one sample.")
    rows = (shape or (1,))[0]
    lengths = [len(tensor) for tensor in tensors_in(workload.inputs) if tensor.dim()]
    # A vector whose length no input shares is the output for a sample without a batch axis.
    otherwise = 1 if lengths and len(shape) == 1 else rows
    return max((length for length in lengths if length and rows % length == 0), default=otherwise)


def _refuse_custom_functions(network: Network) -> None:
    for node in filter(private.has_saved_for_itself, network.order):
        raise CurvatureError(
            f"{network.title(node)}, is a custom Function in a model that uses checkpointing, "
            "which would run it again in another way. Turn checkpointing off."
        )


def _require_trainable(loss: Tensor, parameters: dict[Any, Any]) -> None:
    if not (loss.requires_grad and parameters):
        raise CurvatureError(
            "The loss depends on no trainable parameter of the model. Unfreeze one, and run "
            "outside torch.inference_mode."
        )
    if any(isinstance(p, Tensor) and p.is_complex() for p in parameters.values()):
        raise CurvatureError("The model has complex parameters. Curvature is for real ones only.")
