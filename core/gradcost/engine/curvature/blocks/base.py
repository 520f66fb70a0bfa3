"""What every curvature block offers, whatever form it is kept in."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from math import isfinite
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from gradcost.engine.curvature.blocks.solvers import Limits
from gradcost.engine.curvature.forward import plain_arithmetic, widened
from gradcost.engine.curvature.memory import matrix_words, require_memory
from gradcost.engine.measure.recorder.storages import storages_of
from gradcost.engine.ops.private import base_of
from gradcost.errors import CurvatureError

Form = Literal["kronecker", "dense", "operator", "zero"]


class Subject(NamedTuple):
    """The parameter that a block belongs to."""

    name: str
    shape: torch.Size
    # Of the block's arithmetic, which is float32 at least.
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, name: str, parameter: Tensor) -> "Subject":
        dtype = widened(parameter.dtype)
        return cls(name, parameter.shape, dtype, parameter.device)

    def rows(self, rows: slice) -> "Subject":
        return self._replace(shape=torch.Size([rows.stop - rows.start, *self.shape[1:]]))

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=self.dtype, device=self.device)


class Block(ABC):
    """The curvature of the loss in one parameter: a symmetric matrix over its flattened entries.

    A vector has the parameter's shape, or is flat. A result has the shape of its vector.
    """

    form: Form

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        # The rows of the parameter that each sub-block has.
        self.groups = [slice(None)]

    @property
    def sub_blocks(self) -> int:
        return len(self.groups)

    @property
    def size(self) -> int:
        return self.subject.shape.numel()

    @property
    def bytes(self) -> int:
        """All that the block keeps alive, other than the model's parameters."""
        return bytes_of(self.tensors())

    def multiply(self, v: Tensor) -> Tensor:
        """B v"""
        with plain_arithmetic(self.subject.device):
            return _like(v, self.times(self._shaped(v)))

    def solve(self, g: Tensor, damping: float = 0.0) -> Tensor:
        """(B + damping · I)⁻¹ g"""
        if not isfinite(damping := float(damping)):
            raise CurvatureError(f"damping is {damping}. Use a finite number.")
        with plain_arithmetic(self.subject.device):
            shaped = self._shaped(g)
            if not shaped.isfinite().all():
                raise CurvatureError(f"The vector for {self.subject.name} is not finite.")
            if not shaped.any():
                return torch.zeros_like(g)
            solution = self.inverse_times(shaped, damping)
            if solution is None or not solution.isfinite().all():
                raise CurvatureError(
                    f"The block of {self.subject.name}, with a damping of {damping:g}, is singular "
                    f"or too near it to be solved in {self.subject.dtype}. Use more damping."
                )
            return _like(g, solution)

    def dense(self) -> Tensor:
        """The whole matrix, as a new tensor."""
        name, _, dtype, device = self.subject
        what = f"The block of {name} is {matrix_words(self.size, dtype)}."
        way_out = "Use multiply and solve, which need no matrix."
        require_memory(self.size**2 * dtype.itemsize, device, what, way_out)
        with plain_arithmetic(device):
            return self.matrix()

    def __repr__(self) -> str:
        return f"Block({self.subject.name!r}, form={self.form!r}, size={self.size})"

    # The rest is for the engine. Vectors have the parameter's shape, and results are new tensors.

    @abstractmethod
    def times(self, v: Tensor) -> Tensor: ...

    @abstractmethod
    def inverse_times(self, g: Tensor, damping: float) -> Tensor | None:
        """To rounding, or None if the damped block is singular."""

    @abstractmethod
    def descent(self, g: Tensor, damping: float, limits: Limits) -> Tensor:
        """The same, within the limits. Where that would lead uphill, it stops short."""

    @abstractmethod
    def matrix(self) -> Tensor: ...

    @abstractmethod
    def rows(self, rows: slice) -> "Block":
        """The diagonal block of these rows of the parameter. It copies nothing."""

    @abstractmethod
    def tensors(self) -> Iterator[Tensor]: ...

    def _shaped(self, vector: Tensor) -> Tensor:
        name, shape, dtype, device = self.subject
        if not isinstance(vector, Tensor) or vector.shape not in (shape, (self.size,)):
            found = tuple(vector.shape) if isinstance(vector, Tensor) else type(vector).__name__
            raise CurvatureError(
                f"The block of {name} takes a tensor of shape {tuple(shape)} or ({self.size},), "
                f"but got {found}."
            )
        return vector.to_dense().to(device, dtype).reshape(shape)


def bytes_of(tensors: Iterable[Tensor]) -> int:
    """Each storage once. A parameter's is the model's, also where a view of it was saved."""
    sizes, models = {}, set()
    for tensor in tensors:
        for storage in storages_of(tensor):
            sizes[storage.address] = storage.bytes
            if isinstance(tensor, nn.Parameter) or isinstance(base_of(tensor), nn.Parameter):
                models.add(storage.address)
    return sum(size for address, size in sizes.items() if address not in models)


def _like(given: Tensor, result: Tensor) -> Tensor:
    dtype = given.dtype if given.is_floating_point() else result.dtype
    return result.reshape(given.shape).to(given.device, dtype)
