"""The private names of torch that the emulation rests on. Check these on a new torch release."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from gradcost.engine.ops.torch_names import imports_checked, require

with imports_checked():
    from torch.overrides import _get_current_function_mode_stack
    from torch.utils import _device

require("torch._C", "DispatchKey TensorBase _EnableTorchFunction _accelerator_getAccelerator")
require("torch._C._autograd", "_push_saved_tensors_default_hooks")
require("torch._C._functorch", "get_unwrapped is_functorch_wrapped_tensor")
require("torch._C._nn", "_parse_to")
require("torch.UntypedStorage", "_cdata")
require("torch.autograd", "_engine_run_backward")
require("torch.cuda", "_lazy_init")
require("torch.nn.parallel.DistributedDataParallel", "_post_forward _pre_forward")
require("torch.ops.aten", "_local_scalar_dense")
require("torch.ops.aten.add.Tensor", "_op_dk")
require("torch.serialization", "_package_registry")
require("torch.utils._device", "CURRENT_DEVICE _device_constructors")

_C: Any = torch._C

TensorBase = _C.TensorBase
# What `Module.to` reads its arguments with.
parse_to = _C._nn._parse_to
READ_NUMBER = torch.ops.aten._local_scalar_dense.default
# Each by its owner and its name, so that it can be replaced.
RUN_BACKWARD = torch.autograd, "_engine_run_backward"
START_CUDA = torch.cuda, "_lazy_init"
GET_ACCELERATOR = _C, "_accelerator_getAccelerator"
PUSH_SAVING_HOOKS = _C._autograd, "_push_saved_tensors_default_hooks"
with_torch_function = _C._EnableTorchFunction
DDP_METHODS = ("__init__", "_pre_forward", "_post_forward")


def default_device(function: Callable[..., Any]) -> torch.device | None:
    """Where that function makes its tensor, if `torch.set_default_device` or the like has said."""
    device = _device.CURRENT_DEVICE
    return device if device is not None and function in _device._device_constructors() else None


def decomposed(op: Any, *args: Any, **kwargs: Any) -> Any:
    """By torch's own C++, whatever has been put in its place."""
    return op._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def is_active(mode: TorchFunctionMode) -> bool:
    return mode in _get_current_function_mode_stack()


def id_of_storage(storage: torch.UntypedStorage | torch.TypedStorage) -> int:
    return int(getattr(storage, "_untyped_storage", storage)._cdata)


def untyped(storage: torch.UntypedStorage | torch.TypedStorage) -> torch.UntypedStorage:
    return getattr(storage, "_untyped_storage", storage)  # type: ignore[arg-type]


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """What lies under the wrappers of `vmap` and `grad`."""
    while _C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor


def work_that_gave(result: object) -> Any:
    """What a collective gives to wait for."""
    require("torch._C._distributed_c10d", "_create_work_from_future")
    future: torch.futures.Future[object] = torch.futures.Future()
    future.set_result(result)
    return _C._distributed_c10d._create_work_from_future(future).boxed()


@contextmanager
def restoring_first(restore: Callable[[Any, str], Any]) -> Iterator[None]:
    """`torch.load` asks it first where a storage goes."""
    entry = (0, lambda _: None, restore)
    torch.serialization._package_registry.insert(0, entry)
    try:
        yield
    finally:
        torch.serialization._package_registry.remove(entry)
