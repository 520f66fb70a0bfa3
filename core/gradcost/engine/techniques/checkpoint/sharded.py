"""Let one rank plan a model under `fully_shard` by itself, and leave FSDP as it was.

Ranks plan with different numbers of passes, and one may plan again for a batch that only it has. So
planning must send nothing. For that time FSDP is given a fake process group, whose all-gather
repeats this rank's shard: the values are wrong, and the bytes are right.
"""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from gradcost.engine.ranks.fake import own_shards_kept
from gradcost.engine.techniques.checkpoint import private


def is_sharded(model: nn.Module) -> bool:
    return bool(private.fsdp_states(model))


@contextmanager
def by_itself(model: nn.Module) -> Iterator[None]:
    """Inside it, call `end_pass` after each pass."""
    with ExitStack() as stack:
        stack.enter_context(own_shards_kept())
        for group in private.fsdp_groups(model):
            for mesh in filter(None, (group.mesh_info, group.post_forward_mesh_info)):
                for name in (
                    name for name in private.PROCESS_GROUPS if getattr(mesh, name, None) is not None
                ):
                    stack.callback(setattr, mesh, name, real := getattr(mesh, name))
                    setattr(mesh, name, private.fake_group(real, group.device))
        for owner, name, _ in private.pass_state(model):
            stack.callback(setattr, owner, name, getattr(owner, name))
        # The other ranks will not gather these again, so this one must not either.
        for group in (group for group in private.fsdp_groups(model) if group.is_unsharded):
            outputs = [t for parameter in group.fsdp_params for t in parameter.all_gather_outputs]
            stack.callback(_gather_again, group, outputs, [t.to("cpu", copy=True) for t in outputs])
        stack.callback(end_pass, model)
        end_pass(model)
        yield


def end_pass(model: nn.Module) -> None:
    """Forget a pass that no backward pass has ended, and shard all weights again."""
    for owner, name, idle in private.pass_state(model):
        setattr(owner, name, copy.copy(idle))
    for group in private.fsdp_groups(model):
        private.shard_again(group)


def _gather_again(group: Any, outputs: list[torch.Tensor], values: list[torch.Tensor]) -> None:
    group.unshard()
    group.wait_for_unshard()
    for output, own in zip(outputs, values, strict=True):
        output.data.copy_(own)
