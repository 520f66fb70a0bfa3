"""The private names of torch for ops, tensors and the dispatcher. Check each release."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, reduce
from itertools import accumulate
from typing import Any

import torch
from torch.autograd import profiler_legacy
from torch.multiprocessing.reductions import StorageWeakRef

from gradcost.engine.ops.torch_names import imports_checked, require

with imports_checked():
    from torch.nn.modules.batchnorm import _BatchNorm
    from torch.utils import _pytree
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
    from torch.utils._python_dispatch import _disable_current_modes

require(
    "torch._C",
    "DisableTorchFunction DispatchKey DispatchKeySet _AutoDispatchBelowADInplaceOrView "
    "_DisableAutocast _DisableTorchDispatch _ExcludeDispatchKeyGuard _IncludeDispatchKeyGuard "
    "_disabled_torch_function_impl _dispatch_find_schema_or_throw _dispatch_get_all_op_names "
    "_dispatch_has_kernel_for_dispatch_key _dispatch_tls_local_exclude_set "
    "_dispatch_tls_local_include_set _parse_dispatch_key _set_throw_on_mutable_data_ptr "
    "_storage_address",
)
require(
    "torch._C._autograd",
    "_disable_profiler_legacy _enable_profiler_legacy _enable_record_function",
)
require("torch.Tensor", "_base _make_wrapper_subclass _version")
require("torch.library.Library", "_destroy")
require("torch.UntypedStorage", "_set_cdata")
require("torch.ops.aten.add.Tensor", "_schema")
require(
    "torch.ops.aten",
    "_ctc_loss _log_softmax _scaled_dot_product_attention_math "
    "_scaled_dot_product_flash_attention _softmax",
)
require(
    "torch.utils._pytree",
    "TreeSpec tree_flatten tree_leaves tree_map tree_map_only tree_unflatten",
)

_C: Any = torch._C

# An unused dispatch key right above the CPU's: below autograd, autocast and any dispatch mode.
KEY = "CustomRNGKeyId"
_KEY = _C._parse_dispatch_key(KEY)
_KEYS = _C.DispatchKeySet(_KEY)

# The methods by which a module is pickled, copied, or replicated for `DataParallel`.
COPIERS = ("__getstate__", "__deepcopy__", "_replicate_for_data_parallel")

BatchNorm = _BatchNorm
WeakStorage = StorageWeakRef
TreeSpec = _pytree.TreeSpec
tree_flatten = _pytree.tree_flatten
tree_leaves = _pytree.tree_leaves
tree_map = _pytree.tree_map
tree_map_only = _pytree.tree_map_only
tree_unflatten = _pytree.tree_unflatten
without_torch_function = _C.DisableTorchFunction
no_torch_function = _C._disabled_torch_function_impl
storage_id: Callable[[torch.Tensor], int] = _C._storage_address
has_kernel: Callable[[str, str], bool] = _C._dispatch_has_kernel_for_dispatch_key


def import_compiler() -> None:
    with imports_checked():
        import torch._dynamo  # noqa: F401


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """What a view is a view of, and any other tensor itself."""
    return tensor if tensor._base is None else tensor._base


def version_of(tensor: torch.Tensor) -> int:
    """It rises with each change in place."""
    try:
        return tensor._version
    except RuntimeError:  # A tensor from inference mode has none, and cannot be written.
        return -1


def weak_storage(tensor: torch.Tensor) -> WeakStorage:
    """`untyped_storage` would give the storage a Python object for life, which counts as a user.

    So the object of another storage points to this one for a moment.
    """
    lent, own = _spare_storage()
    lent._set_cdata(storage_id(tensor))
    try:
        return WeakStorage(lent)
    finally:
        lent._set_cdata(storage_id(own[0]))


@cache
def _spare_storage() -> tuple[Any, list[torch.Tensor]]:
    # With two tensors on it, it never notices that its Python object has left.
    first = torch.empty(0, device="cpu")
    return first.untyped_storage(), [first, first.detach()]


def without_data(
    kind: type, shape: Any, strides: Any, dtype: torch.dtype, device: torch.device, offset: int = 0
) -> Any:
    """A tensor of that subclass. C++ that asks for its memory gets an error, and not a crash."""
    made: Any = torch.Tensor._make_wrapper_subclass(
        kind, shape, strides, offset, dtype=dtype, device=device
    )
    _C._set_throw_on_mutable_data_ptr(made)
    return made


def restride(tensor: torch.Tensor, shape: Any, strides: Any) -> None:
    """Of a tensor without data."""
    with beside_modes(), _C._DisableTorchDispatch():
        tensor.data = without_data(type(tensor), shape, strides, tensor.dtype, tensor.device)


@contextmanager
def beside_modes() -> Iterator[None]:
    """Ops run as they are: under no mode and no autocast, and without a graph."""
    with _disable_current_modes(), without_torch_function(), _C._DisableAutocast(), torch.no_grad():
        yield


def with_handler() -> AbstractContextManager[None]:
    """For this thread alone."""
    return _C._IncludeDispatchKeyGuard(_KEY)  # type: ignore[no-any-return]


def without_handler() -> AbstractContextManager[None]:
    return _C._ExcludeDispatchKeyGuard(_KEYS)  # type: ignore[no-any-return]


def is_handled() -> bool:
    included, excluded = _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()
    return bool(included.has(_KEY) and not excluded.has(_KEY))


def without_autocast() -> AbstractContextManager[None]:
    return _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(_C.DispatchKey.AutocastCPU))  # type: ignore[no-any-return]


@contextmanager
def as_a_kernel() -> Iterator[None]:
    """Ops go straight to the CPU's kernels, and the profiler hears only of their allocations."""
    with (
        without_handler(),
        without_torch_function(),
        _C._DisableTorchDispatch(),
        _C._DisableAutocast(),
        _C._AutoDispatchBelowADInplaceOrView(),
    ):
        _C._autograd._enable_record_function(False)
        try:
            yield
        finally:
            _C._autograd._enable_record_function(True)


