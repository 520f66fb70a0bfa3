"""Every private name of torch's compiler that gradcost rests on. Check them on a new release.

The compiler takes seconds to import, so each function imports what it needs.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cache
from typing import Any
from unittest.mock import patch

import torch
from torch import fx, nn

from gradcost.engine.ops.torch_names import imports_checked, require
from gradcost.errors import UnsupportedTorchError

require(
    "torch._C",
    "_ForceDispatchKeyGuard _dispatch_tls_local_exclude_set _dispatch_tls_local_include_set",
)
require("torch._ops", "get_cached_ops")
require("torch.ops.aten.add.Tensor", "_dispatch_cache")
require("torch.nn.Module", "_call_impl _compiled_call_impl")

# The attribute that calling a module looks up first. Copies and pickles leave it out.
ENTRY = "_compiled_call_impl"
# What builds a C++ kernel in the Python code that inductor writes.
_BUILDER = "async_compile.cpp_pybinding("


def _call_impl(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """It has the name of the method that it calls, by which a recording finds the module."""
    return module._call_impl(*args, **kwargs)


# The hooks and `forward`. `Module.compile` hands torch's own method to the compiler, which skips
# that, and so compiles no `nn.Sequential` as a whole.
call_module = _call_impl


@cache
def never_compile(package: str) -> None:
    with imports_checked():
        from torch._dynamo import trace_rules

    require("torch._dynamo.trace_rules", "add")
    trace_rules.add(package)


def partitioner_base() -> Any:
    with imports_checked():
        from torch._inductor.custom_graph_pass import CustomPartitionerFn

    return CustomPartitionerFn


def inductor(
    graph: fx.GraphModule, inputs: list[Any], partitioner: object, draws_as_eager: bool
) -> Any:
    with imports_checked():
        from torch._inductor.compile_fx import compile_fx

    require("torch._inductor.config", "custom_partitioner_fn fallback_random")
    patches = {"custom_partitioner_fn": partitioner}
    patches |= {"fallback_random": True} if draws_as_eager else {}
    return compile_fx(graph, inputs, config_patches=patches)


def min_cut(share: float, *args: Any, **kwargs: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
    with imports_checked():
        from torch._functorch import config, partitioners

    require("torch._functorch.config", "activation_memory_budget")
    require("torch._functorch.partitioners", "min_cut_rematerialization_partition")
    with config.patch(activation_memory_budget=share):
        return partitioners.min_cut_rematerialization_partition(*args, **kwargs)


@contextmanager
def variants_allowed(count: int) -> Iterator[None]:
    """Of one function. Beyond them torch logs a warning, and runs it eagerly."""
    require("torch._dynamo.config", "recompile_limit")
    config = torch._dynamo.config
    try:
        with config.patch(recompile_limit=max(count, config.recompile_limit)):
            yield
    except RuntimeError as error:
        # The compiler wraps what its backend raises.
        if isinstance(inner := getattr(error, "inner_exception", None), UnsupportedTorchError):
            raise inner from None
        raise


@contextmanager
def around_compiling(context: Callable[[], AbstractContextManager[object]]) -> Iterator[None]:
    """Each time that torch compiles a forward or a backward pass, it does so inside `context`."""
    with imports_checked():
        from torch._dynamo.callback import callback_handler

    require(
        "torch._dynamo.callback.callback_handler",
        "register_end_callback register_start_callback remove_end_callback remove_start_callback",
    )
    stack = ExitStack()
    start = callback_handler.register_start_callback(lambda _: stack.enter_context(context()))  # type: ignore[arg-type]
    end = callback_handler.register_end_callback(lambda _: stack.close())
    try:
        yield
    finally:
        # `torch.compiler.reset` may have taken them away.
        with suppress(ValueError):
            callback_handler.remove_start_callback(start)
            callback_handler.remove_end_callback(end)


@contextmanager
def kernels_replaced(builder: Callable[..., object], tag: str) -> Iterator[None]:
    """Inductor's code calls `builder` with the C types of a kernel's arguments, and not g++."""
    with imports_checked():
        from torch._inductor import cpp_builder, cpu_vec_isa
        from torch._inductor.codegen.wrapper import PythonWrapperCodegen

    require("torch._inductor.codegen.wrapper.PythonWrapperCodegen", "define_kernel")
    require("torch._inductor.cpp_builder", "get_cpp_compiler")
    require("torch._inductor.cpu_vec_isa", "valid_vec_isa_list")
    define = PythonWrapperCodegen.define_kernel
    call = f"__import__('importlib').import_module({builder.__module__!r}).{builder.__name__}("

    def define_instead(wrapper: Any, name: str, body: str, *args: Any, **kwargs: Any) -> None:
        if not body.startswith(_BUILDER):
            raise NotImplementedError(f"An estimate cannot leave out the kernel {name}.")
        kinds = body.removeprefix(_BUILDER).partition("]")[0]
        define(wrapper, name, f"{call}{kinds}])", *args, **kwargs)

    with (
        patch.object(PythonWrapperCodegen, "define_kernel", define_instead),
        # It builds a program to try each instruction set.
        patch.object(cpu_vec_isa, "valid_vec_isa_list", list),
        # It asks the compiler's make, to word the kernels.
        patch.object(cpp_builder, "get_cpp_compiler", lambda: "g++"),
        torch.compiler.config.patch(cache_key_tag=torch.compiler.config.cache_key_tag + tag),  # type: ignore[attr-defined]
    ):
        _forget_dispatch()
        try:
            yield
        finally:
            _forget_dispatch()


def _forget_dispatch() -> None:
    """Tracing remembers which kernel each op has, and an estimate for CUDA registers others."""
    for op in torch._ops.get_cached_ops():
        op._dispatch_cache.clear()


@contextmanager
def guards_as_now() -> Iterator[None]:
    """Guards on a tensor note the thread's dispatch keys. They get those from before the block."""
    with imports_checked():
        from torch._dynamo.guards import CheckFunctionManager

    keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
    build = CheckFunctionManager.__init__

    def build_as_before(*args: Any, **kwargs: Any) -> None:
        with torch._C._ForceDispatchKeyGuard(*keys):
            build(*args, **kwargs)

    with patch.object(CheckFunctionManager, "__init__", build_as_before):
        yield


def has_cpp_compiler() -> bool:
    with imports_checked():
        from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        return bool(get_cpp_compiler())
    except RuntimeError:
        return False


def has_triton() -> bool:
    with imports_checked():
        from torch.utils._triton import has_triton

    return has_triton()


def is_compilers_fault(error: BaseException) -> bool:
    with imports_checked():
        from torch._dynamo import exc

    require("torch._dynamo.exc", "BackendCompilerFailed InternalTorchDynamoError")
    return isinstance(error, exc.BackendCompilerFailed | exc.InternalTorchDynamoError)


def graph_breaks() -> dict[str, int]:
    """How often each reason has ended a graph so far."""
    with imports_checked():
        from torch._dynamo.utils import counters

    return dict(counters["graph_break"])


def stop_workers() -> None:
    if (workers := sys.modules.get("torch._inductor.async_compile")) is not None:
        require("torch._inductor.async_compile", "shutdown_compile_workers")
        workers.shutdown_compile_workers()
