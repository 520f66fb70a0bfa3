"""Activations, max pooling and fixed linear maps such as padding."""

from functools import partial

import torch
from torch import Tensor

from gradcost.engine.curvature.graph import kinds, probes
from gradcost.engine.curvature.graph.activations import Activation
from gradcost.engine.curvature.graph.network import Edge
from gradcost.engine.curvature.graph.private import kind_of, saved, shape_of
from gradcost.engine.curvature.graph.region import KEPT_BENDS
from gradcost.engine.curvature.recursion.layer import Layer, Setting, both_sides, rows_in_a_tile

# An activation's temporary is as large as H for a narrow layer, so it has a smaller tile.
_SMALL_TILE = 2**16


class Elementwise(Layer):
    def __init__(self, setting: Setting, activation: Activation) -> None:
        super().__init__(setting, activation.output, activation.input)
        self._activation = activation
        self.needs_gradient = setting.curvature.mode != "ggn" and not activation.is_flat

    def pull(self, matrix: Tensor) -> Tensor:
        curvature, samples = self.setting.curvature, self.setting.samples
        slopes = self._activation.slopes().reshape(samples, -1).to(matrix.dtype)
        if curvature.average_input_jacobian:
            mean = slopes.mean(0)
            matrix.mul_(mean).mul_(mean[:, None])
        else:
            count = max(samples, _SMALL_TILE // self.inputs)
            for rows, part in zip(matrix.split(count), slopes.split(count, 1), strict=True):
                rows.mul_((part / samples).T @ slopes)
        del slopes
        if self.needs_gradient:
            bends = self._activation.bends(self.gradient).reshape(samples, -1)
            matrix.diagonal().add_(KEPT_BENDS[curvature.mode](bends.sum(0, dtype=matrix.dtype)))
        return matrix

    def working_entries(self) -> int:
        return 0


class MaxPool(Layer):
    """X_n has a single 1 in each row, where that output found its maximum."""

    def pull(self, matrix: Tensor) -> Tensor:
        chosen, samples = self._chosen(), self.setting.samples
        if self.setting.curvature.average_input_jacobian:
            return self._by_mean_jacobian(matrix, chosen)
        pulled = matrix.new_zeros(self.inputs**2)
        count = rows_in_a_tile(self.outputs)
        for places in chosen:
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

    def _by_mean_jacobian(self, matrix: Tensor, chosen: Tensor) -> Tensor:
        outputs = torch.arange(self.outputs, device=matrix.device).expand_as(chosen)
        places = torch.stack([chosen, outputs]).flatten(1)
        shares = matrix.new_full([chosen.numel()], 1 / len(chosen))
        # torch warns unless the choice is made this way.
        with torch.sparse.check_sparse_tensor_invariants(enable=False):
            shape = self.inputs, self.outputs
            transposed = torch.sparse_coo_tensor(places, shares, shape).coalesce()

        def times(rows: Tensor) -> Tensor:
            return (transposed @ rows.T.contiguous()).T

        return both_sides(matrix, times, self.inputs, rows_in_a_tile(self.inputs, self.outputs))


class FixedMap(Layer):
    """X is the same for all samples, so a backward pass takes rows of H in place of samples."""

    def pull(self, matrix: Tensor) -> Tensor:
        assert self.input
        times = partial(self._times, self.input)
        return both_sides(matrix, times, self.inputs, self.setting.samples)

    def _times(self, input: Edge, rows: Tensor) -> Tensor:
        samples = self.setting.samples
        batch = torch.nn.functional.pad(rows, (0, 0, 0, samples - len(rows)))
        return probes.pull_one(self.output, input, batch).reshape(samples, -1)[: len(rows)]
