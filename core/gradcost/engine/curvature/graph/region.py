"""Curvature products through any part of a graph, without forming a matrix.

For a source θ, with J the Jacobian of the outputs and W a matrix over them, the product is

    Jᵀ W J v  +  the region's own curvature times v.

The whole network with the loss Hessian for W gives the exact blocks. A residual block with the
recursion's matrix for W gives its averaged ones.

Jᵀu is linear in u, so differentiating it by u gives J v. That graph is built once. Each product
then runs only the tangent half of a forward pass, where forward mode would run both halves.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from gradcost.engine.curvature.graph import private, probes
from gradcost.engine.curvature.graph.activations import Activation, activations_in
from gradcost.engine.curvature.graph.network import Edge, Network, pull
from gradcost.engine.curvature.graph.private import Node, shape_of
from gradcost.engine.measure.recorder import scope
from gradcost.engine.measure.recorder.live_tensors import kept_by
from gradcost.errors import CurvatureError
from gradcost.spec.techniques.curvature import Mode

# From a tangent of each output to a cotangent of each.
Weigh = Callable[[list[Tensor]], list[Tensor]]

# What each mode keeps of an activation's second derivative.
KEPT_BENDS: dict[Mode, Callable[[Tensor], Tensor]] = {
    "hessian": lambda bends: bends,
    "clip": torch.relu,
    "abs": torch.abs,
}

_STALE = (
    "A weight or an input was changed in place after the forward pass, and this block reads it. "
    "Solve every block before updating a parameter, or call hbp again."
)


class Region:
    def __init__(
        self,
        network: Network,
        nodes: list[Node],
        gradients: dict[Edge, Tensor],
        sources: list[Edge],
        mode: Mode,
    ) -> None:
        """`gradients` has the outputs, and the gradient of the loss at each."""
        _require_products(network, nodes, mode)
        self._network = network
        self._outputs = list(gradients)
        self._is_hessian = mode == "hessian"
        # The inputs of the activations whose curvature counts, and that curvature.
        self._taps: list[Edge] = []
        self._bends: list[Tensor] = []
        if mode in ("clip", "abs"):
            self._tap(curved_activations(network, nodes, mode), gradients, mode)
        stand_ins = [*gradients.values(), *self._bends]
        self._cotangents = [tensor.detach().requires_grad_() for tensor in stand_ins]
        pulled = pull([*self._outputs, *self._taps], sources, self._cotangents, True)
        # Only their history is needed, and their values are as large as the model.
        self._pulled = {
            source: torch.autograd.graph.get_gradient_edge(tensor)
            for source, tensor in zip(sources, pulled, strict=True)
            if tensor is not None and tensor.requires_grad
        }

    @property
    def has_own_curvature(self) -> bool:
        return self._is_hessian or bool(self._taps)

    def product(self, source: Edge, vector: Tensor, weigh: Weigh | None) -> Tensor:
        """Without `weigh`, the region's own curvature alone."""
        with fresh(), scope("product", phase="curvature"):
            terms = [term for term in self._terms(source, vector, weigh) if term is not None]
        total = terms[0] if len(terms) == 1 else sum(terms, torch.zeros_like(vector))
        return total.to_dense().to(vector.dtype)

    def push(self, source: Edge, vector: Tensor) -> Tensor:
        """J v, of a region with one output."""
        stand_in, tangent = self._cotangents[0], None
        if source in self._pulled:
            with fresh():
                shaped = vector.reshape(shape_of(source))
                (tangent,) = pull([self._pulled[source]], [stand_in], [shaped])
        return torch.zeros_like(stand_in) if tangent is None else tangent

    def tensors(self) -> Iterator[Tensor]:
        yield from self._cotangents
        yield from kept_by([edge.node for edge in (*self._outputs, *self._pulled.values())])

    def _terms(self, source: Edge, vector: Tensor, weigh: Weigh | None) -> Sequence[Tensor | None]:
        if source not in self._pulled:
            return []
        count = len(self._outputs)
        skipped = 0 if weigh else count
        stand_ins = self._cotangents[skipped:]
        wanted: list[Edge | Tensor] = [*stand_ins, *[source] * self._is_hessian]
        found = pull([self._pulled[source]], wanted, [vector.reshape(shape_of(source))])
        tangents = [
            torch.zeros_like(stand_in) if tangent is None else tangent
            for stand_in, tangent in zip(stand_ins, found, strict=False)
        ]
        cotangents = weigh(tangents[:count]) if weigh else []
        cotangents += map(torch.mul, self._bends, tangents[count - skipped :])
        ends = [*self._outputs[skipped:], *self._taps]
        return [*found[len(stand_ins) :], *(pull(ends, [source], cotangents) if ends else ())]

    def _tap(self, found: list[Activation], gradients: dict[Edge, Tensor], mode: Mode) -> None:
        outputs = [activation.output for activation in found]
        arriving = pull(self._outputs, outputs, list(gradients.values())) if found else ()
        for activation, gradient in zip(found, arriving, strict=True):
            if gradient is not None:
                self._taps.append(activation.input)
                self._bends.append(KEPT_BENDS[mode](activation.bends(gradient)))


@contextmanager
def fresh() -> Iterator[None]:
    """Around a pass through a graph that may be out of date."""
    try:
        yield
    except RuntimeError as error:
        if "modified by an inplace operation" in str(error):
            raise CurvatureError(_STALE) from None
        raise explained(error) from None


def explained(error: RuntimeError) -> Exception:
    """Autograd's word that a second derivative is missing, with a way out."""
    if isinstance(error, NotImplementedError) or "is not implemented" in str(error):
        return CurvatureError(
            "The model has an op whose backward torch cannot differentiate. Replace the op, or "
            f"freeze its parameters and those before it. torch says: {str(error)[:300]}"
        )
    return error


def curved_activations(network: Network, nodes: list[Node], mode: Mode) -> list[Activation]:
    found = []
    for part in activations_in(network, nodes):
        if isinstance(part, Activation):
            found += [] if part.is_flat else [part]
        elif probes.is_curved(network, part):
            raise CurvatureError(
                f"Mode {mode} is not defined through {network.title(part)}. It has curvature, "
                "but is no elementwise function of one tensor. Use mode ggn or hessian."
            )
    return found


def _require_products(network: Network, nodes: list[Node], mode: Mode) -> None:
    probes.require_second_derivatives(network, nodes, in_operands=mode != "ggn")
    for node in nodes:
        if node in network.leaves and private.has_gradient_hooks(node.variable):
            raise CurvatureError(
                f"{network.leaves[node]} has a gradient hook, which would change every product "
                "with its block. Remove the hook, and change the gradient after backward."
            )
