"""Every private name of torch that the recorder rests on. Check these on a new torch release."""

import inspect
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from operator import itemgetter
from types import FrameType
from typing import Any, ParamSpec, TypeVar

import torch
from torch.autograd.profiler import profile

from gradcost.engine.ops.torch_names import imports_checked, require

with imports_checked():
    from torch._C._profiler import RecordScope, _EventType, _ExperimentalConfig, _RecordFunctionFast

require(
    "torch._C",
    "DisableTorchFunction _current_graph_task_id _get_function_stack_at "
    "_len_torch_function_stack _pop_torch_function_stack _push_on_torch_function_stack",
)
require(
    "torch._C._autograd",
    "_disable_profiler _enable_profiler _enable_record_function _get_sequence_nr "
    "_prepare_profiler _profiler_enabled _record_function_with_args_enter "
    "_record_function_with_args_exit",
)
require("torch._C._autograd._ProfilerResult", "events experimental_event_tree")
require("torch._C._functions.AccumulateGrad", "_sequence_nr")
require(
    "torch._C._profiler._ProfilerEvent",
    "children correlation_id end_time_ns extra_fields name start_tid start_time_ns tag",
)
require("torch._compile", "_disable_dynamo")
require("torch.Tensor", "_indices _values")
require("torch.autograd.profiler", "_is_profiler_enabled")
require("torch.cuda", "_is_in_bad_fork")
require("torch.ops.profiler", "_record_function_enter_new")
require("torch.ops.profiler._record_function_exit", "_RecordFunction")
require(
    torch.nn.Module(),
    "_buffers _call_impl _compiled_call_impl _forward_pre_hooks _modules _parameters",
)

P = ParamSpec("P")
T = TypeVar("T")
# A node of the profiler's event tree: name, children, start_time_ns, end_time_ns, start_tid,
# correlation_id and extra_fields.
Event = Any

ALLOCATION = "[memory]"
BACKWARD_PREFIX = "autograd::engine::evaluate_function: "
DISPATCH_MODE = "PythonDispatchMode"
OPTIMIZER_PREFIX = "Optimizer."
OUT_OF_MEMORY = "[OutOfMemory]"
LOADER_PREFIX = "enumerate(DataLoader)#"
COMPILING_SUFFIX = "(dynamo_timed)"
# The calls of compiled code. Their names go on with a number or a hash, which differs between runs.
COMPILED_REGION = "Torch-Compiled Region"
COMPILED_NAMES = {COMPILED_REGION: COMPILED_REGION, "## Call CompiledFxGraph": "CompiledFxGraph"}
# The ops that start a collective or wait for one, and the spans that last while one is under way.
COLLECTIVE_OPS = ("c10d::", "_c10d_functional::", "record_param_comms")
COLLECTIVE_SPANS = ("gloo:", "nccl:")
# In these FSDP fills its buffers, sends them and unpacks them.
GATHERING_SPAN, REDUCING_SPAN = "FSDP::all_gather", "FSDP::post_backward_reduce"
UNPACKING_SPAN = "FSDP::all_gather_copy_out"
SHARDING_SPANS = (GATHERING_SPAN, REDUCING_SPAN)
FSDP_PREFIX = "FSDP::"
BEFORE_FORWARD_SPAN = "FSDP::pre_forward"
OTHER_PASS_SPANS = ("FSDP::root_", "FSDP::pre_backward", "FSDP::post_backward")
# The attributes in which a module holds its children and tensors, and a wrapper its model.
MODULE_TABLES = ("_modules", "_parameters", "_buffers")
WRAPPED = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
# The function in whose frame a thread stands while autograd runs a backward pass.
RUN_BACKWARD = "_engine_run_backward"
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
observe_ops = torch._C._autograd._enable_record_function
next_node_number = torch._C._autograd._get_sequence_nr

# What `record_function` calls. A span around either would overlap the one that it opens or closes.
open_span = torch.ops.profiler._record_function_enter_new
close_span = torch.ops.profiler._record_function_exit._RecordFunction
SPAN_OPS = (open_span, close_span, torch.ops.profiler._record_function_exit)

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def quiet_profiler(**options: Any) -> profile:
    # Kineto would log two lines for each recording.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    return profile(profile_memory=True, use_kineto=True, **options)


def host_profiler() -> profile:
    # Correlation only serves to link kernels to ops.
    config = _ExperimentalConfig(disable_external_correlation=True)
    return quiet_profiler(experimental_config=config)


@contextmanager
def sparse_profiler(roots: list[Event]) -> Iterator[None]:
    """It has events for allocations and for `user_span`, and none for ops. `roots` gets them."""
    _start_profiler(RecordScope.USER_SCOPE)
    try:
        yield
    finally:
        roots += torch._C._autograd._disable_profiler().experimental_event_tree()


def user_span(name: str) -> None:
    """An empty one."""
    handle = torch._C._autograd._record_function_with_args_enter(name)
    torch._C._autograd._record_function_with_args_exit(handle)


def start_allocation_log() -> None:
    # No scope at all would mean every scope. This one has no events outside mobile builds.
    _start_profiler(RecordScope.LITE_INTERPRETER)


