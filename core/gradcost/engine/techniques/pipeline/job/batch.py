"""A job's model and batch, built alike in the engine process and in each stage."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from gradcost.engine.models import Workload, build_workload
from gradcost.engine.ops import estimating
from gradcost.engine.techniques.pipeline.cutting import as_called, initialise_lazy_layers
from gradcost.engine.techniques.pipeline.modes import Modes
from gradcost.engine.techniques.pipeline.runtime.losses import Losses
from gradcost.engine.techniques.pipeline.weighting import Weighting
from gradcost.engine.techniques.pipeline.weighting.shares import Weights
from gradcost.engine.training.slices import pieces_of
from gradcost.engine.training.step import AUTOCASTS, CASTS
from gradcost.spec import Spec
from gradcost.spec.strategies import Pipeline
from gradcost.wire import Request

HOST = torch.device("cpu")


def strategy_of(spec: Spec) -> Pipeline:
    assert isinstance(spec.strategy, Pipeline)
    return spec.strategy


def modes_of(spec: Spec) -> Modes:
    dtype = AUTOCASTS.get(spec.precision)
    return Modes(spec.backward, dtype is not None, dtype)


def built_on_host(request: Request) -> Workload:
    """No one device need hold the whole model."""
    spec = request.spec
    workload = build_workload(request).placed(HOST, CASTS.get(spec.precision))
    workload = replace(workload, inputs=as_called(workload.model, workload.inputs))
    if spec.eval_mode:
        workload.model.eval()
    initialise_lazy_layers(workload.model, workload.inputs)
    return workload


def microbatches_of(workload: Workload, spec: Spec) -> list[Workload]:
    count = strategy_of(spec).microbatches
    return pieces_of(workload, count, spec.batch_size, "strategy.microbatches")


def fingerprint(workload: Workload) -> str:
    """Of a few numbers from each weight and each tensor of the batch."""
    digest = hashlib.sha256()
    for tensor in (*workload.modules().parameters(), *workload.tensors()):
        if tensor.layout is torch.strided and not estimating.is_on():
            corner = tensor.detach()[(0,) * (tensor.dim() - 1)] if tensor.numel() else tensor
            digest.update(repr((tensor.shape, corner.flatten()[:8].tolist())).encode())
    return digest.hexdigest()


class LossTaker:
    """The batch is the same in each step, so its weights are found once."""

    def __init__(
        self, pieces: Sequence[Workload], weighting: Weighting, device: torch.device
    ) -> None:
        self.weights: Weights | None = None
        self._pieces, self._weighting, self._device = pieces, weighting, device

    def __call__(self) -> Losses:
        return Losses(self._pieces, self._weigh)

    def _weigh(self, output: Any) -> list[float]:
        self.weights = self.weights or self._weighting.weights(self._pieces, output, self._device)
        return self.weights.values
