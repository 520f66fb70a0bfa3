"""One forward pass, cut in two where the model ends and the loss begins."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gradcost.engine.curvature.forward import twice_differentiable
from gradcost.engine.curvature.graph import kinds, private, probes
from gradcost.engine.curvature.graph.calls import ModuleCalls
from gradcost.engine.curvature.graph.network import (
    Edge,
    Network,
    edge_of,
    in_order,
    is_linear,
    operands_of,
    pull,
)
from gradcost.engine.curvature.graph.private import LEAF, kind_of, shape_of
from gradcost.engine.curvature.loss import (
    AutogradHessian,
    LossHessian,
    OutputHessian,
    SuppliedHessian,
)
from gradcost.engine.models.workload import Workload, mapped, tensors_in
from gradcost.engine.recorder import scope
from gradcost.errors import CurvatureError

_WHOLE_LOSS = "or take hbp's exact blocks of mode hessian, which need no such cut"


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
        for node in [] if last in self.inlets else in_order([last.node], frozenset(self.inlets)):
            if kind_of(node) == private.CUSTOM:
                probes.require_second_derivative(self.network, node, in_operands=True)

    def output_gradients(self) -> dict[Edge, Tensor]:
        found = pull([self.loss], self.inlets, [torch.ones_like(self.loss)])
        return {
            output: self.loss.new_zeros(shape_of(output)) if gradient is None else gradient
            for output, gradient in zip(self.network.outputs, found, strict=True)
        }

    def gradients(self, edges: Sequence[Edge]) -> dict[Edge, Tensor]:
        """One backward pass, as far as these edges need it."""
        if not edges:
            return {}
        if self.inlets == self.network.outputs:
            found = pull([self.loss], edges, [torch.ones_like(self.loss)])
        else:
            found = pull(self.network.outputs, edges, list(self.output_gradients().values()))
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
            read, inlets = _apart(output, roots) if cut and workload.loss else (output, {})
            loss = workload.loss_of(read)
    # Only now, because lazy layers make their parameters in forward.
    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    _require_trainable(loss, parameters)
    if not cut:
        inlets = {edge_of(loss): edge_of(loss)}
    elif workload.loss is None:
        inlets = _own_outputs(loss)
    elif supplied is None:
        inlets = _before_log_softmax(loss, inlets)
    inlets = _those_read(loss, inlets, parameters)
    network = Network(list(inlets), parameters, calls, loss.device, [loss, *roots])
    _require_trainable(loss, network.leaves)
    for node in network.order if substitutes.saw_checkpoint else ():
        if private.has_saved_for_itself(node):
            raise CurvatureError(
                f"{network.title(node)}, is a custom Function in a model that uses checkpointing, "
                "which would run it again in another way. Turn checkpointing off."
            )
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


def _apart(output: Any, roots: list[Tensor]) -> tuple[Any, dict[Edge, Edge]]:
    """Several outputs may depend on each other. The loss gets copies that do not."""
    if len(roots) <= 1:
        return output, {edge_of(root): edge_of(root) for root in roots}
    copies = {id(root): root.detach().requires_grad_().clone() for root in roots}
    inlets = {edge_of(root): edge_of(copies[id(root)]) for root in roots}
    return mapped(output, lambda tensor: copies.get(id(tensor), tensor)), inlets


def _own_outputs(loss: Tensor) -> dict[Edge, Edge]:
    """In a model that computes its own loss, the outputs are what that loss's core reads."""
    nodes = in_order([edge_of(loss).node])
    firsts = [node for node in nodes if kind_of(node) in kinds.LOSS_CORES]
    edges = [edge for node in firsts for edge in operands_of(node) if edge is not None]
    behind = set(in_order(edge.node for edge in edges))
    outputs = [e for node in firsts if node not in behind for e in operands_of(node) if e]
    inner = set(in_order(e.node for edge in outputs for e in operands_of(edge.node) if e))
    after = (node for node in nodes if node not in behind and node not in firsts)
    is_plain = all(is_linear(node) or kind_of(node) == LEAF for node in after)
    if not (outputs and is_plain) or any(edge.node in inner for edge in outputs):
        raise CurvatureError(
            "The model computes its own loss, and no single cross-entropy or squared error shows "
            f"where its output is. Give the loss as a function of the output, {_WHOLE_LOSS}."
        )
    return {edge: edge for edge in outputs}


def _before_log_softmax(loss: Tensor, inlets: dict[Edge, Edge]) -> dict[Edge, Edge]:
    """A loss that is linear in a final log_softmax is cross-entropy. Cut after it, it is flat."""
    if len(inlets) != 1:
        return inlets
    (output,) = inlets
    node = output.node
    while kind_of(node) in kinds.FIXED_MAPS and (behind := operands_of(node)[0]):
        node = behind.node
    if kind_of(node) != "LogSoftmax" or not (logits := operands_of(node)[0]):
        return inlets
    between = in_order([edge_of(loss).node], frozenset([output]))
    return {logits: logits} if all(map(is_linear, between)) else inlets


def _those_read(
    loss: Tensor, inlets: dict[Edge, Edge], parameters: Mapping[str, Tensor]
) -> dict[Edge, Edge]:
    """The outputs that the loss depends on. It may reach no parameter past them."""
    last, stops = edge_of(loss), frozenset(inlets.values())
    nodes = [] if last in stops else in_order([last.node], stops)
    if leaves := {id(node.variable) for node in nodes if kind_of(node) == LEAF}:
        for name in (name for name, parameter in parameters.items() if id(parameter) in leaves):
            raise CurvatureError(
                f"The loss depends on {name} other than through the tensors that the model "
                "returns. A penalty does that, and so does changing the output in place. Leave "
                f"that out, {_WHOLE_LOSS}."
            )
    read = {last, *(edge for node in nodes for edge in operands_of(node))}
    return {output: inlet for output, inlet in inlets.items() if inlet in read}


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


def _require_trainable(loss: Tensor, parameters: dict[Any, Any]) -> None:
    if not (loss.requires_grad and parameters):
        raise CurvatureError(
            "The loss depends on no trainable parameter of the model. Unfreeze one, and run "
            "outside torch.inference_mode."
        )
    if any(isinstance(p, Tensor) and p.is_complex() for p in parameters.values()):
        raise CurvatureError("The model has complex parameters. Curvature is for real ones only.")