def _start_profiler(scope: RecordScope) -> None:
    config, activities = host_profiler().config(), {torch.profiler.ProfilerActivity.CPU}
    torch._C._autograd._prepare_profiler(config, activities)
    torch._C._autograd._enable_profiler(config, activities, {scope})  # type: ignore[call-arg]


def stop_allocation_log(end_ns: int | None = None) -> list[int] | None:
    """Each change in bytes until then, in order. None if torch.profiler has replaced the log."""
    if torch.autograd.profiler._is_profiler_enabled or not profiler_is_on():
        return None
    events: list[Any] = torch._C._autograd._disable_profiler().events()
    changes = [(e.start_ns(), e.nbytes()) for e in events if e.device_type().name == "CPU"]
    ordered = sorted(changes, key=itemgetter(0))
    return [size for time_ns, size in ordered if end_ns is None or time_ns <= end_ns]


def is_forked_off_cuda() -> bool:
    return bool(torch.cuda._is_in_bad_fork())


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


@contextmanager
def around_compiled_calls(
    enter: Callable[[torch.nn.Module | None], Callable[[], None]],
) -> Iterator[None]:
    """`enter` gets the module of a `Module.compile`, and returns what ends the call.

    Each compiled function has a list of such hooks, but nothing lists the functions. So their class
    adds to the list when it is read for a call.
    """
    if (dynamo := sys.modules.get("torch._dynamo.eval_frame")) is None:
        yield
        return
    require("torch._dynamo.eval_frame", "_TorchDynamoContext")
    name = "enter_exit_hooks"

    def read(context: object) -> Any:
        own, caller = vars(context)[name], sys._getframe(1)
        if caller.f_code.co_name != "compile_wrapper":
            return own
        function = inspect.unwrap(caller.f_locals["fn"])
        is_module = getattr(function, "__name__", "") == "_call_impl"
        return [lambda: enter(function.__self__ if is_module else None), *own]

    hooks = property(read, lambda context, own: vars(context).__setitem__(name, own))
    setattr(dynamo._TorchDynamoContext, name, hooks)
    try:
        yield
    finally:
        delattr(dynamo._TorchDynamoContext, name)


def uncompiled(function: Callable[P, T]) -> Callable[P, T]:
    """Compiled code leaves its graph to call it. Unlike the public way, it imports nothing."""
    return torch._compile._disable_dynamo(lambda *args, **kwargs: function(*args, **kwargs))


def in_compiled() -> bool:
    """Whether the call of a compiled function lies around this one."""
    frame = sys._getframe().f_back
    while frame is not None and frame.f_code.co_name != "compile_wrapper":
        frame = frame.f_back
    return frame is not None


def arguments_of_module(frame: FrameType | None) -> object:
    """Of the module call around this frame. A global hook is not given the keywords."""
    while frame is not None:
        if frame.f_code.co_name in ("_call_impl", "compile_wrapper"):
            return frame.f_locals["args"], frame.f_locals["kwargs"]
        frame = frame.f_back
    return ()


def optimizer_depth(frame: FrameType | None) -> int:
    """How many calls of an optimizer's `step` lie around this frame."""
    depth = 0
    while frame is not None:
        depth += frame.f_code.co_qualname == "Optimizer.profile_hook_step.<locals>.wrapper"
        frame = frame.f_back
    return depth


def is_clipping(frame: FrameType | None) -> bool:
    while frame is not None and (name := frame.f_globals.get("__name__", "")).startswith("torch."):
        if name == "torch.nn.utils.clip_grad":
            return True
        frame = frame.f_back
    return False


def is_default_device(mode: object) -> bool:
    """That of `set_default_device`, which stays at the bottom. A `with` block's does not."""
    return type(mode).__name__ == "DeviceContext" and hasattr(mode, "old_device")


def is_under_fsdp(module: torch.nn.Module) -> bool:
    return "_is_fsdp_managed_module" in vars(module)


def bucket_sizes(module: torch.nn.Module) -> set[int]:
    """In bytes, if it is a DistributedDataParallel."""
    logger = vars(module).get("logger") if "reducer" in vars(module) else None
    if not logger:
        return set()
    require(logger, "_get_ddp_logging_data")
    facts = logger._get_ddp_logging_data().strs_map
    listed = f"{facts.get('bucket_sizes', '')},{facts.get('rebuilt_bucket_sizes', '')}"
    return {int(size) for size in listed.split(",") if size.strip()}


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def is_initialised(module: torch.nn.Module) -> bool:
    return "_modules" in vars(module)


def children_of(module: torch.nn.Module) -> Mapping[str, torch.nn.Module | None]:
    """Empty for a module that is still being made."""
    return vars(module).get("_modules", {})  # type: ignore[no-any-return]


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
    for item in saves_of(node):
        if isinstance(data := getattr(item, "data", None), torch.Tensor):
            yield data


def saves_of(node: Any) -> Iterator[Any]:
    for name in _saved_names(node.__class__):
        try:
            saved = getattr(node, name)
        except RuntimeError:  # Already freed by a backward pass.
            continue
        yield from saved if isinstance(saved, tuple) else (saved,)


@lru_cache(maxsize=1024)
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]
