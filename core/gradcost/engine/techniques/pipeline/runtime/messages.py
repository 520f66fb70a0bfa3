"""What one part hands to another, and how it lies in memory."""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple, Self

import torch
from torch import Tensor

from gradcost.engine.techniques.pipeline.nests import Nest, take_apart


class Layout(NamedTuple):
    """A tensor keeps its order of axes, and an expanded one travels unexpanded."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @property
    def elements(self) -> int:
        sizes = zip(self.shape, self.strides, strict=True)
        return prod(size if stride else min(size, 1) for size, stride in sizes)

    @property
    def bytes(self) -> int:
        return self.elements * self.dtype.itemsize

    def empty(self, device: torch.device) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)

    def raw(self, tensor: Tensor) -> Tensor:
        """The tensor's own memory, as bytes, which every backend can send."""
        return tensor.as_strided((self.elements,), (1,)).view(torch.uint8)


class Header(NamedTuple):
    nest: Nest
    layouts: tuple[Layout, ...]
    differentiable: tuple[bool, ...]

    @property
    def bytes(self) -> int:
        return sum(layout.bytes for layout in self.layouts)


@dataclass(frozen=True)
class Message:
    header: Header
    tensors: list[Tensor]

    @classmethod
    def of(cls, value: object) -> Self:
        nest, tensors = take_apart(value)
        dense = [_dense(tensor.detach()) for tensor in tensors]
        layouts = tuple(Layout(tuple(t.shape), t.stride(), t.dtype) for t in dense)
        return cls(Header(nest, layouts, tuple(t.requires_grad for t in tensors)), dense)

    @classmethod
    def empty(cls, header: Header, device: torch.device) -> Self:
        return cls(header, [layout.empty(device) for layout in header.layouts])

    def raw(self) -> list[Tensor]:
        pairs = zip(self.header.layouts, self.tensors, strict=True)
        return [layout.raw(tensor) for layout, tensor in pairs if layout.elements]

    def copy(self, device: torch.device) -> Self:
        copied = self.empty(self.header, device)
        for target, source in zip(copied.raw(), self.raw(), strict=True):
            target.copy_(source)
        return copied

    def laid_out_as(self, header: Header, device: torch.device) -> Self | None:
        """None if it differs from what the header says in more than its strides."""
        if header == self.header:
            return self
        forms = [[(t.shape, t.dtype) for t in h.layouts] for h in (header, self.header)]
        is_same = (header.nest, header.differentiable) == (
            self.header.nest,
            self.header.differentiable,
        )
        if not is_same or forms[0] != forms[1]:
            return None
        pairs = zip(header.layouts, self.header.layouts, strict=True)
        if any(wanted != own and wanted.elements < prod(wanted.shape) for wanted, own in pairs):
            return None
        changed = self.empty(header, device)
        for layout, target, source in zip(
            header.layouts, changed.tensors, self.tensors, strict=True
        ):
            if layout.elements < prod(layout.shape):
                layout.raw(target).copy_(layout.raw(source))
            else:
                target.copy_(source)
        return changed


def _dense(tensor: Tensor) -> Tensor:
    """Without gaps and overlaps, apart from expanded axes."""
    if tensor.layout is not torch.strided:
        return tensor.to_dense()
    tensor = tensor.resolve_conj().resolve_neg()
    step = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if stride and size != 1:
            if stride != step:
                return tensor.contiguous()
            step *= size
    return tensor
