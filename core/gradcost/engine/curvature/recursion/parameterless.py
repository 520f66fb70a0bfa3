"""Activations, max pooling and fixed linear maps such as padding."""

from functools import partial

import torch
from torch import Tensor

from gradcost.engine.curvature.graph import kinds, probes
from gradcost.engine.curvature.graph.activations import Activation
from gradcost.engine.curvature.graph.network import pull
from gradcost.engine.curvature.graph.private import dtype_of, kind_of, saved, shape_of
from gradcost.engine.curvature.graph.region import KEPT_BENDS, fresh
from gradcost.engine.curvature.pace import paced
from gradcost.engine.curvature.recursion.hessians import (
    Jacobian,
    RowMap,
    both_sides,
    rows_in_a_tile,
)
from gradcost.engine.curvature.recursion.layer import Layer, Setting
from gradcost.engine.measure.recorder.live_tensors import kept_by

# An activation's temporary is as large as H for a narrow layer, so it has a smaller tile.
_SMALL_TILE = 2**16


class Elementwise(Layer):
    def __init__(self, setting: Setting, activation: Activation) -> None:
        super().__init__(setting, activation.output, activation.input)
        self._activation = activation
        self.needs_gradient = setting.curvature.mode != "ggn" and not activation.is_flat

    @property
    def is_curved(self) -> bool:
        return self.needs_gradient

    def pull(self, matrix: Tensor) -> Tensor:
        curvature, samples = self.setting.curvature, self.setting.samples
        slopes = self._activation.slopes().reshape(samples, -1).to(matrix.dtype)
        if curvature.average_input_jacobian:
            mean = slopes.mean(0)
            matrix.mul_(mean).mul_(mean[:, None])
        else:
            count = max(samples, _SMALL_TILE // self.inputs)
            parts = list(zip(matrix.split(count), slopes.split(count, 1), strict=True))
            for rows, part in paced(
                parts, len(parts), f"parts of a matrix of {len(matrix):,} rows"
            ):
                rows.mul_((part / samples).T @ slopes)
            del parts
        del slopes
        if self.needs_gradient:
            matrix.diagonal().add_(self._diagonal(matrix.dtype))
        return matrix

    def jacobian(self, dtype: torch.dtype) -> Jacobian:
        mean = self._activation.slopes().reshape(self.setting.samples, -1).mean(0, dtype=dtype)
        kept = [mean, self._diagonal(dtype)] if self.needs_gradient else [mean]
        own = kept[1].mul if self.needs_gradient else None
        return Jacobian(self.inputs, mean.mul, mean.mul, kept.copy, self.inputs, own)

    def working_entries(self) -> int:
        return 0

    def _diagonal(self, dtype: torch.dtype) -> Tensor:
        bends = self._activation.bends(self.gradient).reshape(self.setting.samples, -1)
        return KEPT_BENDS[self.setting.curvature.mode](bends.sum(0, dtype=dtype))


class MaxPool(Layer):
    """X_n has a single 1 in each row, where that output found its maximum."""

    def pull(self, matrix: Tensor) -> Tensor:
        if self.setting.curvature.average_input_jacobian:
            times = self.jacobian(matrix.dtype).pull
            return both_sides(matrix, times, self.inputs, rows_in_a_tile(self.inputs, self.outputs))
        chosen, samples = self._chosen(), self.setting.samples
        pulled = matrix.new_zeros(self.inputs**2)
        count = rows_in_a_tile(self.outputs)
        for places in paced(chosen, samples, "samples of a pooling layer"):
            for rows, starts in zip(matrix.split(count), places.split(count), strict=True):
                targets = starts[:, None] * self.inputs + places
                pulled.index_add_(0, targets.view(-1), rows.reshape(-1))
        return pulled.div_(samples).view(self.inputs, self.inputs)

    def _chosen(self) -> Tensor:
        """For each sample and output, the index of its input within the sample."""
        assert self.input
        axes = kinds.MAX_POOLS[kind_of(self.output.node)]
        plane = shape_of(self.input)[-axes:].numel()
        within: Tensor = saved(self.output.node, "result1")
        starts = torch.arange(0, self.inputs, plane, device=within.device)
        return (within.reshape(self.setting.samples, len(starts), -1) + starts[:, None]).flatten(1)

    def jacobian(self, dtype: torch.dtype) -> Jacobian:
        chosen = self._chosen()
        outputs = torch.arange(self.outputs, device=chosen.device).expand_as(chosen)
        places = torch.stack([chosen, outputs]).flatten(1)
        shares = torch.full([chosen.numel()], 1 / len(chosen), dtype=dtype, device=chosen.device)
        # torch warns unless the choice is made this way.
        with torch.sparse.check_sparse_tensor_invariants(enable=False):
            shape = self.inputs, self.outputs
            transposed = torch.sparse_coo_tensor(places, shares, shape).coalesce()

        def push(rows: Tensor) -> Tensor:
            sources, targets = transposed.indices()
            pushed = rows.new_zeros(len(rows), shape[1])
            return pushed.index_add_(1, targets, rows[:, sources].mul_(transposed.values()))

        def pull(rows: Tensor) -> Tensor:
            return (transposed @ rows.T.contiguous()).T

        width = max(self.inputs, len(transposed.values()))
        return Jacobian(self.inputs, push, pull, lambda: [transposed], width)


class FixedMap(Layer):
    """X is the same for all samples, so a pass through the graph takes rows in place of samples."""

    def pull(self, matrix: Tensor) -> Tensor:
        assert self.input
        times = self._in_batches(partial(probes.pull_one, self.output, self.input))
        return both_sides(matrix, times, self.inputs, self.setting.samples)

    def jacobian(self, dtype: torch.dtype) -> Jacobian:
        assert self.input
        output, input, device = self.output, self.input, self.setting.network.device
        zero = torch.zeros((), dtype=dtype_of(output), device=device)
        stand_in = zero.expand(shape_of(output)).requires_grad_()
        # Xᵀ u is linear in u, so its derivative by u applies X.
        (pulled,) = pull([output], [input], [stand_in], differentiable=True)
        assert pulled is not None
        end = torch.autograd.graph.get_gradient_edge(pulled)
        source = torch.autograd.graph.get_gradient_edge(stand_in)
        push = self._in_batches(partial(probes.pull_one, end, source))
        back = self._in_batches(partial(probes.pull_one, output, input))
        width = max(self.inputs, self.outputs)
        return Jacobian(self.inputs, push, back, lambda: kept_by([output.node]), width)

    def _in_batches(self, apply: probes.LinearMap) -> RowMap:
        samples = self.setting.samples

        def times(rows: Tensor) -> Tensor:
            batch = torch.nn.functional.pad(rows, (0, 0, 0, samples - len(rows)))
            with fresh():
                return apply(batch).reshape(samples, -1)[: len(rows)].to(rows.dtype)

        return lambda rows: (
            times(rows) if len(rows) <= samples else torch.cat([*map(times, rows.split(samples))])
        )
