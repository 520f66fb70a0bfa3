"""One rank's part in a job's step: its share of the batch, and the model as torch wraps it."""

import time
from collections.abc import Callable, MutableMapping, ValuesView
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, distributed
from torch.nn.parallel import DistributedDataParallel

from gradcost.engine.models.workload import Workload
from gradcost.engine.ops import estimating
from gradcost.engine.ranks.join import fingerprint, require_same
from gradcost.engine.slicing.batch import Batch
from gradcost.engine.slicing.reading import by_samples
from gradcost.engine.techniques.data_parallel.sharding import shard
from gradcost.engine.techniques.data_parallel.shares import (
    Shares,
    by_rank,
    initialise_alike,
    rows_of,
    usage_of,
)
from gradcost.engine.training.job import Part
from gradcost.engine.training.step import Proceed, Ranks, Slice, Step
from gradcost.errors import SpecError
from gradcost.spec.techniques.data_parallel import DataParallel
from gradcost.spec.techniques.precision import Precision

_LOSS_HAS_WEIGHTS = (
    "data_parallel: the loss has parameters of its own, whose gradients the ranks would not "
    "average. Make the loss a part of the model."
)
_SEVERAL_DTYPES = (
    "data_parallel: torch's ZeroRedundancyOptimizer takes one dtype, but this model trains {}. "
    "Use another kind than zero1. With lora, you can instead set lora.autocast_adapter_dtype to "
    "false, which gives the adapters the model's dtype."
)
_UNUSED = (
    "data_parallel: {} got no gradient in this step, and the other ranks may wait for it. "
    "Set data_parallel.find_unused_parameters to true."
)


@dataclass
class Seat:
    """Which rank a step is built for. The steps of one job share it."""

    index: int = 0
    # In an estimate, the first step that is built works them out.
    shares: Shares | None = None
    # Planning runs passes of its own, which DistributedDataParallel cannot follow.
    is_measured: bool = False


