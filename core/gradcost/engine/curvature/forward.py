"""Run a model so that its graph can be differentiated twice, and leave the model as it was."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from gradcost.engine.curvature.graph import private
from gradcost.engine.verify.generators import RandomState, defaults_of_torch
from gradcost.engine.verify.state import undisturbed
from gradcost.errors import CurvatureError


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
    if kwargs.get("scale_grad_by_freq"):
        raise CurvatureError(
            "An Embedding has scale_grad_by_freq, so its gradient is not the loss's. Turn it off."
        )
    return functional.embedding(*args, **{**kwargs, "sparse": False})


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """On a strided input, torch's own is other ops, in which the layer cannot be recognised."""
    return functional.linear(input.contiguous() if input.dim() > 2 else input, weight, bias)


def _rms_norm(
    input: Tensor, normalized_shape: list[int], weight: Tensor | None = None, eps: Any = None
) -> Tensor:
    """The fused kernel's scale would need a rule of its own."""
    normalised = functional.rms_norm(input, normalized_shape, None, eps)
    return normalised if weight is None else normalised * weight


_SUBSTITUTES: dict[Any, Callable[..., Tensor]] = {
    functional.hardsigmoid: _hardsigmoid,
    private.weight_norm: _weight_norm,
    functional.embedding: _embedding,
    functional.linear: _linear,
    functional.rms_norm: _rms_norm,
}


class Substitutes(TorchFunctionMode):
    saw_checkpoint = False

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        func = _SUBSTITUTES.get(func, func)
        if not private.is_in_checkpoint():
            return func(*args, **(kwargs or {}))
        # A checkpoint would run again outside this mode, in every pass. So it is given nothing.
        self.saw_checkpoint = True
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
            return func(*args, **(kwargs or {}))


@contextmanager
def twice_differentiable(model: nn.Module, fuses_attention: bool = False) -> Iterator[Substitutes]:
    """Fused attention, cuDNN's recurrent layers and compiled code have one derivative only."""
    # A weight that autocast kept from a pass without gradients would look frozen.
    torch.clear_autocast_cache()
    with ExitStack() as stack:
        stack.enter_context(torch.enable_grad())
        if not fuses_attention:
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        substitutes = stack.enter_context(Substitutes())
        # Importing the compiler takes a second, and without it nothing can be compiled.
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if device_of(model).type == "cuda" and any(
            isinstance(m, nn.RNNBase) for m in model.modules()
        ):
            stack.enter_context(without_cudnn())
        yield substitutes


@contextmanager
def without_cudnn() -> Iterator[None]:
    """Its recurrent layers have one derivative, and its convolutions round float32 to ten bits."""
    cudnn = torch.backends.cudnn
    was_enabled, cudnn.enabled = cudnn.enabled, False
    try:
        yield
    finally:
        cudnn.enabled = was_enabled


def widened(dtype: torch.dtype) -> torch.dtype:
    """Curvature is computed in float32 at least."""
    return torch.promote_types(dtype, torch.float32)


def laid_out_like(parameter: Tensor, gradient: Tensor) -> Tensor:
    """As `backward` leaves it. A fused optimizer pairs the entries as they lie in memory."""
    if gradient.stride() == parameter.stride():
        return gradient
    return torch.empty_like(parameter).copy_(gradient)


@contextmanager
def plain_arithmetic(device: torch.device) -> Iterator[None]:
    """For work on the matrices: it leaves no graph, and the caller's autocast does not round it."""
    with torch.no_grad(), ExitStack() as stack:
        if torch.is_autocast_enabled(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        yield


def same_forward(model: nn.Module) -> AbstractContextManager[RandomState]:
    """A forward pass in here leaves the random state and the buffers for the next one."""
    return undisturbed(model, device_of(model))


def random_state(model: nn.Module) -> RandomState:
    return RandomState(defaults_of_torch(device_of(model)))


def device_of(model: nn.Module) -> torch.device:
    return next((parameter.device for parameter in model.parameters()), torch.device("cpu"))
