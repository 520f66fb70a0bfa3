"""Ask a part of the graph what its name does not tell.

Each question has an exact answer: an entry that does not depend on another has a derivative of
exactly zero. The vectors are drawn apart from the user's random state.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch
from torch import Tensor

from gradcost.engine.curvature.graph import kinds, private
from gradcost.engine.curvature.graph.network import Edge, Network, pull
from gradcost.engine.curvature.graph.private import Node, dtype_of, kind_of, shape_of
from gradcost.engine.curvature.pace import paced
from gradcost.errors import CurvatureError

LinearMap = Callable[[Tensor], Tensor]


def noise(edge: Edge, device: torch.device, seed: int = 0) -> Tensor:
    generator = torch.Generator(device).manual_seed(seed)
    return torch.randn(shape_of(edge), dtype=dtype_of(edge), device=device, generator=generator)


def units(like: Tensor, samples: int, size: int) -> Iterator[Tensor]:
    """Each unit vector, once for every sample."""
    for index in paced(range(size), size, "passes through a layer, one for each of its units"):
        unit = like.new_zeros(samples, size)
        unit[:, index] = 1
        yield unit


def pull_one(output: Edge, source: Edge, cotangent: Tensor) -> Tensor:
    (pulled,) = pull([output], [source], [cotangent.reshape(shape_of(output))])
    return cotangent.new_zeros(shape_of(source)) if pulled is None else pulled


def keeps_apart(apply: LinearMap, vector: Tensor, parts: int) -> bool:
    """Whether each of so many equal parts of the result depends on the same part alone."""
    return not any(result[~kept].any() for kept, result in _by_halves(apply, vector, parts))


def has_diagonal_jacobian(output: Edge, source: Edge, parts: int, device: torch.device) -> bool:
    """Diagonal in blocks, so many of them. One that is zero proves nothing, and is not."""
    apply, vector = partial(pull_one, output, source), noise(output, device)
    return keeps_apart(apply, vector, parts) and bool(apply(vector).any())


def mixes(output: Edge, source: Edge, parts: int, device: torch.device) -> bool:
    """Whether an entry of the source reaches two parts of the output. Reordering does not."""
    halves = _by_halves(partial(pull_one, output, source), noise(output, device), parts)
    pairs = zip(halves, halves, strict=True)
    return any(((first != 0) & (second != 0)).any() for (_, first), (_, second) in pairs)


def _by_halves(apply: LinearMap, vector: Tensor, parts: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Any two parts differ in a bit of their numbers, so a round has one without the other."""
    numbers = torch.arange(parts, device=vector.device)
    for bit in range((parts - 1).bit_length()):
        for side in (0, 1):
            kept = (numbers >> bit & 1) == side
            yield kept, apply(vector.reshape(parts, -1) * kept[:, None]).reshape(parts, -1)


def is_curved(network: Network, node: Node) -> bool:
    """Whether the op has a second derivative that shows in the block of some parameter."""
    kind, operands = kind_of(node), network.operands[node]
    if kind in kinds.FLAT:
        return False
    # For each operand, those that depend on a parameter that it depends on too.
    related = {
        index: [other for other in operands if other and network.share_a_parameter(edge, other)]
        for index, edge in enumerate(operands)
        if edge is not None
    }
    if kind in kinds.PRODUCTS:
        return any(len(edges) > 1 for edges in related.values())
    with torch.enable_grad():
        firsts = private.partials(node, _cotangents(node, network.device))
    for index, edges in related.items():
        first, edge = firsts[index], operands[index]
        if first is not None and edge is not None and first.requires_grad:
            direction = noise(edge, network.device, seed=1).expand_as(first)
            if any(s is not None and s.any() for s in pull([first], edges, [direction])):
                return True
    return False


def require_second_derivatives(network: Network, nodes: Iterable[Node], in_operands: bool) -> None:
    """Autograd takes a custom `backward` that it cannot differentiate for a constant, silently."""
    for node in nodes:
        if kind_of(node) == private.CUSTOM:
            _require_second_derivative(network, node, in_operands)


def _require_second_derivative(network: Network, node: Node, in_operands: bool) -> None:
    cotangents = [vector.requires_grad_() for vector in _cotangents(node, network.device)]
    with torch.enable_grad():
        try:
            firsts = [f for f in private.partials(node, cotangents) if f is not None]
            size = sum(first.double().square().sum() for first in firsts)
            # Of a linear map that is differentiated rightly, <w, d|Jw|²/dw> is 2 |Jw|².
            slopes = torch.autograd.grad(size, cotangents, materialize_grads=True)  # type: ignore[arg-type]
            twice = sum((s.double() * w).sum() for s, w in zip(slopes, cotangents, strict=True))
            rounding = max(torch.finfo(w.dtype).eps for w in cotangents) ** 0.5
            is_right = abs(twice - 2 * size) <= rounding * size
        except RuntimeError:
            is_right = False
    if not is_right or (in_operands and _keeps_results_of_its_own(node)):
        raise CurvatureError(
            f"{network.title(node)}, has a backward that autograd cannot differentiate. "
            "Write it with torch ops on its saved inputs and outputs, or without a Function."
        )


def _keeps_results_of_its_own(node: Node) -> bool:
    """What a `forward` computed on the way has no history, so it looks constant in the input."""
    kept = [*node.saved_tensors, *vars(node).values()]
    return any(
        isinstance(t, Tensor) and t.is_floating_point() and not t.requires_grad for t in kept
    )


def _cotangents(node: Node, device: torch.device) -> list[Tensor]:
    return [noise(Edge(node, index), device) for index in range(private.output_count(node))]
