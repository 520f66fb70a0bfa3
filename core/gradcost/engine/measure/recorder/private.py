"""Every private name of torch that the recorder rests on. Check these on a new torch release."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch._C._profiler import RecordScope, _EventType, _ExperimentalConfig, _RecordFunctionFast
from torch.autograd.profiler import profile

# A node of the profiler's event tree: name, children, start_time_ns, end_time_ns, start_tid,
# correlation_id and extra_fields.
Event = Any

ALLOCATION = "[memory]"
BACKWARD_PREFIX = "autograd::engine::evaluate_function: "
DISPATCH_MODE = "PythonDispatchMode"
OPTIMIZER_PREFIX = "Optimizer."
# On a CPU, autograd moves to another thread when backward passes nest deeper than this.
MOST_NESTED_PASSES = 60

# A named span in the event tree. `record_function` does the same at ten times the cost.
Span = _RecordFunctionFast

profiler_is_on = torch._C._autograd._profiler_enabled
without_torch_function = torch._C.DisableTorchFunction
push_mode = torch._C._push_on_torch_function_stack
pop_mode = torch._C._pop_torch_function_stack
mode_count = torch._C._len_torch_function_stack
mode_at = torch._C._get_function_stack_at

# What `record_function` calls. A span around either would overlap the one that it opens or closes.
SPAN_OPS = (
    torch.ops.profiler._record_function_enter_new,
    torch.ops.profiler._record_function_exit,
    torch.ops.profiler._record_function_exit._RecordFunction,
)

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def host_profiler() -> profile:
    # Correlation only serves to link kernels to ops.
    config = _ExperimentalConfig(disable_external_correlation=True)
    return profile(profile_memory=True, use_kineto=True, experimental_config=config)


def event_tree(profiler: profile) -> list[Event]:
    return list(profiler.kineto_results.experimental_event_tree())  # type: ignore[union-attr]


def flat_events(profiler: profile) -> list[Any]:
    """Slower than the tree, but only these link a kernel to its op and a node to its thread."""
    return list(profiler.kineto_results.events())  # type: ignore[union-attr]


def is_op(event: Event) -> bool:
    """False for kernels, driver calls and notices of running out of memory."""
    return bool(event.tag == _EventType.TorchOp)


def on_host(events: list[Event]) -> Iterator[Event]:
    """Ops and allocations only. A device mirrors spans under the same name as on the host."""
    for event in events:
        if event.name == ALLOCATION or is_op(event):
            yield event
        else:
            yield from on_host(event.children)


def is_users_span(event: Event) -> bool:
    return bool(event.extra_fields.scope == RecordScope.USER_SCOPE)


def is_script(event: Event) -> bool:
    return bool(event.extra_fields.scope == RecordScope.TORCHSCRIPT_FUNCTION)


def in_node() -> bool:
    """Whether this thread is running a backward node."""
    return torch._C._current_graph_task_id() != -1


def is_compiled(module: torch.nn.Module) -> bool:
    return type(module).__name__ == "OptimizedModule" or module._compiled_call_impl is not None


def has_pre_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_pre_hooks)


def parameters_of(module: torch.nn.Module) -> Mapping[str, torch.Tensor | None]:
    """Its own, without the cost of `named_parameters`."""
    return module._parameters


def buffers_of(module: torch.nn.Module) -> dict[str, torch.Tensor | None]:
    return module._buffers


def dense_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The ordinary tensors that hold a sparse tensor's data, or a wrapper subclass's."""
    if type(tensor) in _PLAIN and tensor.layout is torch.strided:
        return [tensor]
    if hasattr(tensor, "__tensor_flatten__"):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [part for t in inner if isinstance(t, torch.Tensor) for part in dense_parts(t)]
    if tensor.layout == torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.detach().values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.detach().values()]
    return [tensor]


def saved_tensors(node: Any) -> Iterator[torch.Tensor]:
    """What a backward node keeps, read without unpacking, which would recompute a checkpoint."""
    for name in dir(type(node)):
        if name.startswith("_raw_saved_"):
            try:
                saved = getattr(node, name)
            except RuntimeError:  # Already freed by a backward pass.
                continue
            for item in saved if isinstance(saved, tuple) else (saved,):
                if isinstance(data := getattr(item, "data", None), torch.Tensor):
                    yield data
