"""Linear and convolution layers. Their input Jacobian is the same for all samples."""

from abc import abstractmethod
from collections.abc import Iterator
from functools import partial
from math import sqrt
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradcost.engine.curvature.blocks.base import Block, Subject
from gradcost.engine.curvature.blocks.dense import Dense
from gradcost.engine.curvature.blocks.kronecker import Kronecker
from gradcost.engine.curvature.blocks.operator import Operator
from gradcost.engine.curvature.blocks.span import Span
from gradcost.engine.curvature.graph.network import Edge, Network
from gradcost.engine.curvature.graph.private import (
    Node,
    dtype_of,
    kind_of,
    saved,
    saved_input,
    shape_of,
)
from gradcost.engine.curvature.recursion.hessians import (
    TILE,
    Hessian,
    Jacobian,
    Matrix,
    both_sides,
    rows_in_a_tile,
)
from gradcost.engine.curvature.recursion.layer import Layer, Setting

_GEOMETRY = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")
# Beyond so many outputs a Linear layer's H, of 270 MB in float32, is not formed for its blocks.
_MOST_KRONECKER = 8192


class Operand(NamedTuple):
    """A parameter that an op reads as it is, and that no other op reads."""

    name: str
    is_transposed: bool


class _Affine(Layer):
    def __init__(
        self,
        setting: Setting,
        output: Edge,
        input: Edge | None,
        weight: Operand | None,
        bias: Operand | None,
    ) -> None:
        super().__init__(setting, output, input)
        self._weight, self._bias = weight, bias
        self._averages = setting.curvature.average_parameter_jacobian
        self._prepare()

    def _prepare(self) -> None:
        """Decide what else the layer needs."""

    def blocks(self, hessian: Hessian) -> Iterator[Block]:
        if self._weight:
            subject = self.setting.subject(self._weight.name)
            yield self._weight_block(subject, hessian.to(subject.dtype))
        if self._bias:
            yield self._bias_block(self.setting.subject(self._bias.name), hessian)

    def output_factor(self, matrix: Tensor) -> Tensor:
        return self._over_positions(matrix, shape_of(self.output)[1])

    def kept_entries(self) -> int:
        return self.outputs**2 if self._weight or self._bias else 0

    def _samples_of(self, inputs: Tensor, dtype: torch.dtype) -> Tensor:
        """A copy, scaled so that the block is a plain sum over its first axis."""
        inputs, samples = inputs.to(dtype), self.setting.samples
        return inputs.mean(0, keepdim=True) if self._averages else inputs / sqrt(samples)

    def _bias_block(self, subject: Subject, hessian: Hessian) -> Block:
        (channels,) = subject.shape
        if isinstance(hessian, Matrix):
            return Dense(subject, self._over_positions(hessian.dense(), channels).to(subject.dtype))
        shape, axis = self._by_channel(channels)

        def spread(rows: Tensor) -> Tensor:
            return rows.unsqueeze(axis).expand(-1, *shape).flatten(1)

        def gathered(rows: Tensor) -> Tensor:
            return rows.reshape(-1, *shape).sum(axis)

        block = hessian.through(Jacobian(channels, spread, gathered, tuple, self.outputs))
        if block.is_by_passes or channels > _MOST_KRONECKER:
            return Operator(subject, lambda v: block.times(v[None])[0], block.tensors)
        return Dense(subject, block.dense().to(subject.dtype))

    @abstractmethod
    def _by_channel(self, channels: int) -> tuple[tuple[int, int], int]:
        """A sample's outputs as a table, and the axis of its positions in a stack of such."""

    @abstractmethod
    def _weight_block(self, subject: Subject, hessian: Hessian) -> Block: ...

    @abstractmethod
    def _over_positions(self, matrix: Tensor, channels: int) -> Tensor: ...


