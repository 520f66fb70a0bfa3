"""The private names of torch that pipelines add to the recorder's. Check each release."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import CodeType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from gradcost.engine.ops.torch_names import imports_checked, require

with imports_checked():
    from torch._ops import OpOverload
    from torch._subclasses import FakeTensorMode
    from torch.nn.modules.batchnorm import _NormBase as NormWithStatistics

require("torch._C", "_is_fwd_grad_enabled")
require("torch.Tensor", "_version")
require("torch.autograd", "_enable_record_function")
require("torch.nn.RNNBase", "_init_flat_weights")
require("torch.ops.aten", "_assert_tensor_metadata")
require(
    torch.nn.Module(),
    "_backward_hooks _backward_pre_hooks _buffers _forward_hooks _forward_pre_hooks _modules "
    "_non_persistent_buffers_set _parameters",
)

__all__ = ["FakeTensorMode", "NormWithStatistics", "OpOverload"]

ASSERT_METADATA = torch.ops.aten._assert_tensor_metadata.default
# The function by which `checkpoint` held its inputs before 2.13.
CHECKPOINT_INPUTS = "_NoopSaveInputs"
# The attributes of a module: its tables of tensors, the buffers that it does not save, its hooks.
TABLES = ("_parameters", "_buffers")
UNSAVED_BUFFERS = "_non_persistent_buffers_set"
FORWARD_HOOKS = "_forward_"


def running_function(stack: Sequence[CodeType]) -> str | None:
    """The name of the innermost `autograd.Function` that is being applied. `stack` starts there.

    From torch 2.14 on, `apply` has no frame. But it turns forward-mode gradients off meanwhile.
    """
    if torch._C._is_fwd_grad_enabled():
        return None
    names = {}
    for function in _subclasses(torch.autograd.Function):
        for method in {"forward", "setup_context"} & vars(function).keys():
            code = getattr(inspect.unwrap(getattr(function, method)), "__code__", None)
            names[id(code)] = function.__name__
    # Inference mode turns them off too. Otherwise the function's `forward` is not in Python.
    unnamed = None if torch.is_inference_mode_enabled() else "(of unknown name)"
    return next((names[id(code)] for code in stack if id(code) in names), unnamed)


def _subclasses(kind: type) -> Iterator[type]:
    subclasses: list[type] = type.__subclasses__(kind)
    for subclass in subclasses:
        yield subclass
        yield from _subclasses(subclass)


def children_of(module: nn.Module) -> dict[str, Any]:
    """Unlike `named_children`, this has a child as often as it is there."""
    return module._modules


def forward_hooks(module: nn.Module) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def backward_hooks(module: nn.Module) -> list[Any]:
    return [*module._backward_pre_hooks.values(), *module._backward_hooks.values()]


def refresh_weights(layer: nn.RNNBase) -> None:
    layer._init_flat_weights()


def version_of(tensor: Tensor) -> int:
    return tensor._version


@contextmanager
def unprofiled() -> Iterator[None]:
    """A transfer's event lasts until it is waited for, and would enclose the work in between."""
    torch.autograd._enable_record_function(False)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch.autograd._enable_record_function(True)  # type: ignore[attr-defined]


def order_of_work(schedule: str, stages: int, parts_each: int, microbatches: int) -> Any:
    """Each stage's actions by one of torch's schedule classes, which reads little of a stage."""
    from torch.distributed import pipelining

    stand_ins = [
        SimpleNamespace(
            num_stages=stages * parts_each,
            group_size=stages,
            group_rank=0,
            stage_index=stages * index,
            submod=nn.Identity(),
        )
        for index in range(parts_each)
    ]
    given = stand_ins[0] if schedule in ("ScheduleGPipe", "Schedule1F1B") else stand_ins
    return getattr(pipelining, schedule)(given, microbatches).pipeline_order
