"""The windows of its input that a convolution multiplies by its filter, in any dimension."""

from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from gradcost.engine.curvature.graph.private import Node, saved


class Geometry(NamedTuple):
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]

    @classmethod
    def of(cls, node: Node) -> "Geometry":
        kernel = tuple(saved(node, "weight").shape[2:])
        # One number stands for every axis.
        sizes = (saved(node, name) for name in ("stride", "padding", "dilation"))
        return cls(kernel, *(tuple(size) * (len(kernel) // len(size)) for size in sizes))


def windows(inputs: Tensor, geometry: Geometry, positions: tuple[int, ...]) -> Tensor:
    """A view of [samples, *positions, channels, *kernel], on a copy that has its channels last."""
    padding = [side for size in reversed(geometry.padding) for side in (size, size)]
    view = functional.pad(inputs.movedim(1, -1), (0, 0, *padding)).contiguous()
    for axis, (kernel, stride, _, dilation) in enumerate(zip(*geometry, strict=True), 1):
        view = view.unfold(axis, dilation * (kernel - 1) + 1, stride)[..., ::dilation]
        view = view.narrow(axis, 0, positions[axis - 1])
    return view


def transposed_windows(inputs: Tensor, geometry: Geometry, positions: tuple[int, ...]) -> Tensor:
    """A transposed convolution is a plain one with a flipped filter, over an input with gaps."""
    kernel, stride, padding, dilation = geometry
    spread = [(size - 1) * step + 1 for size, step in zip(inputs.shape[2:], stride, strict=True)]
    gapped = inputs.new_zeros(*inputs.shape[:2], *spread)
    gapped[tuple(slice(None, None, step) for step in (1, 1, *stride))] = inputs
    sides = []
    for axis in reversed(range(len(kernel))):
        reach = dilation[axis] * (kernel[axis] - 1)
        sides += [reach - padding[axis], positions[axis] + padding[axis] - spread[axis]]
    plain = Geometry(kernel, (1,) * len(kernel), (0,) * len(kernel), dilation)
    found = windows(functional.pad(gapped, sides), plain, positions)
    return found.flip(list(range(-len(kernel), 0)))
