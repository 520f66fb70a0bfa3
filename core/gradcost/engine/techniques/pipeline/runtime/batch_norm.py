"""Update batch norm's running statistics once a step, from the whole batch.

Each micro-batch is still normalised by its own statistics. Its forward runs on throwaway copies
of the buffers, while the moments of each layer's input are pooled (Chan et al., 1979).
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradcost.engine.measure.recorder.private import buffers_of
from gradcost.engine.ops.private import BatchNorm
from gradcost.engine.techniques.pipeline.state import State, Tensors

_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")


class _Moments(NamedTuple):
    size: int
    mean: Tensor
    # The sum of squared distances from the mean.
    spread: Tensor

    def pooled(self, other: "_Moments") -> "_Moments":
        count, gap = self.size + other.size, other.mean - self.mean
        between = gap.square() * (self.size * other.size / count)
        return _Moments(
            count, self.mean + gap * (other.size / count), self.spread + other.spread + between
        )


class DeferredBatchNorm(TorchFunctionMode):
    def __init__(self, state: State) -> None:
        super().__init__()
        self._state = state
        names = {
            (id(slot.holder), slot.key): n for n, slots in state.slots.items() for slot in slots
        }
        # Each layer, with the names of its buffers, the mean's first.
        self._layers = {
            layer: [names[id(buffers_of(layer)), key] for key in _BUFFERS]
            for layer in state.model.modules()
            if isinstance(layer, BatchNorm) and layer.training and layer.track_running_stats
        }
        self._by_mean: dict[int, BatchNorm] = {}
        self._calls: Counter[BatchNorm] = Counter()
        # A layer that the model calls twice is updated twice, as it would be on the whole batch.
        self._moments: dict[tuple[BatchNorm, int], _Moments] = {}

    @contextmanager
    def collecting(self, tensors: Tensors) -> Iterator[None]:
        layers = {layer: names for layer, names in self._layers.items() if names[0] in tensors}
        real = {name: tensors[name] for names in layers.values() for name in names}
        tensors |= {name: tensor.clone() for name, tensor in real.items()}
        self._by_mean = {id(tensors[names[0]]): layer for layer, names in layers.items()}
        self._calls.clear()
        try:
            with self:
                yield
        finally:
            tensors |= real

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if "batch_norm" in getattr(func, "__name__", ""):
            for argument in (*args, *kwargs.values()):
                if (layer := self._by_mean.get(id(argument))) is not None:
                    self._collect(layer, args[0].detach())
        return func(*args, **kwargs)

    def _collect(self, layer: BatchNorm, inputs: Tensor) -> None:
        inputs = inputs.to(torch.promote_types(inputs.dtype, torch.float32))
        variance, mean = torch.var_mean(inputs, [0, *range(2, inputs.dim())], correction=0)
        count = inputs.numel() // inputs.shape[1]
        moments, key = _Moments(count, mean, variance * count), (layer, self._calls[layer])
        self._moments[key] = self._moments[key].pooled(moments) if key in self._moments else moments
        self._calls[layer] += 1

    def update(self) -> None:
        for (layer, _), moments in self._moments.items():
            mean, variance, batches = self._state.read(self._layers[layer]).values()
            batches.add_(1)
            share = 1 / int(batches) if layer.momentum is None else layer.momentum
            mean.lerp_(moments.mean.to(mean.dtype), share)
            variance.lerp_((moments.spread / (moments.size - 1)).to(variance.dtype), share)
        self._moments.clear()
