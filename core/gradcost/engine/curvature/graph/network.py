"""The autograd graph between a model's trainable parameters and its outputs.

Hooks on modules would miss `F.relu(x)` and `x + y`, and a tracer must undo in-place ops. The graph
has neither fault: it is exactly what the gradient is computed from.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from gradcost.engine.curvature.graph import kinds
from gradcost.engine.curvature.graph.calls import ModuleCalls
from gradcost.engine.curvature.graph.private import CUSTOM, LEAF, Node, dtype_of, kind_of
from gradcost.errors import CurvatureError

# One tensor of the forward pass: the node of the op that made it, and which result it was.
Edge = GradientEdge


def edge_of(tensor: Tensor) -> Edge:
    node = tensor.grad_fn or torch.autograd.graph.get_gradient_edge(tensor).node
    return Edge(node, tensor.output_nr)


def operands_of(node: Node) -> list[Edge | None]:
    return [None if behind is None else Edge(behind, i) for behind, i in node.next_functions]


def is_linear(node: Node) -> bool:
    """By its name, and in all of its differentiable operands together."""
    kind, (first, *others) = kind_of(node), operands_of(node) or [None]
    is_scaling = (kind == "Mul" and not first) or (kind in ("Mul", "Div") and not any(others))
    return kind in kinds.LINEAR or is_scaling


def pull(
    outputs: Sequence[Edge | Tensor],
    sources: Sequence[Edge | Tensor],
    cotangents: Sequence[Tensor],
    differentiable: bool = False,
) -> tuple[Tensor | None, ...]:
    """A vector-Jacobian product that leaves the graph, and every `.grad`, as they were."""
    return torch.autograd.grad(
        outputs,  # type: ignore[arg-type]
        sources,  # type: ignore[arg-type]
        cotangents,
        retain_graph=True,
        create_graph=differentiable,
        allow_unused=True,
    )


def in_order(roots: Iterable[Node], stops: frozenset[Edge] = frozenset()) -> list[Node]:
    """The roots and all nodes behind them, short of `stops`. Each comes before its operands."""
    finished: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in roots]
    while stack:
        node, is_done = stack.pop()
        if is_done:
            finished.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            for behind, index in node.next_functions:
                if behind is not None and not (stops and Edge(behind, index) in stops):
                    stack.append((behind, False))
    return finished[::-1]


class Network:
    def __init__(
        self,
        outputs: list[Edge],
        parameters: Mapping[str, Tensor],
        calls: ModuleCalls,
        device: torch.device,
        roots: list[Tensor],
    ) -> None:
        self.parameters = parameters
        self.calls = calls
        self.device = device
        # These keep the graph, a custom function's nodes included, without the outputs' values.
        self._roots = list(map(torch.autograd.graph.get_gradient_edge, roots))
        # The parameters that are used, by their nodes.
        self.leaves: dict[Node, str] = {}
        # An operand that depends on no trainable parameter is data, and None.
        self.operands: dict[Node, list[Edge | None]] = {}
        names = {id(parameter): name for name, parameter in parameters.items()}
        for node in reversed(in_order(edge.node for edge in outputs)):
            self._add(node, names)
        self.order = list(reversed(self.operands))
        self.outputs = [edge for edge in outputs if edge.node in self.operands]
        used = (edge for node in self.order for edge in self.edges_behind(node))
        self.uses = Counter(edge.node for edge in (*self.outputs, *used))

    def edges_behind(self, node: Node) -> list[Edge]:
        return [edge for edge in self.operands[node] if edge is not None]

    def title(self, node: Node) -> str:
        return f"{self.calls.maker_of(node)}, in its op {node.name().partition('Backward')[0]}"

    def complex_node(self) -> Node | None:
        return next((node for node in self.order if dtype_of(Edge(node, 0)).is_complex), None)

    @cached_property
    def position(self) -> dict[Node, int]:
        return {node: index for index, node in enumerate(self.order)}

    def is_behind(self, node: Node, front: Node) -> bool:
        """Whether `front` is that node, or depends on it."""
        return bool(self._behind[front] >> self.position[node] & 1)

    def share_a_parameter(self, first: Edge, second: Edge) -> bool:
        # Every node has a parameter behind it.
        return bool(self._behind[first.node] & self._behind[second.node])

    def is_bridge(self, node: Node) -> bool:
        """Whether all that lies behind the node reaches the outputs through it alone."""
        return node in self._bridges

    @cached_property
    def _behind(self) -> dict[Node, int]:
        """As sets of positions, one bit for each."""
        behind: dict[Node, int] = {}
        for node in self.operands:
            behind[node] = 1 << self.position[node]
            for edge in self.edges_behind(node):
                behind[node] |= behind[edge.node]
        return behind

    @cached_property
    def _bridges(self) -> set[Node]:
        users = dict.fromkeys(self.order, 0)
        for node in self.order:
            for edge in self.edges_behind(node):
                users[edge.node] |= 1 << self.position[node]
        users_behind = dict.fromkeys(self.order, 0)
        for node in self.operands:
            for edge in self.edges_behind(node):
                users_behind[node] |= users[edge.node] | users_behind[edge.node]
        return {node for node in self.order if not users_behind[node] & ~self._behind[node]}

    def _add(self, node: Node, names: dict[int, str]) -> None:
        kind = kind_of(node)
        if kind == CUSTOM and node.name() == "CheckpointFunctionBackward":
            raise CurvatureError(
                f"{self.calls.maker_of(node)} uses reentrant checkpointing, which hides its "
                "parameters from the graph. Turn it off, or pass use_reentrant=False."
            )
        operands = [e if e and e.node in self.operands else None for e in operands_of(node)]
        if kind == LEAF and id(node.variable) in names:
            self.leaves[node] = names[id(node.variable)]
        if node in self.leaves or any(operands):
            self.operands[node] = operands
