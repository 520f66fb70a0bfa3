"""The private state of `fully_shard` that planning puts aside. Check each release."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import distributed, nn

from gradcost.engine.ops.torch_names import require

PROCESS_GROUPS = ("shard_process_group", "replicate_process_group", "reduce_scatter_process_group")
_OF_CONTEXT = {"iter_forward_root": None, "post_backward_final_callback_queued": False}
_OF_COMMUNICATION: dict[str, Any] = {
    "post_forward_order": [],
    "all_gather_state": None,
    # torch 2.11 has the first of these, and 2.13 the second.
    "reduce_scatter_state": None,
    "reduce_scatter_states": [],
}
_OF_GROUP: dict[str, Any] = {
    "_post_forward_indices": [],
    "_all_gather_result": None,
    "_partial_reduce_output": None,
}
_OF_PARAMETER = {"unsharded_accumulated_grad": None}


def fsdp_states(model: nn.Module) -> list[Any]:
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is None:
        return []
    own = [module for module in model.modules() if isinstance(module, fsdp.FSDPModule)]
    if own:
        require("torch.distributed.fsdp.FSDPModule", "_get_fsdp_state")
    return [*dict.fromkeys(module._get_fsdp_state() for module in own)]


def fsdp_groups(model: nn.Module) -> Iterator[Any]:
    for state in fsdp_states(model):
        if (groups := getattr(state, "_fsdp_param_groups", None)) is None:
            require(state, "_fsdp_param_group")
            groups = [state._fsdp_param_group]
        for group in filter(None, groups):
            require(
                group,
                "_to_sharded device fsdp_params is_unsharded mesh_info post_forward_mesh_info "
                "unshard wait_for_unshard",
            )
            yield group


def shard_again(group: Any) -> None:
    group._to_sharded()


def pass_state(model: nn.Module) -> Iterator[tuple[Any, str, object]]:
    """What a pass changes: the object that has it, its name, and its value between two steps."""
    tables: list[tuple[Any, dict[str, Any]]] = []
    for owner in (*fsdp_states(model), *fsdp_groups(model)):
        require(owner, "_training_state")
        tables.append((owner, {"_training_state": type(owner._training_state).IDLE}))
    for state in fsdp_states(model):
        require(state, "_comm_ctx _state_ctx")
        tables += [(state._state_ctx, _OF_CONTEXT), (state._comm_ctx, _OF_COMMUNICATION)]
    for group in fsdp_groups(model):
        tables += [(group, _OF_GROUP), *((own, _OF_PARAMETER) for own in group.fsdp_params)]
    # FSDP sets some of these only in its first pass.
    for owner, table in tables:
        yield from ((owner, name, idle) for name, idle in table.items() if hasattr(owner, name))


def fake_group(real: Any, device: torch.device) -> distributed.ProcessGroup:
    require("torch._C._distributed_c10d.FakeProcessGroup", "_create_internal")
    require("torch._C._distributed_c10d.ProcessGroup", "_register_backend _set_default_backend")
    c10d: Any = torch._C._distributed_c10d
    group = c10d.ProcessGroup(c10d.HashStore(), real.rank(), real.size())
    backend = c10d.FakeProcessGroup._create_internal(real.rank(), real.size())
    group._register_backend(device, c10d.ProcessGroup.BackendType.CUSTOM, backend)
    group._set_default_backend(c10d.ProcessGroup.BackendType.CUSTOM)
    return group  # type: ignore[no-any-return]
