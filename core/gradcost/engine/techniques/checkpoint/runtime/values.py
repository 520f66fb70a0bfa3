"""Dropped values, and the recipes that make them again.

A value is one content of one storage: views share it, and an in-place op makes a new one. A
dropped value holds its recipe, a recipe holds its inputs, and autograd holds what it saved. Once a
value has its tensor for good it lets go of its recipe. So Python's reference counts free every
checkpoint and every recomputed tensor at its last use, and nothing outlives the graph.
"""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from gradcost.engine.ops.private import version_of
from gradcost.engine.techniques.checkpoint.runtime import private


class Value:
    __slots__ = ("__weakref__", "is_blank", "recipe", "tensor", "version")

    def __init__(self, recipe: "Recipe | None", is_blank: bool = False) -> None:
        self.recipe = recipe
        # Any tensor on the storage, or None while the value is dropped.
        self.tensor: Tensor | None = None
        # Set while the tensor is one that the user's code can still write to.
        self.version: int | None = None
        self.is_blank = is_blank

    def hold(self, tensor: Tensor) -> None:
        self.tensor, self.recipe = private.alias_of(tensor), None
        self.version = version_of(tensor)

    def copy_aside(self) -> None:
        """Its storage is about to be written."""
        if self.tensor is not None:
            self.tensor, self.version = copy_of(self.tensor.untyped_storage()), None


class View:
    """How one tensor lies in a storage. In a recipe, `place` says in which of its inputs."""

    __slots__ = ("dtype", "offset", "place", "requires_grad", "size", "stride")

    def __init__(self, tensor: Tensor, place: int = 0) -> None:
        self.place = place
        self.dtype = tensor.dtype
        self.size = tensor.size()
        self.stride = tensor.stride()
        self.offset = tensor.storage_offset()
        # Some kernels choose their method by it.
        self.requires_grad = tensor.requires_grad

    def on(self, base: Tensor) -> Tensor:
        if base.dtype is self.dtype:
            return base.as_strided(self.size, self.stride, self.offset)
        blank = torch.empty(0, dtype=self.dtype, device=base.device)
        return blank.set_(base.untyped_storage(), self.offset, self.size, self.stride)


class Recipe:
    """One call of an op, with views in place of its tensors."""

    __slots__ = (
        *("args", "call", "drops", "generator", "grad_enabled", "index", "inputs", "kwargs"),
        *("name", "outputs", "overwrites", "random_state", "rank", "span"),
    )

    name: str
    call: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]
    inputs: list[Value]
    # Each output, after its place among the op's results. Then each value that the op writes in
    # place, after the place of the input that it replaces.
    outputs: list[tuple[int, "weakref.ref[Value]"]]
    overwrites: list[tuple[int, "weakref.ref[Value]"]]
    # How many more times the op runs before its outputs are kept.
    drops: int
    # Its place in the forward pass. Recipes run by rank, and within a rank by that place.
    index: int
    rank: int
    grad_enabled: bool
    # A copy of the op's generator as it was. `generator` is the original, for an op that can
    # draw from no other.
    random_state: torch.Generator | None
    generator: torch.Generator | None
    # Tells a running recording which module and line the op came from.
    span: Callable[[], AbstractContextManager[object]] | None


def is_side_output(own_bytes: int, largest_bytes: int) -> bool:
    """Such as a norm's mean. It is always kept: the whole op would run again for its sake."""
    return own_bytes * 16 <= largest_bytes


def copy_of(storage: torch.UntypedStorage) -> Tensor:
    """The whole storage, so that every view of it keeps its offset and its alignment."""
    with private.without_modes():
        return bytes_of(storage).clone()


def bytes_of(storage: torch.UntypedStorage) -> Tensor:
    with private.without_modes():
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
