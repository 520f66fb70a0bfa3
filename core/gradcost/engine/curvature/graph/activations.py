"""Find the elementwise activations of a graph, and their first and second derivatives.

An activation may be many ops, as `x * sigmoid(x)` is. It is the least group of pointwise ops that
has one input, and it goes on for as long as its ops come from one module without children.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from gradcost.engine.curvature.graph import kinds, private, probes
from gradcost.engine.curvature.graph.network import Edge, Network, pull
from gradcost.engine.curvature.graph.private import Node, dtype_of, kind_of, saved, shape_of


@dataclass(frozen=True)
class Activation:
    network: Network
    output: Edge
    input: Edge
    nodes: list[Node]

    @property
    def is_flat(self) -> bool:
        """True if its second derivative is known to be zero."""
        return all(
            kind_of(node) in kinds.FLAT
            or (kind_of(node) == "Mul" and len(self.network.edges_behind(node)) == 1)
            for node in self.nodes
        )

    def slopes(self) -> Tensor:
        """φ'(x)"""
        match self._only_kind():
            case "Sigmoid":
                z: Tensor = saved(self.output.node, "result")
                return torch.addcmul(z, z, z, value=-1)
            case "Tanh":
                return torch.square(saved(self.output.node, "result")).neg_().add_(1)
        output, device = self.output, self.network.device
        ones = torch.ones(shape_of(output), dtype=dtype_of(output), device=device)
        return probes.pull_one(output, self.input, ones)

    def bends(self, gradient: Tensor) -> Tensor:
        """φ''(x) times the gradient at the output."""
        match self._only_kind():
            case "Sigmoid":
                z: Tensor = saved(self.output.node, "result")
                pulled: Tensor = torch.ops.aten.sigmoid_backward.default(gradient, z)
                return pulled.addcmul_(pulled, z, value=-2)
            case "Tanh":
                z = saved(self.output.node, "result")
                return torch.mul(torch.ops.aten.tanh_backward.default(gradient, z), z).mul_(-2)
        probes.require_second_derivatives(self.network, self.nodes, in_operands=True)
        (first,) = pull([self.output], [self.input], [gradient], differentiable=True)
        if first is None or not first.requires_grad:
            return torch.zeros_like(gradient)
        (second,) = pull([first], [self.input], [torch.ones_like(first)])
        return torch.zeros_like(gradient) if second is None else second

    def _only_kind(self) -> str | None:
        return kind_of(self.nodes[0]) if len(self.nodes) == 1 else None


def activation_at(network: Network, last: Node, within: Collection[Node]) -> Activation | None:
    """The activation that ends in this node, if there is one."""
    call = network.calls.maker_of(last)
    found = None
    nodes: list[Node] = []
    # The tensors that the group reads from outside, and how often.
    reads: Counter[Edge] = Counter()
    node = last
    while node in within and is_pointwise(network, node):
        nodes.append(node)
        reads.pop(Edge(node, 0), None)
        reads.update(network.edges_behind(node))
        if any(shape_of(edge) != shape_of(Edge(last, 0)) for edge in reads):
            break
        edge = next(iter(reads))
        if len(reads) > 1:
            edge = min(reads, key=lambda edge: network.position[edge.node])
        else:
            found = Activation(network, Edge(last, 0), edge, nodes.copy())
            if call.has_children or network.calls.maker_of(edge.node) is not call:
                break
        node = edge.node
        if network.uses[node] != reads[edge]:
            break
    return found


def activations_in(network: Network, nodes: list[Node]) -> Iterator[Activation | Node]:
    """Each activation among the nodes, and each node that is part of none."""
    left = set(nodes)
    for node in nodes:
        if node in left:
            activation = activation_at(network, node, left)
            left.difference_update(activation.nodes if activation else [node])
            yield activation or node


def is_pointwise(network: Network, node: Node) -> bool:
    """Whether each entry of its result depends on no other entry of an operand of that shape."""
    kind, edges = kind_of(node), network.edges_behind(node)
    if kind in kinds.POINTWISE:
        return True
    if kind in kinds.BATCH_NORMS:
        return not saved(node, "training")
    if kind in kinds.NOT_POINTWISE or len(edges) != 1 or private.output_count(node) != 1:
        return False
    output = Edge(node, 0)
    if shape_of(output) != shape_of(edges[0]):
        return False
    entries = shape_of(output).numel()
    return kind in kinds.RESHAPES or probes.has_diagonal_jacobian(
        output, edges[0], entries, network.device
    )
