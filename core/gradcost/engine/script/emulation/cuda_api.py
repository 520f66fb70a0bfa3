"""Answer `torch.cuda`, `torch.accelerator` and autocast as the card would."""

import inspect
import os
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any, NoReturn, Self

import torch

from gradcost.engine.script.emulation import private
from gradcost.engine.script.emulation.mode import CudaMode
from gradcost.spec.cards import Card

# The owner, the name, and what takes its place.
Patch = tuple[object, str, object]

_CUDA_VERSION = "12.8"
_IDLE = """synchronize empty_cache init ipc_collect manual_seed manual_seed_all seed seed_all
set_rng_state set_rng_state_all reset_peak_memory_stats reset_max_memory_allocated
reset_max_memory_cached reset_accumulated_memory_stats set_stream set_sync_debug_mode""".split()  # noqa: SIM905
_TYPES = "Float Double Half BFloat16 Long Int Short Char Byte Bool".split()  # noqa: SIM905
_NEEDS_GPU = "it needs a real GPU here, or uses one from a second thread"
_FRACTION = (
    "The script limits its share of the card to {:.0%}. The answer to whether it fits is for the "
    "whole card."
)


def _nothing(*_: Any, **__: Any) -> None:
    pass


def _always(value: object) -> Callable[..., Any]:
    return lambda *_, **__: value


class _Stream:
    """An event too. Ops run in order, so there is nothing to wait for."""

    cuda_stream = stream_id = priority = 0
    __init__ = record = wait = synchronize = wait_event = wait_stream = __exit__ = _nothing
    query, is_capturing = _always(True), _always(False)
    # In milliseconds. Scripts divide by it.
    elapsed_time = _always(1.0)

    def record_event(self, event: object = None) -> object:
        return event or self

    def __enter__(self) -> Self:
        return self


def patches(mode: CudaMode, card: Card) -> Iterator[Patch]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        # A library that only probes catches it.
        raise mode.kernels.error(_NEEDS_GPU)

    answers = _device_answers(mode, card) | _memory_answers(mode, card)
    answers |= dict.fromkeys(_IDLE, _nothing)
    answers |= {name: type(name, (), {"__init__": refuse}) for name in ("CUDAGraph", "graph")}
    for owner in (torch.cuda, torch.cuda.memory, torch.cuda.random, torch.accelerator):
        yield from ((owner, name, own) for name, own in answers.items() if hasattr(owner, name))
    for name in ("range_push", "range_pop", "range_start", "range_end", "mark"):
        yield torch.cuda.nvtx, name, _nothing
    for name in _TYPES:
        yield torch.cuda, f"{name}Tensor", _tensor_type(f"{name}Tensor")
    yield *private.START_CUDA, refuse
    yield *private.GET_ACCELERATOR, _always(torch.device("cuda"))
    yield torch.version, "cuda", torch.version.cuda or _CUDA_VERSION
    yield torch.backends.cuda, "is_built", _always(True)
    yield torch.backends.cudnn, "is_acceptable", _always(False)
    yield torch, "Generator", _generator_type(torch.Generator)
    yield torch.Tensor, "pin_memory", lambda tensor, device=None: tensor
    yield torch.Tensor, "record_stream", _nothing
    yield from ((torch, name, _Stream) for name in ("Stream", "Event"))
    # Without its cache, which knows that there is no GPU.
    yield torch, "get_device_module", inspect.unwrap(torch.get_device_module)
    yield torch, "set_default_tensor_type", _set_default_type
    yield from _autocast()


def _device_answers(mode: CudaMode, card: Card) -> dict[str, object]:
    def choose(device: Any) -> None:
        is_used = mode.card.is_used
        mode.is_card(device)
        mode.card.is_used = is_used

    major, minor = card.capability
    properties = SimpleNamespace(
        name=card.device_name,
        total_memory=card.memory_bytes,
        major=major,
        minor=minor,
        multi_processor_count=card.multiprocessors or 1,
        warp_size=32,
        gcnArchName=card.device_name,
    )
    state = partial(torch.zeros, 16, dtype=torch.uint8, device="cpu")
    return {
        "is_available": _always(True),
        "device_count": lambda: int(os.environ.get("LOCAL_WORLD_SIZE") or 1),
        **dict.fromkeys(("set_device", "set_device_index"), choose),
        **dict.fromkeys(("current_device", "current_device_index"), lambda: mode.card.index or 0),
        **dict.fromkeys(("device", "device_of", "device_index", "stream"), _Stream),
        **dict.fromkeys(("Stream", "Event"), _Stream),
        **dict.fromkeys(("current_stream", "default_stream"), _always(_Stream())),
        "get_device_name": _always(card.device_name),
        "get_device_capability": _always(card.capability),
        "get_device_properties": _always(properties),
        "get_arch_list": _always([f"sm_{major}{minor}"]),
        "is_bf16_supported": lambda including_emulation=True: including_emulation or card.has_bf16,
        "is_tf32_supported": _always(card.has_bf16),
        "is_current_stream_capturing": _always(False),
        "get_rng_state": lambda *_, **__: state(),
        "get_rng_state_all": lambda: [state()],
        "initial_seed": torch.initial_seed,
        "utilization": _always(0),
    }


