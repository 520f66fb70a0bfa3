"""Process groups in which one process plays one rank, and nothing is sent."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import distributed

from gradcost.engine.ops.private import register_fake_backend
from gradcost.errors import SpecError


@contextmanager
def as_rank(rank: int, count: int) -> Iterator[None]:
    """Make such a group the default one."""
    if distributed.is_initialized():
        raise SpecError(
            "data_parallel: the model's code has started a process group of its own, and gradcost "
            "starts one too. Remove init_process_group from that code, or remove the field "
            "data_parallel."
        )
    register_fake_backend()
    distributed.init_process_group("fake", rank=rank, world_size=count)
    try:
        yield
    finally:
        distributed.destroy_process_group()
