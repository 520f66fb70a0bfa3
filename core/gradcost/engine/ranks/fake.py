"""Process groups in which one process plays one rank, and nothing is sent."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from threading import Lock

import torch
from torch import Tensor, distributed

from gradcost.engine.ops import estimating, private
from gradcost.errors import SpecError

# Held by the outermost of nested blocks.
_KEEPING = Lock()


@contextmanager
def as_rank(rank: int, count: int) -> Iterator[None]:
    """Make such a group the default one."""
    if distributed.is_initialized():
        raise SpecError(
            "data_parallel: the model's code has started a process group of its own, and gradcost "
            "starts one too. Remove init_process_group from that code, or remove the field "
            "data_parallel."
        )
    private.register_fake_backend()
    distributed.init_process_group("fake", rank=rank, world_size=count)
    try:
        with own_shards_kept():
            yield
    finally:
        distributed.destroy_process_group()


@contextmanager
def own_shards_kept() -> Iterator[None]:
    """Before torch 2.13, a fake reduce-scatter leaves its output unwritten.

    The gradients would then be whatever the memory held, and no two passes could be compared.
    """
    with ExitStack() as stack:
        is_needed = torch.__version__ < "2.13" and not estimating.is_on()
        if is_needed and _KEEPING.acquire(blocking=False):
            stack.callback(_KEEPING.release)
            stack.callback(private.destroy, private.before_reduce_scatter(_keep_own_shard))
        yield


def _keep_own_shard(output: Tensor, whole: Tensor, rank: int) -> None:
    output.copy_(whole.reshape(-1, *output.shape)[rank])