def aten_names() -> list[str]:
    """Such as `aten::add.Tensor`."""
    return [name for name in _C._dispatch_get_all_op_names() if name.startswith("aten::")]


def is_view(name: str) -> bool:
    family, _, overload = name.partition(".")
    returns = _C._dispatch_find_schema_or_throw(family, overload).schema().returns
    return any(result.alias_info and not result.alias_info.is_write for result in returns)


@cache
def op_named(name: str) -> Any:
    family, _, overload = name.partition(".")
    return reduce(getattr, [*family.split("::"), overload or "default"], torch.ops)


def has_schema(target: object) -> bool:
    return hasattr(target, "_schema")


def schema_of(op: Any) -> Any:
    return op._schema


def below_handler(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Run its CPU kernel, and have the ops which that calls handled one by one."""
    return op.redispatch(_C.DispatchKeySet(_C.DispatchKey.CPU), *args, **kwargs)


def finished_work() -> Any:
    """What a collective gives to wait for."""
    require("torch._C._distributed_c10d", "FakeWork")
    return _C._distributed_c10d.FakeWork().boxed()


def register_fake_backend() -> None:
    with imports_checked():
        import torch.testing._internal.distributed.fake_pg  # noqa: F401


def before_reduce_scatter(prepare: Callable[[Any, Any, int], object]) -> torch.library.Library:
    """Until the result is destroyed, `prepare` gets the output, the input and the rank."""
    require("torch.ops.c10d", "_reduce_scatter_base_")
    op, library = (
        torch.ops.c10d._reduce_scatter_base_.default,
        torch.library.Library("c10d", "IMPL"),
    )

    def prepared(keys: Any, output: Any, whole: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
        prepare(output, whole, torch.distributed.ProcessGroup.unbox(group).rank())
        below = keys.remove(_C.DispatchKey.BackendSelect)
        return op.redispatch(below, output, whole, group, *args, **kwargs)

    library.impl(op, prepared, "BackendSelect", with_keyset=True)
    return library


def destroy(library: torch.library.Library) -> None:
    library._destroy()


def peak_bytes_of(work: Callable[[], Any]) -> tuple[Any, int]:
    """By the one profiler that can run on a thread of its own while another records."""
    with warnings.catch_warnings(action="ignore"):
        config = profiler_legacy.profile(profile_memory=True).config()
    _C._autograd._enable_profiler_legacy(config)
    try:
        result = work()
    finally:
        threads = _C._autograd._disable_profiler_legacy()
    changes = (event.cpu_memory_usage() for events in threads for event in events)
    return result, max(accumulate(changes, initial=0))
