"""Run a model so that its graph can be differentiated twice, and leave the model as it was."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from gradcost.engine.curvature.graph import private


def _hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """torch's own has no second derivative."""
    if inplace:
        return functional.relu6(input.add_(3), inplace=True).div_(6)
    return functional.relu6(input + 3) / 6


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    """torch's own takes the norm for a constant in its second derivative, which is wrong."""
    return v * (g / torch.norm_except_dim(v, 2, dim))


def _embedding(*args: Any, **kwargs: Any) -> Tensor:
    """A sparse gradient cannot be differentiated."""
    return functional.embedding(*args, **{**kwargs, "sparse": False})


_SUBSTITUTES: dict[Any, Callable[..., Tensor]] = {
    functional.hardsigmoid: _hardsigmoid,
    private.weight_norm: _weight_norm,
    functional.embedding: _embedding,
}


class _Substitutes(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _SUBSTITUTES.get(func, func)(*args, **(kwargs or {}))


@contextmanager
def twice_differentiable(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Fused attention, cuDNN's recurrent layers and compiled code have one derivative only."""
    with ExitStack() as stack:
        stack.enter_context(torch.enable_grad())
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        stack.enter_context(_Substitutes())
        # Importing the compiler takes a second, and without it nothing can be compiled.
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if device.type == "cuda" and any(isinstance(m, nn.RNNBase) for m in model.modules()):
            cudnn = torch.backends.cudnn
            stack.callback(setattr, cudnn, "enabled", cudnn.enabled)
            cudnn.enabled = False
        yield


@contextmanager
def plain_arithmetic(device: torch.device) -> Iterator[None]:
    """For work on the matrices: it leaves no graph, and the caller's autocast does not round it."""
    with torch.no_grad(), ExitStack() as stack:
        if torch.is_autocast_enabled(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        yield


@contextmanager
def buffers_spared(model: nn.Module) -> Iterator[None]:
    """Give the model copies of its buffers. Writing the values back would spoil the graph."""
    copies: dict[int, Tensor] = {}
    with ExitStack() as stack:
        for module in model.modules():
            if buffers := private.buffers_of(module):
                originals = dict(buffers.items())
                for name, buffer in originals.items():
                    stack.callback(buffers.__setitem__, name, buffer)
                    if buffer is not None and _may_change(buffer):
                        buffers[name] = copies.setdefault(id(buffer), buffer.clone())
        yield


def _may_change(buffer: Tensor) -> bool:
    # Large buffers of integers are masks and quantised weights.
    return buffer.is_floating_point() or buffer.numel() <= 2**16
