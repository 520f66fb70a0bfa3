"""A script's process groups. Each rank is a real process with a card of its own, over gloo."""

from collections.abc import Callable, Iterator
from functools import wraps
from types import ModuleType
from typing import Any

import torch
from torch import distributed, nn

from gradcost.engine.ops.private import tree_map_only
from gradcost.engine.script.emulation import private
from gradcost.engine.script.emulation.cuda_api import Patch
from gradcost.engine.script.emulation.kernels import ScriptKernels

_SHARDED = "it shards its model with {}, which an estimate of a script does not follow"
_WAY_OUT = (
    "Describe the model in a spec with data_parallel: {kind: fsdp, devices: N} and estimate that, "
    "or run the script on one GPU or with DistributedDataParallel."
)


def patches(kernels: ScriptKernels) -> Iterator[Patch]:
    def on_card(method: Callable[..., Any]) -> Callable[..., Any]:
        """Native code makes the buckets, in no torch call."""

        @wraps(method)
        def working(*args: Any, **kwargs: Any) -> Any:
            with kernels.card.working(True):
                return method(*args, **kwargs)

        return working

    yield nn.DataParallel, "scatter", _scattered
    # It keeps what a plain one does, and its own kernels have no rules for their shapes.
    yield nn.SyncBatchNorm, "forward", nn.BatchNorm1d.forward
    if not distributed.is_available():
        return
    start, destroy = (
        _over_gloo(distributed.init_process_group, 0),
        distributed.destroy_process_group,
    )
    is_given_up = False

    def give_up(group: Any = None) -> None:
        """The world's group stays, so that the profile of a script that has ended counts NCCL."""
        nonlocal is_given_up
        if group is None or group is distributed.group.WORLD:
            is_given_up = True
        else:
            destroy(group)

    def start_anew(*args: Any, **kwargs: Any) -> None:
        nonlocal is_given_up
        if is_given_up and distributed.is_initialized():
            destroy()
        is_given_up = False
        start(*args, **kwargs)

    for owner in (distributed, distributed.distributed_c10d):
        yield owner, "is_nccl_available", lambda: True
        yield owner, "init_process_group", start_anew
        yield owner, "destroy_process_group", give_up
        yield owner, "new_group", _over_gloo(owner.new_group, 2)
    wrapper = nn.parallel.DistributedDataParallel
    yield from ((wrapper, name, on_card(getattr(wrapper, name))) for name in private.DDP_METHODS)


def refusing(kernels: ScriptKernels, name: str, library: str) -> Callable[..., Iterator[Patch]]:
    """For the module that has the class or the function of that name."""

    def refuse(*_: Any, **__: Any) -> None:
        kernels.refuse(_SHARDED.format(library), _WAY_OUT)

    def of(module: ModuleType) -> Iterator[Patch]:
        found = getattr(module, name)
        yield (found, "__init__", refuse) if isinstance(found, type) else (module, name, refuse)

    return of


def _over_gloo(real: Callable[..., Any], place: int) -> Callable[..., Any]:
    """`place` is that of the argument `backend`."""

    @wraps(real)
    def start(*args: Any, **kwargs: Any) -> Any:
        kwargs = {
            name: own for name, own in kwargs.items() if name not in ("device_id", "pg_options")
        }
        if args[place:]:
            return real(*args[:place], "gloo", *args[place + 1 :], **kwargs)
        return real(*args, **kwargs | {"backend": "gloo"})

    return start


def _scattered(_: nn.Module, inputs: Any, kwargs: Any, device_ids: Any) -> Any:
    """To the one card."""
    args, kwargs = tree_map_only(torch.Tensor, lambda t: t.cuda(device_ids[0]), (inputs, kwargs))
    return (args,), (kwargs or {},)