class RankPart(Part[DataParallel], Ranks):
    plan: Seat
    builds_on_host = slices_batch = has_others = is_data_parallel = True

    def prepare(self, step: Step) -> None:
        if any(p.requires_grad for p in step.workload.modules()[1:].parameters()):
            raise SpecError(_LOSS_HAS_WEIGHTS)
        seat, self._device = self.plan, step.device
        initialise_alike(step, step.spec)
        shares = seat.shares = seat.shares or _estimated_shares(step)
        require_same(step.workload, shares.fingerprint)
        rows, usage = shares.rows[seat.index], shares.usage
        own = _share(step.workload, range(rows[0].start, rows[-1].stop), step.device)
        self.wrapper: DistributedDataParallel | None = None
        if self.section.shards_weights:
            self._shard(step, usage.units, usage.differs)
        else:
            own.model.to(step.device)
        for module in own.modules()[1:]:
            module.to(step.device)
        if seat.is_measured and not self.section.shards_weights:
            self._wrap(own, usage.has_unused)
        step.ranks, step.workload = self, own
        step.slices = self._slices(own, rows, shares.weights[seat.index])
        # Of each step so far: the processor time of this rank, and in an estimate what it sent.
        self.busy_seconds, self.sent_bytes = list[float](), 0

    def gradients(self, step: Step, proceed: Proceed) -> None:
        self._start = time.process_time()
        if estimating.state is not None:
            estimating.state.sent_bytes = 0
        proceed()
        if self.wrapper is not None and not self.wrapper.find_unused_parameters:
            for name, parameter in step.workload.model.named_parameters():
                if parameter.requires_grad and parameter.grad is None:
                    raise SpecError(_UNUSED.format(name))

    def update(self, step: Step, proceed: Proceed) -> None:
        proceed()
        self.busy_seconds.append(time.process_time() - self._start)
        self.sent_bytes = estimating.state.sent_bytes if estimating.state else 0

    def anywhere(self, condition: bool) -> bool:
        if estimating.is_on():
            return condition
        count = torch.tensor(int(condition), device=self._device)
        distributed.all_reduce(count)
        return bool(count)

    def line_up(self) -> None:
        distributed.barrier()

    def optimizer(
        self, make: Callable[[list[Tensor]], torch.optim.Optimizer], parameters: list[Tensor]
    ) -> torch.optim.Optimizer:
        if self.section.kind != "zero1":
            return make(parameters)
        from torch.distributed.optim import ZeroRedundancyOptimizer

        if len(dtypes := sorted({str(p.dtype).removeprefix("torch.") for p in parameters})) > 1:
            raise SpecError(_SEVERAL_DTYPES.format(" and ".join(dtypes)))

        def local(groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
            own = [parameter for group in groups for parameter in group["params"]]
            # With more ranks than parameters, some have none.
            return make(own) if own else torch.optim.SGD([{"params": []}])

        return ZeroRedundancyOptimizer(parameters, local)  # type: ignore[arg-type]

    def _shard(self, step: Step, units: list[str], differs: bool) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy

        model: Any = step.workload.model
        mesh = init_device_mesh(step.device.type, (self.section.devices,))
        options: dict[str, Any] = {"mesh": mesh}
        if self.section.kind == "zero2":
            options["reshard_after_forward"] = False
        if dtype := Precision.of(step.spec.precision).autocast:
            options["mp_policy"] = MixedPrecisionPolicy(getattr(torch, dtype), torch.float32)
        shard(model, [*map(model.get_submodule, units)], **options)
        asked = self.section.find_unused_parameters
        if differs if asked is None else asked:
            if not hasattr(model, "set_reduce_scatter_unused_params"):
                raise SpecError(
                    "data_parallel: the ranks use different parameters, which the fully_shard of "
                    f"torch {torch.__version__} cannot follow. Use ddp, or torch 2.13 or newer."
                )
            model.set_reduce_scatter_unused_params(True)

    def _wrap(self, own: Workload, has_unused: bool) -> None:
        asked, is_estimate = self.section.find_unused_parameters, estimating.is_on()
        self.wrapper = DistributedDataParallel(
            own.model,
            device_ids=[self._device] if self._device.type == "cuda" else None,
            find_unused_parameters=has_unused if asked is None else asked,
            init_sync=not is_estimate,
        )
        # It sorts its buckets anew in the second step.
        self.warm_up_steps = 2
        if is_estimate:
            seen = WeakValueDictionary[int, Tensor]()
            self.wrapper.register_comm_hook(seen, _averaged)
            self.buckets = ValuesView(seen)

    def _slices(self, own: Workload, rows: list[range], weights: list[float]) -> list[Slice]:
        first = rows[0].start
        pieces = Batch(own).pieces([range(r.start - first, r.stop - first) for r in rows])
        if self.wrapper is not None:
            calls = [partial(_unsynced, self.wrapper)] * len(pieces[1:]) + [self.wrapper]
            pieces = [replace(piece, call=call) for piece, call in zip(pieces, calls, strict=True)]
        # The ranks take the mean of their gradients.
        scaled = [weight * self.section.devices for weight in weights]
        return [Slice(*each) for each in zip(pieces, scaled, strict=True)]


def _estimated_shares(step: Step) -> Shares:
    """The weights change no byte, and the first slice stands for all."""
    rows = rows_of(step, step.spec)
    values = by_rank(by_samples([own for share in rows for own in share]), rows)
    return Shares(rows, values, usage_of(step, rows[0][:1]), fingerprint(step.workload))


def _share(whole: Workload, rows: range, device: torch.device) -> Workload:
    """In tensors of its own, so that the rest of the batch is freed."""

    def own(tensor: Tensor) -> Tensor:
        return tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)

    return (Batch(whole).take(rows) if rows else whole).with_tensors(own)


def _unsynced(wrapper: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> Any:
    with wrapper.no_sync():
        return wrapper(*args, **kwargs)


def _averaged(
    seen: MutableMapping[int, Tensor],
    bucket: distributed.GradBucket,  # type: ignore[name-defined]
) -> torch.futures.Future[Tensor]:
    """torch's own hook asks the collective for its result, which a fake one does not have."""
    seen[bucket.index()] = bucket.buffer()
    distributed.all_reduce(bucket.buffer())
    done: torch.futures.Future[Tensor] = torch.futures.Future()
    done.set_result(bucket.buffer())
    return done
