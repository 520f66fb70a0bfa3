"""The gradient of the last weight that a forward pass applies, with no graph before that.

A loss's value hides much: a new model's is nearly the same on any samples, and a detached factor
changes only gradients. This gradient is a product of what the model has made of each sample and of
what the loss sends back to it, so both show. It needs no activation of the layers before.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from gradcost.engine.models.workload import Workload
from gradcost.engine.ops.private import tree_map_only
from gradcost.engine.out_of_memory import is_out_of_memory
from gradcost.engine.verify.determinism import NoDropout
from gradcost.engine.verify.state import undisturbed

# A larger gradient is folded to this length. It is prime, so that rows do not line up and cancel.
_LENGTH = 65_521
# The first keeps float16 from underflow, unless it overflows.
_SCALES = (2.0**10, 1.0)

# A function, and the id of the weight that it is given. A tied weight has several uses.
Use = tuple[object, int]


class _OneUse(TorchFunctionMode):
    """Detaches the weights, but for one use of one."""

    def __init__(self, weights: Collection[int], use: Use | None) -> None:
        super().__init__()
        self._weights, self._use = weights, use
        self.last: Use | None = None
        self.leaf: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        weights, others = list[int](), list[Tensor]()

        def given(tensor: Tensor) -> Tensor:
            if id(tensor) not in self._weights:
                others.append(tensor)
                return tensor
            weights.append(id(tensor))
            if (func, id(tensor)) != self._use:
                return tensor.detach()
            self.leaf = tensor.detach().requires_grad_() if self.leaf is None else self.leaf
            return self.leaf

        changed, named = tree_map_only(Tensor, given, (args, kwargs or {}))
        if not weights:
            return func(*args, **(kwargs or {}))
        if others and torch.is_grad_enabled():
            self.last = func, weights[0]
        return func(*changed, **named)


class LastGradient:
    """Of pieces of one batch, with dropout off. It leaves the model as it was."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._use: Use | None = None

    def of(self, piece: Workload) -> Tensor | None:
        """None if there is none to be had, as when the loss takes the weights' gradients itself."""
        try:
            self._use = self._use or self._run(piece)[0]
            return None if self._use is None else self._run(piece)[1]
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            return None

    def _run(self, piece: Workload) -> tuple[Use | None, Tensor | None]:
        modules = piece.modules()
        weights = {id(weight) for weight in modules.parameters() if weight.requires_grad}
        # The model may write to its batch, and the piece may run again.
        piece = piece.with_tensors(lambda tensor: tensor.detach().clone())
        mode = _OneUse(weights, self._use)
        with undisturbed(modules, self._device), NoDropout(), torch.enable_grad(), mode:
            loss = piece.loss_of(piece.run())
            if mode.leaf is None or not loss.requires_grad:
                return mode.last, None
            # Given tensors, autograd would leave the modes, and a checkpoint rerun without them.
            top, leaf = get_gradient_edge(loss), get_gradient_edge(mode.leaf)
            for scale in _SCALES:
                start = torch.full_like(loss, scale)
                (gradient,) = torch.autograd.grad([top], [leaf], [start], retain_graph=True)
                if (folded := _folded(gradient)).isfinite().all():
                    return mode.last, folded / scale
        return mode.last, None


def _folded(gradient: Tensor) -> Tensor:
    flat = gradient.detach().to_dense().flatten()
    flat = torch.view_as_real(flat).flatten() if flat.is_complex() else flat
    if rows := len(flat) // _LENGTH:
        flat = flat[: rows * _LENGTH].view(rows, _LENGTH).sum(0)
    return flat.cpu().double()
