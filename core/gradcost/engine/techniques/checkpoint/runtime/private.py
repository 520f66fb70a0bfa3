"""The private names of torch that checkpointing adds to the recorder's. Check each release."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from gradcost.engine.measure.recorder.private import (
    buffers_of,
    parameters_of,
    saves_of,
    without_torch_function,
)
from gradcost.engine.ops.torch_names import imports_checked, require

with imports_checked():
    from torch.overrides import _get_current_function_mode_stack

require(
    "torch._C",
    "DispatchKey _AutoDispatchBelowADInplaceOrView _DisableAutocast _DisableTorchDispatch "
    "_SetExcludeDispatchKeyGuard _current_graph_task_id _dispatch_keys _is_fwd_grad_enabled "
    "_len_torch_dispatch_stack _pop_torch_dispatch_stack _push_on_torch_dispatch_stack "
    "_set_grad_enabled",
)
require("torch._C._autograd", "_top_saved_tensors_default_hooks")
require("torch._C._functions.AccumulateGrad", "_input_metadata")
require("torch._C._functorch", "is_functorch_wrapped_tensor")
require("torch._C.Generator", "_cdata")
require("torch.Tensor", "_backward_hooks _is_zerotensor _post_accumulate_grad_hooks")
require("torch.autograd.Variable._execution_engine", "queue_callback")
require("torch.nn.Module", "_call_impl _compiled_call_impl")
require(
    "torch.nn.modules.module",
    "_global_backward_hooks _global_backward_pre_hooks _global_forward_hooks "
    "_global_forward_pre_hooks",
)
require("torch.nn.parallel.DistributedDataParallel", "_get_active_ddp_module")
require("torch.ops.aten.add.Tensor", "_op")

_C: Any = torch._C
_VERSIONING = _C.DispatchKey.ADInplaceOrView

# Changes when this thread starts or leaves a backward pass.
backward_pass = _C._current_graph_task_id
function_modes: Callable[[], list[object]] = _get_current_function_mode_stack
mode_count = _C._len_torch_dispatch_stack
push_mode = _C._push_on_torch_dispatch_stack
pop_mode = partial(_C._pop_torch_dispatch_stack, None)
without_modes = _C._DisableTorchDispatch
set_grad_enabled = _C._set_grad_enabled
is_functorch_wrapper = _C._functorch.is_functorch_wrapped_tensor

COMPILED_NODE = "CompiledFunctionBackward"

_CLASSES = (Tensor, torch.nn.Parameter)
_plain_keys: dict[int, bool] = {}


def pack_hook() -> object:
    """That of the innermost `saved_tensors_hooks`, or None."""
    hooks = _C._autograd._top_saved_tensors_default_hooks(False)
    return hooks and hooks[0]


def is_plain(tensor: Tensor) -> bool:
    """Whether a storage, a dtype and strides say all that there is to say about a tensor."""
    keys = _C._dispatch_keys(tensor).raw_repr()
    plain = _plain_keys.get(keys)
    if plain is None:
        plain = _plain_keys[keys] = (
            not _C._dispatch_keys(tensor).has(_C.DispatchKey.Python)
            and tensor.layout is torch.strided
            and tensor.device.type in ("cpu", "cuda")
            and not (tensor.is_nested or tensor.is_quantized or tensor._is_zerotensor())
            and not (tensor.is_conj() or tensor.is_neg() or is_functorch_wrapper(tensor))
        )
    return plain


def storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    """Cheaper than `is_plain`, for telling that a tensor lies in no storage of interest."""
    try:
        return tensor.untyped_storage() if type(tensor) in _CLASSES or is_plain(tensor) else None
    except (RuntimeError, NotImplementedError):
        return None


def untyped(storage: object) -> object:
    return getattr(storage, "_untyped_storage", storage)


def alias_of(tensor: Tensor) -> Tensor:
    """The same memory and version counter, without the graph, from inside a dispatch mode."""
    with _C._SetExcludeDispatchKeyGuard(_VERSIONING, False):
        return detached(tensor)


def detached(tensor: Tensor) -> Tensor:
    """Never of a subclass, which would be a view that holds its base."""
    if type(tensor) in _CLASSES:
        return tensor.detach()
    with without_torch_function():
        return tensor.detach()


def in_custom_function() -> bool:
    """`Function.apply` turns forward-mode gradients off while it runs `forward`."""
    return not _C._is_fwd_grad_enabled()


@contextmanager
def below_autograd() -> Iterator[None]:
    """Ops run as they do inside a dispatch mode: with no graph, no casts and no function modes."""
    with _C._AutoDispatchBelowADInplaceOrView(), _C._DisableAutocast(), without_torch_function():
        yield


def kernel_of(func: Any) -> Callable[..., Any]:
    """What an op's `__call__` forwards to."""
    return func._op  # type: ignore[no-any-return]


def identity_of(generator: torch.Generator) -> int:
    """An op's argument is another Python object than the one that the user passed."""
    return generator._cdata  # type: ignore[attr-defined,no-any-return]


def entry_of(module: torch.nn.Module) -> str:
    """The attribute that calling the module calls. It runs the hooks, and any compiled code."""
    return "_call_impl" if module._compiled_call_impl is None else "_compiled_call_impl"


def own_tensors(module: torch.nn.Module) -> Iterator[Tensor]:
    """Its parameters, buffers and other tensor attributes, without its children's."""
    for table in (parameters_of(module), buffers_of(module), vars(module)):
        for value in table.values():
            if isinstance(value, Tensor):
                yield value


def accumulation_hooks(leaf: Tensor) -> dict[Any, Any]:
    return leaf._post_accumulate_grad_hooks or {}


def gradient_hooks(tensor: Tensor) -> list[object]:
    with without_torch_function():
        return [*(tensor._backward_hooks or {}).values()]


def global_module_hooks() -> list[object]:
    tables = vars(torch.nn.modules.module)
    kinds = ("forward_pre", "forward", "backward_pre", "backward")
    return [hook for kind in kinds for hook in tables[f"_global_{kind}_hooks"].values()]


def is_checkpointed(node: Any) -> bool:
    """Whether a backward node belongs to `torch.utils.checkpoint`, reentrant or not."""
    if type(node).__name__ == "CheckpointFunctionBackward":
        return True
    hooks = (getattr(saved, "unpack_hook", None) for saved in saves_of(node))
    return any(getattr(hook, "__module__", "") == "torch.utils.checkpoint" for hook in hooks)


def result_bytes(node: Any) -> int:
    """Of the forward op that a backward node belongs to."""
    dense = (result for result in node._input_metadata if not result.is_nested_tensor)
    return sum(prod(result.shape) * result.dtype.itemsize for result in dense)


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_under_static_graph() -> bool:
    wrapper = torch.nn.parallel.DistributedDataParallel._get_active_ddp_module()
    return wrapper is not None and bool(wrapper.static_graph)
