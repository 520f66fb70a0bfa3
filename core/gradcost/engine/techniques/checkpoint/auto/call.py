"""One training call of the model, kept so that planning can make it again."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradcost.engine.measure.recorder.live_tensors import nodes_behind
from gradcost.engine.models.workload import mapped, tensors_in
from gradcost.engine.techniques.checkpoint.blocks import copied, reachable
from gradcost.engine.techniques.checkpoint.runtime import private
from gradcost.engine.techniques.checkpoint.surroundings import Surroundings


class Load(NamedTuple):
    """What decides the peak of a step, as far as it can be told beforehand."""

    # All that must be the same for two loads to be compared.
    kind: tuple[object, ...]
    # Each dimension of each of the batch's tensors.
    sizes: tuple[int, ...]
    elements: int
    has_gradients: bool
    # Forward passes before one backward pass.
    passes: int

    def covers(self, other: "Load") -> bool:
        """More elements are not enough: attention grows with the square of one dimension."""
        return (
            self.kind == other.kind
            and all(own >= size for own, size in zip(self.sizes, other.sizes, strict=True))
            and self.has_gradients >= other.has_gradients
            and self.passes >= other.passes
        )


class Call:
    def __init__(
        self,
        model: nn.Module,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        is_first: bool,
    ) -> None:
        """`is_first` says that no other pass is waiting for the same backward pass."""
        self.model, self.function, self.arguments = model, function, (args, kwargs)
        self.is_first = is_first
        self.tensors = list(reachable(self.arguments))
        kinds = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
        self._casts = {kind: torch.get_autocast_dtype(kind) for kind in kinds}
        self._arguments_were: Surroundings | None = None

    def load(self, passes: int, accumulates: bool) -> Load:
        args, kwargs = self.arguments
        parameters = list(self.model.parameters())
        given = [*enumerate(args), *kwargs.items()]
        shapes = [() if tensor.is_nested else tensor.shape for tensor in self.tensors]
        kind = (
            [(name, value) for name, value in given if value is None or type(value) is bool],
            [(t.dtype, len(s), t.requires_grad) for t, s in zip(self.tensors, shapes, strict=True)],
            [(p.dtype, p.requires_grad) for p in parameters],
            self._casts,
        )
        return Load(
            kind,
            tuple(size for shape in shapes for size in shape),
            sum(tensor.numel() for tensor in self.tensors),
            accumulates or any(p.grad is not None for p in parameters if p.is_leaf),
            passes,
        )

    @contextmanager
    def repeatable(self) -> Iterator[None]:
        """The loop's backward pass will run outside its autocast, so planning's do too."""
        self._arguments_were = Surroundings(self.arguments)
        with ExitStack() as stack:
            stack.callback(self._arguments_were.restore)
            for kind in self._casts:
                stack.enter_context(torch.autocast(kind, enabled=False))
            yield

    def again(self) -> Any:
        assert self._arguments_were is not None
        self._arguments_were.restore()
        args, kwargs = copied(self.arguments)
        if any(tensor.grad_fn for tensor in self.tensors):
            args, kwargs = mapped((args, kwargs), _without_history)
        # A waiting pass shares the weights that autocast has cached, and its sums depend on that.
        caches = self.is_first and torch.is_autocast_cache_enabled()
        with ExitStack() as stack:
            for kind, dtype in self._casts.items():
                stack.enter_context(torch.autocast(kind, dtype, cache_enabled=caches))
            if self._casts and caches:
                stack.callback(torch.clear_autocast_cache)
            return self.function(*args, **kwargs)

    def graph_bytes(self, output: object) -> int:
        """The sizes of all differentiable results behind the output. No plan changes them."""
        earlier = {tensor.grad_fn for tensor in self.tensors}
        nodes = nodes_behind([tensor.grad_fn for tensor in results_in(output)], earlier)
        return sum(map(private.result_bytes, nodes))


def results_in(output: Any) -> list[Tensor]:
    """The differentiable ones. They may be attributes, as those of a distribution are."""
    found = [tensor for tensor in tensors_in(output) if tensor.requires_grad]
    return found or [tensor for tensor in reachable(output) if tensor.grad_fn]


def own_loss(output: Any) -> Tensor | None:
    """The loss that a model returns: alone, by that name, or first in a tuple."""
    if isinstance(output, Mapping):
        found = output.get("loss")
    else:
        found = output[0] if type(output) is tuple and output else getattr(output, "loss", output)
    is_loss = isinstance(found, Tensor) and found.numel() == 1 and found.requires_grad
    return found if is_loss else None


def loss_for(outputs: list[Any]) -> Tensor:
    """It holds the outputs until backward has ended, as a loop may.

    Where the loop computes the loss, a cross-entropy over each output stands in for that.
    """
    terms, held = [], [*outputs]
    for output in outputs:
        results = results_in(output)
        if (loss := own_loss(output)) is not None:
            terms.append(loss.sum())
            # First in a tuple, it may be one term of the loss, as a VQ-VAE's is.
            if type(output) is not tuple:
                continue
            used = set(nodes_behind([loss.grad_fn]))
            results = [tensor for tensor in results if tensor.grad_fn not in used]
        for tensor in results:
            dense = tensor.layout is torch.strided and not tensor.is_nested
            real = (tensor.abs() if tensor.is_complex() else tensor) if dense else tensor.values()
            wide = torch.promote_types(real.dtype, torch.float32)
            held.append(real.log_softmax(-1, dtype=wide))
            terms.append(held[-1].sum())
    if not terms:
        raise NoLossError
    total = sum(terms[1:], terms[0])
    total.grad_fn.metadata["held"] = held  # type: ignore[union-attr,index]
    return total


class NoLossError(Exception):
    """No backward pass can follow this call, as when Lightning is told to skip a batch."""


def _without_history(tensor: Tensor) -> Tensor:
    """A clone, because the model may write to it, which a leaf does not allow."""
    return tensor.detach().requires_grad_().clone() if tensor.grad_fn else tensor
