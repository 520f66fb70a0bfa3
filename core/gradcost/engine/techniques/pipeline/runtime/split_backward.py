"""Zero-bubble's backward in two halves: first for a part's inputs, and later for its weights.

The first half runs the nodes that lead to an input, and keeps the gradient that reaches each one
which also leads to weights. The second runs those nodes again, for their weights alone. A weight
that several nodes lead to is done in the first half, as it could not be reached by one node alone.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from gradcost.engine.measure.recorder.live_tensors import nodes_behind

Node = Any


def backward_to_inputs(
    roots: list[GradientEdge], seeds: list[Tensor], anchor: Tensor
) -> Callable[[], None]:
    """Returns the second half. Every input hangs from `anchor`."""
    leads_to_input = _leading_to(anchor, [root.node for root in roots])
    if not any(leads_to_input.values()):
        return partial(torch.autograd.backward, roots, seeds) if roots else lambda: None
    weights = {
        node: _leaves(child for child in _children(node) if not leads_to_input[child])
        for node, leads in leads_to_input.items()
        if leads
    }
    weights[None] = _leaves(root.node for root in roots if not leads_to_input[root.node])
    users = Counter(leaf for leaves in weights.values() for leaf in leaves)
    later = {
        node: leaves
        for node, leaves in weights.items()
        if node is not None and leaves and all(users[leaf] == 1 for leaf in leaves)
    }
    now = {leaf for node, leaves in weights.items() if node not in later for leaf in leaves}
    kept: list[tuple[Node, tuple[Tensor | None, ...]]] = []
    with ExitStack() as hooks:
        for node in later:
            hooks.enter_context(node.register_prehook(partial(_keep, kept, node)))
        inputs = [anchor, *(leaf.variable for leaf in now)]
        torch.autograd.backward(roots, seeds, retain_graph=bool(later), inputs=inputs)
    return partial(_to_weights, kept, later, roots)


def _keep(kept: list[Any], node: Node, gradients: tuple[Tensor | None, ...]) -> None:
    kept.append((node, gradients))


def _to_weights(kept: list[Any], weights: dict[Node, list[Node]], _owners: object) -> None:
    """`_owners` keeps the graph alive: a custom function's node does not own itself."""
    while kept:
        node, gradients = kept.pop()
        given = [(GradientEdge(node, i), g) for i, g in enumerate(gradients) if g is not None]
        if given:
            # A hook on the node's output has already had its say.
            with node.register_prehook(partial(_instead, gradients)):
                inputs = [leaf.variable for leaf in weights[node]]
                torch.autograd.backward([e for e, _ in given], [g for _, g in given], inputs=inputs)


def _instead(gradients: Any, _: Any) -> Any:
    return gradients


def _children(node: Node) -> list[Node]:
    return [child for child, _ in node.next_functions if child is not None]


def _leading_to(anchor: Tensor, roots: list[Node]) -> dict[Node, bool]:
    leads: dict[Node, bool] = {}
    stack = list(roots)
    while stack:
        node = stack[-1]
        children = _children(node)
        if unvisited := [child for child in children if child not in leads]:
            stack += unvisited
        else:
            is_anchor = not children and getattr(node, "variable", None) is anchor
            leads[stack.pop()] = is_anchor or any(leads[child] for child in children)
    return leads


def _leaves(nodes: Iterable[Node]) -> list[Node]:
    behind = nodes_behind(list(nodes))
    return [node for node in behind if hasattr(node, "variable") and not _children(node)]
