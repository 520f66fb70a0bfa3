"""Any part of the graph as one layer, such as a residual block, by the general rule."""

from collections.abc import Iterator
from functools import cached_property, partial

import torch
from torch import Tensor

from gradcost.engine.curvature.blocks.base import Block
from gradcost.engine.curvature.blocks.operator import Operator
from gradcost.engine.curvature.graph import probes
from gradcost.engine.curvature.graph.network import Edge
from gradcost.engine.curvature.graph.private import Node, dtype_of, shape_of
from gradcost.engine.curvature.graph.region import Region, Weigh, fresh
from gradcost.engine.curvature.recursion.hessians import Hessian, Jacobian, Matrix, row_by_row
from gradcost.engine.curvature.recursion.layer import Layer, Setting


class General(Layer):
    def __init__(
        self,
        setting: Setting,
        output: Edge,
        input: Edge | None,
        nodes: list[Node],
        shortcut: Layer | None,
    ) -> None:
        """`shortcut` is a quicker rule for H at the input, where one applies."""
        super().__init__(setting, output, input)
        self._nodes, self._shortcut = nodes, shortcut
        leaves = setting.network.leaves
        self._leaves = {leaves[node]: Edge(node, 0) for node in nodes if node in leaves}
        self.needs_gradient = setting.curvature.mode != "ggn"
        if not shortcut:
            # Each row of H takes a pass through the layer.
            self.most_dense, self.most_rank = 256, 16

    @property
    def is_curved(self) -> bool:
        return self._shortcut.is_curved if self._shortcut else self.needs_gradient

    def take(self, gradient: Tensor) -> None:
        self.gradient = gradient
        if self._shortcut:
            self._shortcut.take(gradient)

    def blocks(self, hessian: Hessian) -> Iterator[Block]:
        weigh = self._weigh(hessian, self.setting.curvature.average_parameter_jacobian)
        for name, leaf in self._leaves.items():
            times = partial(self._region.product, leaf, weigh=weigh)
            block = Operator(
                self.setting.subject(name), times, partial(_kept, self._region, hessian)
            )
            yield block.formed() if isinstance(hessian, Matrix) and self._is_formed(leaf) else block

    def pull(self, matrix: Tensor) -> Tensor:
        if self._shortcut:
            return self._shortcut.pull(matrix.clone() if self.kept_entries() else matrix)
        if not self.setting.curvature.average_input_jacobian:
            pulled = matrix.new_zeros(self.inputs, self.inputs)
            return self._add_columns(pulled, self._weigh(Matrix(matrix), average=False))
        jacobian = self._mean_jacobian(matrix)
        half = matrix @ jacobian
        pulled = jacobian.T @ half
        return self._add_columns(pulled, None) if self._region.has_own_curvature else pulled

    def jacobian(self, dtype: torch.dtype) -> Jacobian:
        if self._shortcut:
            return self._shortcut.jacobian(dtype)
        assert self.input
        region, output, input, samples = self._region, self.output, self.input, self.setting.samples

        def push(row: Tensor) -> Tensor:
            pushed = region.push(input, row.expand(samples, -1))
            return pushed.reshape(samples, -1).mean(0, dtype=dtype)

        def pull(row: Tensor) -> Tensor:
            with fresh():
                pulled = probes.pull_one(output, input, row.expand(samples, -1))
            return pulled.reshape(samples, -1).mean(0, dtype=dtype)

        def own(row: Tensor) -> Tensor:
            product = region.product(input, row.expand(samples, -1).reshape(shape_of(input)), None)
            return product.reshape(samples, -1).sum(0, dtype=dtype)

        return Jacobian(
            self.inputs,
            row_by_row(push),
            row_by_row(pull),
            region.tensors,
            max(self.inputs, self.outputs),
            row_by_row(own) if region.has_own_curvature else None,
            is_by_passes=True,
        )

    def working_entries(self) -> int:
        if self._shortcut:
            return self.kept_entries()
        return self.inputs * (2 * self.outputs + self.inputs)

    def kept_entries(self) -> int:
        return 0 if all(map(self._is_formed, self._leaves.values())) else self.outputs**2

    @cached_property
    def _region(self) -> Region:
        setting, output = self.setting, self.output
        sources = [*self._leaves.values()]
        sources += [self.input] if self.input and not self._shortcut else []
        if self.needs_gradient:
            gradient = self.gradient
        else:
            zero = torch.zeros((), dtype=dtype_of(output), device=setting.network.device)
            gradient = zero.expand(shape_of(output))
        mode = setting.curvature.mode
        return Region(setting.network, self._nodes, {output: gradient}, sources, mode)

    def _is_formed(self, leaf: Edge) -> bool:
        """A bias or a scale: its matrix is smaller than what an operator keeps."""
        shape = shape_of(leaf)
        return len(shape) <= 1 and shape.numel() <= self.outputs

    def _weigh(self, hessian: Hessian, average: bool) -> Weigh:
        samples = self.setting.samples
        return lambda tangents: [_weighed(hessian, tangents[0], samples, average)]

    def _mean_jacobian(self, like: Tensor) -> Tensor:
        assert self.input
        samples = self.setting.samples
        jacobian = like.new_empty(self.outputs, self.inputs)
        for unit, row in zip(probes.units(like, samples, self.outputs), jacobian, strict=False):
            pulled = probes.pull_one(self.output, self.input, unit)
            row.copy_(pulled.reshape(samples, -1).mean(0, dtype=like.dtype))
        return jacobian

    def _add_columns(self, matrix: Tensor, weigh: Weigh | None) -> Tensor:
        assert self.input
        samples, shape = self.setting.samples, shape_of(self.input)
        for unit, row in zip(probes.units(matrix, samples, self.inputs), matrix, strict=False):
            product = self._region.product(self.input, unit.view(shape), weigh)
            row.add_(product.reshape(samples, -1).sum(0))
        return matrix


def _weighed(hessian: Hessian, tangent: Tensor, samples: int, average: bool) -> Tensor:
    """The cotangent that turns Σ_n Pᵀ(·) into ⟨P⟩ᵀ H ⟨P⟩ v with `average`, or else ⟨Pᵀ H P⟩ v."""
    rows = tangent.reshape(samples, -1).to(hessian.dtype)
    rows = hessian.times(rows.mean(0, keepdim=True) if average else rows)
    return torch.div(rows.expand(samples, -1), samples).reshape(tangent.shape)


def _kept(region: Region, hessian: Hessian) -> Iterator[Tensor]:
    yield from hessian.tensors()
    yield from region.tensors()