def _memory_answers(mode: CudaMode, card: Card) -> dict[str, object]:
    """For a script's logs and its loader. The profile does not rest on them."""

    def now(*_: Any, **__: Any) -> int:
        return mode.card.storages.allocated_bytes()

    def most(*_: Any, **__: Any) -> int:
        return max(now(), mode.card.peak_bytes)

    def room(*_: Any, **__: Any) -> tuple[int, int]:
        return max(0, card.memory_bytes - card.context_bytes - now()), card.memory_bytes

    def statistics(*_: Any, **__: Any) -> dict[str, int]:
        figures = {"current": now(), "peak": most()}
        kinds = ("allocated", "reserved", "active", "requested")
        return {f"{k}_bytes.all.{when}": size for k in kinds for when, size in figures.items()} | {
            "num_alloc_retries": 0,
            "num_ooms": 0,
        }

    def limit(fraction: float, device: object = None) -> None:
        mode.notes.add(_FRACTION.format(fraction))

    return {
        **dict.fromkeys(("memory_allocated", "memory_reserved", "memory_cached"), now),
        **dict.fromkeys(("max_memory_allocated", "max_memory_reserved", "max_memory_cached"), most),
        **dict.fromkeys(("mem_get_info", "get_memory_info"), room),
        "memory_stats": statistics,
        "memory_summary": _always("gradcost is estimating this script, and there is no GPU."),
        "set_per_process_memory_fraction": limit,
    }


def _tensor_type(name: str) -> type:
    """Such as `torch.cuda.FloatTensor`."""
    on_host = getattr(torch, name)

    class Kind(type):
        def __call__(cls, *args: Any, device: Any = None) -> Any:
            return on_host(*args).cuda(device)

        def __instancecheck__(cls, given: Any) -> bool:
            is_tensor = isinstance(given, torch.Tensor)
            return is_tensor and given.is_cuda and given.dtype == on_host.dtype

    return Kind(name, (), {"__module__": "torch.cuda", "dtype": on_host.dtype, "is_cuda": True})


def _set_default_type(given: Any) -> None:
    name = given if isinstance(given, str) else f"{given.__module__}.{given.__name__}"
    torch.set_default_dtype(getattr(torch, name.rpartition(".")[2]).dtype)
    torch.set_default_device("cuda" if name.startswith("torch.cuda.") else None)


def _generator_type(real: type) -> type:
    class Kind(type):
        def __call__(cls, device: Any = None) -> Any:
            return real()

        def __instancecheck__(cls, given: object) -> bool:
            return isinstance(given, real)

    return Kind("Generator", (), {"__module__": "torch"})


def _autocast() -> Iterator[Patch]:
    """The CPU's autocast, to which an estimate gives CUDA's rules, serves the card alone."""

    def getter(real: Callable[[str], object]) -> Callable[..., object]:
        return lambda device_type="cuda": real("cpu" if device_type == "cuda" else device_type)

    def setter(real: Callable[..., None]) -> Callable[..., None]:
        def set_for(*args: Any) -> None:
            device, value = args if args[1:] else ("cuda", *args)
            if device != "cpu":
                real("cpu" if device == "cuda" else device, value)

        return set_for

    read_dtype, set_dtype = getter(torch.get_autocast_dtype), setter(torch.set_autocast_dtype)
    yield torch, "is_autocast_enabled", getter(torch.is_autocast_enabled)
    yield torch, "set_autocast_enabled", setter(torch.set_autocast_enabled)
    yield from ((torch, f"get_autocast_{name}", read_dtype) for name in ("dtype", "gpu_dtype"))
    yield from ((torch, f"set_autocast_{name}", set_dtype) for name in ("dtype", "gpu_dtype"))
