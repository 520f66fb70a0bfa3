"""An op's arguments and results without their data, so that like calls are looked at once."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Form(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    # Of a result: its storage, which may be larger than it needs, or the argument that it is.
    storage_bytes: int = 0
    argument: int | None = None

    def numel(self) -> int:
        return prod(self.shape)

    @property
    def span(self) -> int:
        """The elements of the least storage that holds it."""
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return last + 1 if self.numel() else 0

    @property
    def bytes(self) -> int:
        return self.span * self.dtype.itemsize


class Number(NamedTuple):
    """1, 1.0 and True are equal, but promote a tensor differently."""

    kind: type
    value: Any


def frozen(given: Any, any_float: bool = False) -> Any:
    """With `any_float`, calls that differ only in a factor such as a learning rate are alike."""
    if isinstance(given, Tensor):
        return Form(tuple(given.shape), given.stride(), given.dtype)
    if isinstance(given, list | tuple):
        return tuple([frozen(item, any_float) for item in given])
    if isinstance(given, bool | int | float):
        return Number(type(given), 0.5 if any_float and type(given) is float and given else given)
    return None if isinstance(given, torch.Generator) else given


def thawed(given: Any, make: Callable[[Form], Any]) -> Any:
    if isinstance(given, Form):
        return make(given)
    if isinstance(given, Number):
        return given.value
    return [thawed(item, make) for item in given] if isinstance(given, tuple) else given


def leaves(given: Any, kind: Any) -> Iterator[Any]:
    if isinstance(given, kind):
        yield given
    elif isinstance(given, list | tuple):
        for item in given:
            # A generator for each item would slow the checkpoint runtime.
            if isinstance(item, kind):
                yield item
            elif isinstance(item, list | tuple):
                yield from leaves(item, kind)


class Call(NamedTuple):
    op: Any
    args: tuple[Any, ...]
    names: tuple[str, ...]
    keywords: tuple[Any, ...]

    @classmethod
    def of(cls, op: Any, args: Any, kwargs: dict[str, Any], any_float: bool) -> "Call":
        return cls(op, frozen(args, any_float), (*kwargs,), frozen([*kwargs.values()], any_float))

    def arguments(self, make: Callable[[Form], Any]) -> tuple[list[Any], dict[str, Any]]:
        keywords = zip(self.names, thawed(self.keywords, make), strict=True)
        return thawed(self.args, make), dict(keywords)

    @property
    def family(self) -> str:
        return str(self.op.overloadpacket.__name__)

    @property
    def inputs(self) -> list[Form]:
        return list(leaves((self.args, self.keywords), Form))


def on_meta(call: Call) -> tuple[Any, list[Any], dict[str, Any]]:
    """The result of the op's meta kernel, and the arguments that it got."""
    # Its meta kernel takes only bfloat16, and its real ones any float.
    is_grouped = call.family == "_grouped_mm"

    def blank(form: Form) -> Tensor:
        dtype = torch.bfloat16 if is_grouped and form.dtype.is_floating_point else form.dtype
        return torch.empty_strided(form.shape, form.strides, dtype=dtype, device="meta")

    args, kwargs = call.arguments(blank)
    kwargs |= {"device": "meta"} if "device" in kwargs else {}
    if call.family == "_ctc_loss_backward":  # It has none, and gives its input's gradient.
        return args[1].new_empty(args[1].shape), args, kwargs
    # torch 2.11 has none for the first of these, and a broken one for the second.
    if call.family == "_transformer_encoder_layer_fwd":
        return torch.empty_like(args[0]), args, kwargs
    if call.op is torch.ops.aten.addmm.dtype:
        return (args[1] @ args[2]).to(args[3]), args, kwargs
    result = call.op(*args, **kwargs)
    return result.to(call.args[0].dtype) if is_grouped else result, args, kwargs


@lru_cache(2**14)
def result_of(call: Call) -> Any:
    """Many meta kernels are Python, and a model makes the same calls over and over."""
    return described(*on_meta(call))


def described(result: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    places = {id(t): place for place, t in enumerate(leaves([args, *kwargs.values()], Tensor))}

    def describe(item: Any) -> Any:
        if isinstance(item, list | tuple):
            return tuple(map(describe, item))
        if not isinstance(item, Tensor):
            return frozen(item)
        own = {"storage_bytes": item.untyped_storage().nbytes(), "argument": places.get(id(item))}
        return frozen(item)._replace(**own)

    return describe(result)
