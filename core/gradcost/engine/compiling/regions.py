"""Compile a model in place, as one region or as one for each block."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache
from itertools import chain
from types import FunctionType, MethodType
from typing import Any, TypeVar

import torch
from torch import nn

from gradcost.engine.blocks import blocks_of
from gradcost.engine.compiling import private
from gradcost.engine.compiling.backend import Backend, require_compiler
from gradcost.engine.measure.recorder.private import is_compiled, is_under_fsdp
from gradcost.engine.models.workload import tensors_in
from gradcost.engine.ops import estimating
from gradcost.engine.ops.shadowing import shadowed
from gradcost.errors import CheckpointError, SpecError

M = TypeVar("M", bound=nn.Module)

# torch allows 8, and the blocks of a ResNet alone have that many shapes.
_MOST_VARIANTS = 64
_COMPILED_ALREADY = (
    "compile: the model is compiled already{}, by a torch.compile of your own. Remove that call, "
    "or have gradcost not compile the model."
)
_NO_BLOCKS = (
    "compile: is blocks, but this {} has no repeated blocks. Put its layers in an nn.ModuleList "
    "or nn.Sequential, or compile it as a whole."
)

# For a check against the eager step, which has to draw the same random numbers.
draws_as_eager = ContextVar("draws_as_eager", default=False)


def compile_model(model: M, *, blocks: bool = False, dynamic: bool | None = False) -> M:
    """Have `torch.compile` run the model, in a way that a checkpoint plan can steer.

        gradcost.compile_model(model)
        plan = gradcost.plan_checkpoints(model, lambda: loss_fn(model(x), y), step_budget="2GiB")

    With `blocks`, each repeated block is compiled by itself, and equal blocks share their code.
    `dynamic` is torch.compile's: by default each shape of the batch gets code of its own.

    The model is changed in place, and returned. Its `state_dict` keeps its names, and a copy of it
    is not compiled. Compiling happens in the first forward and backward pass.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"compile_model() takes an nn.Module, but got {type(model).__name__}.")
    for path, module in model.named_modules():
        if _is_closed(module):
            raise SpecError(_COMPILED_ALREADY.format(f" in {path}" if path else ""))
    chosen: list[nn.Module] = repeated_blocks(model) if blocks else [model]
    if not chosen:
        raise SpecError(_NO_BLOCKS.format(type(model).__name__))
    for module in model.modules():
        vars(module).pop(private.ENTRY, None)
    for module in chosen:
        vars(module)[private.ENTRY] = Region(module, dynamic)
    for module in _caching(model, chosen) if blocks else ():
        module.register_forward_pre_hook(_without_cache, with_kwargs=True)
    return model


class Region:
    """Stands for the call of one module."""

    def __init__(self, module: nn.Module, dynamic: bool | None) -> None:
        self.module, self.dynamic = module, dynamic
        # Of its activations, which it may keep. With None it runs eagerly.
        self.share: float | None = 1.0
        self._compiled: dict[tuple[Backend, bool], Callable[..., Any]] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.share is None or torch.compiler.is_compiling():
            return private.call_module(self.module, *args, **kwargs)
        target = estimating.state.target if estimating.state else None
        backend = Backend(
            share=self.share, draws_as_eager=draws_as_eager.get(), estimate_for=target
        )
        # FSDP's hooks cannot be compiled, so they stay outside.
        is_sharded = is_under_fsdp(self.module)
        if (key := (backend, is_sharded)) not in self._compiled:
            tensors = chain(tensors_in((args, kwargs)), self.module.parameters())
            kinds = {tensor.device.type for tensor in tensors}
            for kind in () if target else kinds - {"cpu"} or kinds:
                require_compiler(kind)
            entry = _entry(type(self.module).__qualname__, backend)
            call = self.module.forward if is_sharded else MethodType(entry, self.module)
            self._compiled[key] = torch.compile(call, backend=backend, dynamic=self.dynamic)
        with private.variants_allowed(_MOST_VARIANTS):
            if not is_sharded:
                return self._compiled[key](*args, **kwargs)
            with shadowed(self.module, {"forward": self._compiled[key]}):
                return private.call_module(self.module, *args, **kwargs)


class Shares:
    """Gives some modules of a compiled model their shares, for one forward pass at a time.

    They may be the blocks of a model that is compiled as a whole. The rest then runs eagerly.
    """

    def __init__(self, model: nn.Module, shares: Mapping[nn.Module, float]) -> None:
        self._model, self._shares = model, shares
        self._lent: dict[nn.Module, Region] = {}

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            whole = region_of(self._model)
            if whole is not None and self._model not in self._shares:
                self._split(whole, stack)
            for module, share in self._shares.items():
                if (region := region_of(module)) is None:
                    raise CheckpointError(
                        "The plan is for a model that is compiled in another way, or this one is "
                        "not compiled. Call gradcost.compile_model as you did before planning."
                    )
                stack.callback(setattr, region, "share", region.share)
                region.share = share
            yield

    def _split(self, whole: Region, stack: ExitStack) -> None:
        stack.callback(setattr, whole, "share", whole.share)
        whole.share = None
        if not self._lent:
            self._lent = {module: Region(module, whole.dynamic) for module in self._shares}
            self._caching = _caching(self._model, list(self._shares))
        for module, region in self._lent.items():
            stack.callback(vars(module).pop, private.ENTRY)
            vars(module)[private.ENTRY] = region
        for module in self._caching:
            stack.enter_context(module.register_forward_pre_hook(_without_cache, with_kwargs=True))


def region_of(module: nn.Module) -> Region | None:
    """Also behind what `auto_checkpoint` puts in its place."""
    entry = vars(module).get(private.ENTRY)
    entry = entry and inspect.unwrap(entry)
    return entry if isinstance(entry, Region) else None


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    return blocks_of(model, _is_closed)


def _is_closed(module: nn.Module) -> bool:
    return is_compiled(module) and region_of(module) is None


@cache
def _entry(kind: str, backend: Backend) -> FunctionType:
    """torch keeps compiled variants with a function's code, and limits their number."""
    return FunctionType(private.call_module.__code__.replace(), vars(private))


def _caching(model: nn.Module, blocks: list[nn.Module]) -> list[nn.Module]:
    """Hugging Face's modules that may start a cache of keys and values."""
    inside = {module for block in blocks for module in block.modules()}
    outside = (m for m in model.modules() if m not in inside and hasattr(m, "config"))
    return [m for m in outside if "use_cache" in inspect.signature(m.forward).parameters]


def _without_cache(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Each block has a place of its own in a cache, and so would be compiled by itself."""
    # A cache or the flag may be among further positional arguments.
    is_open = len(args) < 2 and all(kwargs.get(k) is None for k in ("use_cache", "past_key_values"))
    return (args, kwargs | {"use_cache": False}) if is_open and module.training else None
