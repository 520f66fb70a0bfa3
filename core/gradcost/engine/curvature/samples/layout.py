"""Prove that a graph keeps its samples apart, and find where they lie in each tensor.

Flattened, a tensor of the batch is [outer, samples, inner]. With the batch first, outer is 1.
That is passed back from the outputs, op by op. An operand that all samples share, as a weight,
is a crossing: there a gradient for each sample has to be made by a rule.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from gradcost.engine.curvature.graph import kinds, private, probes
from gradcost.engine.curvature.graph.network import Edge, Network
from gradcost.engine.curvature.graph.private import Node, kind_of, saved, shape_of, signed_dim

_SPATIAL = ("Pool", "ReflectionPad", "ReplicationPad", "Upsample")
_ALONG_DIM = {
    "Cat",
    "Glu",
    "LogSoftmax",
    "SafeSoftmax",
    "Slice",
    "Softmax",
    "Split",
    "SplitWithSizes",
    "UnsafeSplit",
}
_BROADCASTS = kinds.POINTWISE | {"Expand", "Rsqrt"}

# For each operand, the axis that has the samples. None for one that they share.
Axes = Sequence[int | None]


class UnclearError(Exception):
    """The samples cannot be followed through this node."""

    def __init__(self, node: Node) -> None:
        super().__init__()
        self.node = node


class Layout:
    def __init__(self, network: Network, samples: int) -> None:
        self.samples = samples
        # Each node, with the index of its shared operand.
        self.crossings: list[tuple[Node, int]] = []
        self._network = network
        self._outers = dict.fromkeys(network.outputs, 1)
        # Each shared node, and the op at which it meets the samples.
        shared: dict[Node, Node] = {}
        used = {edge.node: edge for edge in network.outputs}
        for node in network.order if samples > 1 else ():
            if node in used and (node in shared or node in network.leaves):
                raise UnclearError(shared.get(node, node))
            operands = network.operands[node]
            outers = self._operands(used[node]) if node in used else [None] * len(operands)
            for index, (edge, outer) in enumerate(zip(operands, outers, strict=True)):
                if edge is not None and outer is None:
                    shared.setdefault(edge.node, shared.get(node, node))
                    self.crossings += [(node, index)] if node in used else []
                elif edge is not None and outer is not None:
                    # The parts of a split must agree too.
                    first = used.setdefault(edge.node, edge)
                    if (
                        self._outers.setdefault(edge, outer) != outer
                        or self._outers[first] != outer
                    ):
                        raise UnclearError(edge.node)

    def outer(self, edge: Edge) -> int | None:
        """None for a tensor that the samples share."""
        return 1 if self.samples == 1 else self._outers.get(edge)

    def axis(self, edge: Edge) -> int:
        """The axis that has the samples, alone or among other things."""
        before, outer = 1, self._outers[edge]
        for axis, size in enumerate(shape_of(edge)):
            if outer % before == 0 and size % (outer // before * self.samples) == 0:
                return axis
            before *= size
        raise UnclearError(edge.node)

    def _operands(self, output: Edge) -> list[int | None]:
        node, shape, outer = output.node, shape_of(output), self._outers[output]
        if kind_of(node) in kinds.RESHAPES:
            return [outer]
        axis, operands = self.axis(output), self._network.operands[node]
        shapes = [shape_of(edge) if edge else None for edge in operands]
        axes = _axes(node, shape, axis, shapes)
        ahead = outer // shape[:axis].numel()
        if axes is None:
            return [
                edge and self._probed(output, i, axis, ahead) for i, edge in enumerate(operands)
            ]
        outers: list[int | None] = []
        for operand, at in zip(shapes, axes, strict=True):
            if operand is not None and at is not None and operand[at] != shape[axis]:
                raise UnclearError(node)
            outers.append(None if operand is None or at is None else operand[:at].numel() * ahead)
        return outers

    def _probed(self, output: Edge, index: int, axis: int, ahead: int) -> int:
        """Of an op that no rule knows: try the likely places, and see which one is true."""
        node, samples = output.node, self.samples
        edge = self._network.operands[node][index]
        assert edge is not None
        shape, outer = shape_of(edge), self._outers[output]
        guesses = [outer, shape[:axis].numel() * ahead] if private.output_count(node) == 1 else []
        vector = by_sample(probes.noise(output, self._network.device), outer, samples)

        def apply(guess: int, rows: Tensor) -> Tensor:
            cotangent = from_samples(rows, outer, shape_of(output))
            pulled = private.partials(node, [cotangent])[index]
            if pulled is None or pulled.shape != shape:
                raise UnclearError(node)
            return by_sample(pulled, guess, samples)

        for guess in dict.fromkeys(guesses):
            fits = shape.numel() % (guess * samples) == 0
            if fits and probes.keeps_apart(partial(apply, guess), vector, samples):
                return guess
        raise UnclearError(node)


def by_sample(tensor: Tensor, outer: int, samples: int) -> Tensor:
    """As [samples, entries]. With the batch first that is a view."""
    if outer > 1:
        tensor = tensor.reshape(outer, samples, -1).transpose(0, 1)
    return tensor.reshape(samples, -1)


def from_samples(rows: Tensor, outer: int, shape: torch.Size) -> Tensor:
    return rows.reshape(len(rows), outer, -1).transpose(0, 1).reshape(shape)


def _axes(node: Node, shape: torch.Size, axis: int, shapes: list[torch.Size | None]) -> Axes | None:
    """None where the op's name does not settle it."""
    kind, rank, first = kind_of(node), len(shape), shapes[0]
    everywhere = [axis] * len(shapes)
    if kind in _BROADCASTS:
        return [_aligned(operand, shape, axis) for operand in shapes]
    if kind == "Addmm" and axis == 0:
        return [_aligned(first, shape, 0), 0, None]
    if (kind in ("Mm", "Convolution", "NativeGroupNorm") and axis == 0) or (
        kind == "NativeLayerNorm" and axis < rank - len(saved(node, "normalized_shape"))
    ):
        return [axis, None, None][: len(shapes)]
    if kind in kinds.BATCH_NORMS and axis != 1 and not saved(node, "training"):
        return [axis, None, None]
    if kind == "Embedding" and axis < rank - 1:
        return [None]
    if axis == 0 and (kind == "Bmm" or kind.startswith("ScaledDotProduct")):
        return everywhere
    if axis == 0 and kind != private.CUSTOM and any(word in kind for word in _SPATIAL) and rank > 2:
        return everywhere
    if kind == "ConstantPadNd" and axis < rank - len(saved(node, "pad")) // 2:
        return everywhere
    if kind in _ALONG_DIM:
        is_whole = kind == "Slice" and first == shape
        return everywhere if is_whole or signed_dim(saved(node, "dim"), rank) != axis else None
    if kind == "Stack" and (dim := signed_dim(saved(node, "dim"), rank)) != axis:
        return [axis - (dim < axis)] * len(shapes)
    order = None if first is None else _order(node, rank, len(first))
    return None if order is None else [order[axis]]


def _order(node: Node, rank: int, operand_rank: int) -> list[int] | None:
    """For an op that moves or drops axes, the operand's axis behind each of the result's."""
    axes = list(range(operand_rank))
    match kind_of(node):
        case "T":
            return axes[::-1]
        case "Transpose":
            first, second = (signed_dim(saved(node, name), rank) for name in ("dim0", "dim1"))
            axes[first], axes[second] = second, first
            return axes
        case "Permute":
            return [signed_dim(dim, rank) for dim in saved(node, "dims")]
        case "Select" | "Unbind" | "Sum" | "Mean":
            dims = saved(node, "dim")
            gone = {
                signed_dim(dim, operand_rank)
                for dim in (dims if isinstance(dims, tuple) else [dims])
            }
            return axes if rank == operand_rank else [at for at in axes if at not in gone]
    return None


def _aligned(operand: torch.Size | None, shape: torch.Size, axis: int) -> int | None:
    at = -1 if operand is None else axis - len(shape) + len(operand)
    return at if operand is not None and at >= 0 and operand[at] > 1 else None
