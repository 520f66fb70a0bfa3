"""Find the layer that makes a model's logits, and catch its matrix product.

A function mode costs every op a trip through Python, so it is on only inside the head's own call.
Only a model that multiplies by its embedding itself has the mode on for its whole forward pass.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial, update_wrapper
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from gradcost.engine.measure.recorder.private import uncompiled
from gradcost.engine.ops.private import base_of
from gradcost.engine.ops.shadowing import shadowed

_PRODUCTS = {torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__}


class Head(NamedTuple):
    # It has the weight.
    layer: nn.Module
    # The modules in whose own `forward` the product is looked for.
    scopes: tuple[nn.Module, ...]

    def has(self, weight: Tensor) -> bool:
        """Inside its own layer a weight may have been cast or normalised."""
        own: Any = self.layer.weight
        if self.scopes == (self.layer,):
            return bool(weight.shape == own.shape)
        return base_of(weight) is own and weight.shape == own.shape


# Is given the head and the arguments of `linear`. None leaves the product to torch.
Catcher = Callable[[Head, Tensor, Tensor, Tensor | None], Tensor | None]


def heads_of(model: nn.Module) -> list[Head]:
    modules = [*model.modules()]
    named = [layer for module in modules if (layer := _output_embeddings(module)) is not None]
    if named:
        return [Head(layer, (layer,)) for layer in dict.fromkeys(named)]
    linears = [module for module in modules if isinstance(module, nn.Linear)]
    tables = [module for module in modules if isinstance(module, nn.Embedding)]
    tied = [layer for layer in linears if any(layer.weight is table.weight for table in tables)]
    vocabulary = max(tables, key=lambda table: table.num_embeddings, default=None)
    if tied or vocabulary is None:
        return [Head(layer, (layer,)) for layer in tied or linears[-1:]]
    alike = [layer for layer in linears if layer.out_features == vocabulary.num_embeddings]
    if linears and linears[-1] in alike:
        return [Head(linears[-1], (linears[-1],))]
    # A layer that gives the embedding's width is one of the body's.
    last = [layer for layer in linears[-1:] if layer.out_features != vocabulary.embedding_dim]
    guesses = dict.fromkeys([*alike[-1:], *last])
    return [Head(layer, (layer,)) for layer in guesses] + [head_at(model, vocabulary)]


def head_at(model: nn.Module, layer: nn.Module) -> Head:
    if not isinstance(layer, nn.Embedding):
        return Head(layer, (layer,))
    around = (module for module in model.modules() if layer in module.modules())
    return Head(layer, tuple(module for module in around if module is not layer))


def has_matrix(layer: object) -> bool:
    weight = getattr(layer, "weight", None)
    return isinstance(layer, nn.Module) and isinstance(weight, Tensor)


def _output_embeddings(module: nn.Module) -> nn.Module | None:
    """Hugging Face's models name their head."""
    if hasattr(type(module), "get_output_embeddings"):
        with suppress(AttributeError, NotImplementedError):
            layer: Any = module.get_output_embeddings()  # type: ignore[operator]
            return layer if has_matrix(layer) else None
    return None


@contextmanager
def caught(heads: list[Head], catch: Catcher) -> Iterator[None]:
    is_on = True

    def run(head: Head, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # It outlives the block where accelerate has wrapped it.
        if not is_on:
            return forward(*args, **kwargs)
        with _Products(partial(catch, head), head):
            return forward(*args, **kwargs)

    with ExitStack() as stack:
        for head in heads:
            for scope in head.scopes:
                entry = uncompiled(partial(run, head, scope.forward))
                # Trainers read the signature.
                stack.enter_context(
                    shadowed(scope, {"forward": update_wrapper(entry, scope.forward)})
                )
        try:
            yield
        finally:
            is_on = False


class _Products(TorchFunctionMode):
    def __init__(self, catch: Callable[..., Tensor | None], head: Head) -> None:
        super().__init__()
        self._catch, self._head = catch, head

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, result = kwargs or {}, None
        if func is functional.linear:
            given = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
            if self._head.has(given["weight"]):
                result = self._catch(given["input"], given["weight"], given.get("bias"))
        elif func in _PRODUCTS and len(args) == 2 and not kwargs and _is_matrix(args[1]):
            weight = args[1].T
            result = self._catch(args[0], weight, None) if self._head.has(weight) else None
        return func(*args, **kwargs) if result is None else result


def _is_matrix(operand: object) -> bool:
    return isinstance(operand, Tensor) and operand.dim() == 2
