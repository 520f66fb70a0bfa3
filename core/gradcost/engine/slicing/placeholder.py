"""A tensor with a shape, a dtype and a device, but no memory.

A meta tensor would send the model's own `.to(x.device)` and autocast astray, and a fake tensor
takes several times as long for each op.
"""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from gradcost.engine.ops import private
from gradcost.engine.ops.forms import Form
from gradcost.engine.ops.private import tree_map_only


class Placeholder(Tensor):
    """`fetch` gives the tensor that it stands for, to Python and to any op that no tape takes."""

    __torch_function__ = private.no_torch_function

    fetch: Callable[[], Tensor]

    @staticmethod
    def __new__(
        cls: type[Self], form: Form, device: torch.device, fetch: Callable[[], Tensor]
    ) -> Self:
        made: Self = private.without_data(cls, form.shape, form.strides, form.dtype, device)
        made.fetch = fetch
        return made

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(Placeholder, lambda each: each.fetch(), (args, kwargs or {}))
        return func(*args, **kwargs)

    def tolist(self) -> Any:
        with private.beside_modes():
            return self.fetch().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        with private.beside_modes():
            return self.fetch().numpy(force=force)

    def data_ptr(self) -> int:
        raise RuntimeError("it calls a kernel past torch's dispatcher")

    def __format__(self, style: str) -> str:
        return format(self.item(), style) if self.numel() == 1 else repr(self)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Placeholder({tuple(self.shape)})"