class Linear(_Affine):
    """A sample may have several rows, as the positions of a sequence are."""

    def _prepare(self) -> None:
        setting, output, weight = self.setting, self.output, self._weight
        has_one_row = shape_of(output)[0] == setting.samples
        is_narrow = self.outputs <= _MOST_KRONECKER or not setting.curvature.average_input_jacobian
        self.needs_matrix = has_one_row and is_narrow and bool(weight or self._bias)
        if setting.with_spans and self.needs_matrix and weight and weight.is_transposed:
            rows, width = saved_input(output.node).shape
            parameter = setting.network.parameters[weight.name]
            is_full_width = (
                parameter.dtype == dtype_of(output) == setting.subject(weight.name).dtype
            )
            if rows <= width and is_full_width:
                self.spanned, self.needs_gradient = weight.name, True

    def span(self, hessian: Hessian) -> Span | None:
        if self.spanned is None:
            return None
        subject = self.setting.subject(self.spanned)
        return Span(
            subject=subject,
            outer=hessian.dense().to(subject.dtype),
            slopes=self.gradient,
            inputs=saved_input(self.output.node).detach(),
            is_averaged=self._averages,
        )

    def pull(self, matrix: Tensor) -> Tensor:
        weight = saved(self.output.node, "mat2").T.to(matrix.dtype)
        if weight.shape[0] == self.outputs and weight.numel() <= TILE:
            return torch.mm(weight.T, matrix @ weight)
        times = partial(_at_each_position, weight)
        return both_sides(matrix, times, self.inputs, rows_in_a_tile(self.inputs, self.outputs))

    def jacobian(self, dtype: torch.dtype) -> Jacobian:
        # A copy, so that the blocks outlast an update.
        weight = saved(self.output.node, "mat2").detach().T.to(dtype, copy=True)
        push, pull = (partial(_at_each_position, side) for side in (weight.T, weight))
        return Jacobian(self.inputs, push, pull, lambda: [weight], max(self.inputs, self.outputs))

    def _by_channel(self, channels: int) -> tuple[tuple[int, int], int]:
        return (self.outputs // channels, channels), 1

    def _weight_block(self, subject: Subject, hessian: Hessian) -> Block:
        assert self._weight
        samples, inputs = self.setting.samples, saved_input(self.output.node)
        # The op takes [in, out], so a weight that reaches it untransposed has that shape.
        is_transposed = not self._weight.is_transposed
        inputs = self._samples_of(inputs.reshape(samples, -1, inputs.shape[1]), subject.dtype)
        if not self.needs_matrix:
            times = partial(_times_over_rows, hessian, inputs, is_transposed)
            return Operator(subject, times, lambda: (*hessian.tensors(), inputs))
        matrix, root = hessian.dense(), inputs[:, 0]
        is_root = len(root) <= root.shape[1]
        inner = root if is_root else root.T @ root
        return Kronecker(subject, matrix, inner, is_root=is_root, is_transposed=is_transposed)

    def _over_positions(self, matrix: Tensor, channels: int) -> Tensor:
        positions = self.outputs // channels
        if positions == 1:
            return matrix
        return matrix.view(positions, channels, positions, channels).sum((0, 2))


class Convolution(_Affine):
    def pull(self, matrix: Tensor) -> Tensor:
        jacobian = self._by(saved(self.output.node, "weight").to(matrix.dtype))
        return both_sides(matrix, jacobian.pull, self.inputs, rows_in_a_tile(jacobian.width))

    def jacobian(self, dtype: torch.dtype) -> Jacobian:
        return self._by(saved(self.output.node, "weight").detach().to(dtype, copy=True))

    def _by(self, weight: Tensor) -> Jacobian:
        assert self.input
        geometry = self._geometry()
        before, after = shape_of(self.input)[1:], shape_of(self.output)[1:]

        def push(rows: Tensor) -> Tensor:
            return torch.convolution(rows.reshape(-1, *before), weight, None, *geometry).flatten(1)

        def pull(rows: Tensor) -> Tensor:
            # Only the shape of the input is read.
            inputs = rows.new_empty(()).expand(len(rows), *before)
            pulled = _convolution_backward(rows.reshape(-1, *after), inputs, weight, geometry, 0)
            return pulled.reshape(len(rows), -1)

        # Some kernels unfold their input, which takes room for each entry of the filter.
        width = max(self.inputs * weight.shape[2:].numel(), self.outputs)
        return Jacobian(self.inputs, push, pull, lambda: [weight], width)

    def _by_channel(self, channels: int) -> tuple[tuple[int, int], int]:
        return (channels, self.outputs // channels), 2

    def _geometry(self) -> list[Any]:
        return [saved(self.output.node, name) for name in _GEOMETRY]

    def _weight_block(self, subject: Subject, hessian: Hessian) -> Block:
        inputs = self._samples_of(saved_input(self.output.node), subject.dtype)
        times = partial(_times_over_patches, hessian, inputs, self._geometry())
        return Operator(subject, times, lambda: (*hessian.tensors(), inputs))

    def _over_positions(self, matrix: Tensor, channels: int) -> Tensor:
        positions = self.outputs // channels
        return matrix.view(channels, positions, channels, positions).sum((1, 3))


def affine_at(setting: Setting, output: Edge) -> Layer | None:
    network, node = setting.network, output.node
    kind, operands, rows = kind_of(node), network.operands[node], shape_of(output)[:1]
    layer: type[_Affine] = Linear
    if kind == "Convolution" and rows == (setting.samples,):
        layer, (data, weight, bias) = Convolution, operands
    elif kind == "Mm":
        (data, weight), bias = operands, None
    elif kind == "Addmm" and saved(node, "alpha") == saved(node, "beta") == 1:
        bias, data, weight = operands
    else:
        return None
    if rows[0] % setting.samples or (bias and shape_of(bias) != shape_of(output)[1:2]):
        return None
    found = [edge and _operand(network, edge.node) for edge in (weight, bias)]
    if (weight and not found[0]) or (bias and not found[1]):
        return None
    return layer(setting, output, data, found[0] or None, found[1] or None)


def _operand(network: Network, node: Node) -> Operand | None:
    is_transposed = False
    while network.uses[node] == 1:
        if node in network.leaves:
            return Operand(network.leaves[node], is_transposed)
        kind = kind_of(node)
        if kind not in ("T", "ToCopy") or (kind == "T" and len(shape_of(Edge(node, 0))) != 2):
            break
        is_transposed ^= kind == "T"
        node = network.edges_behind(node)[0].node
    return None


def _at_each_position(weight: Tensor, rows: Tensor) -> Tensor:
    return (rows.reshape(-1, len(weight)) @ weight).view(len(rows), -1)


def _times_over_rows(hessian: Hessian, inputs: Tensor, is_transposed: bool, v: Tensor) -> Tensor:
    tangent = inputs @ (v if is_transposed else v.T)
    cotangent = hessian.times(tangent.flatten(1)).reshape(-1, tangent.shape[2])
    product = cotangent.T @ inputs.flatten(0, 1)
    return product.T if is_transposed else product


def _times_over_patches(hessian: Hessian, inputs: Tensor, geometry: list[Any], v: Tensor) -> Tensor:
    tangent = torch.convolution(inputs, v, None, *geometry)
    cotangent = hessian.times(tangent.flatten(1)).reshape(tangent.shape)
    return _convolution_backward(cotangent, inputs, v, geometry, 1)


def _convolution_backward(
    cotangent: Tensor, inputs: Tensor, weight: Tensor, geometry: list[Any], wanted: int
) -> Tensor:
    """The gradient of the input (0) or of the weight (1)."""
    mask = [index == wanted for index in range(3)]
    found = torch.ops.aten.convolution_backward(cotangent, inputs, weight, None, *geometry, mask)
    return found[wanted]  # type: ignore[no-any-return]
