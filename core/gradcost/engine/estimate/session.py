"""Turn estimating on for a block, and off again."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.library import Library, fallthrough_kernel

from gradcost.engine.estimate import bitsandbytes, cuda
from gradcost.engine.estimate.addresses import use_small_pages
from gradcost.engine.estimate.kernel_model import KernelModel
from gradcost.engine.estimate.kernels import Kernels
from gradcost.engine.estimate.reserved import on_card
from gradcost.engine.measure.recorder.devices import CUDA_BLOCK_BYTES, Cpu
from gradcost.engine.measure.recorder.sources import Sources
from gradcost.engine.ops import estimating, private
from gradcost.spec.cards import Card

# These touch no data themselves: they allocate, change a shape, or call other ops.
_PASSING = """
_has_same_storage_numel _safe_softmax _to_copy _unsafe_view as_strided_ clone detach_ full
full_like is_coalesced is_pinned is_same_size is_set_to lift_fresh_copy new_full new_ones new_zeros
ones ones_like rand rand_like randint randn randn_like resize_ resize_as_ select_backward set_
slice_backward squeeze_ t_ transpose_ unsafe_split unsafe_split_with_sizes unsqueeze_ zeros
zeros_like
""".split()  # noqa: SIM905
_PASSING_KINDS = ("empty", "new_empty", "_foreach_", "sym_")
_COMPOSITES = ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
# They read a tensor's memory without any op.
_READERS = ("tolist", "numpy")


class EstimatedDevice(Cpu):
    def __init__(self, target: str, has_backward: bool, card: Card | None = None) -> None:
        self.target, self.card = target, card
        if target == "cuda":
            self.block_bytes = CUDA_BLOCK_BYTES
            self.workspace_bytes = cuda.workspace_bytes(has_backward, card)

    def name(self) -> str:
        if self.card is not None:
            return self.card.device_name
        return "any GPU" if self.target == "cuda" else super().name()


@contextmanager
def kernels_skipped(
    target: str, boundary: str, card: Card | None = None, kind: type[Kernels] = Kernels
) -> Iterator[Kernels]:
    """Frames from the file `boundary` outwards are not the model's."""
    use_small_pages()
    with ExitStack() as stack:
        state = estimating.State(target, card)
        kernel_model = stack.enter_context(closing(KernelModel(target, state.notes)))
        kernels = kind(state, kernel_model, Sources(boundary))
        state.lose, state.on_card = kernels.values.lose, on_card
        _register(kernels, target, stack)
        for name in _READERS:
            stack.enter_context(
                patch.object(Tensor, name, _guarded(getattr(Tensor, name), kernels))
            )
        refuse = (
            "the model calls torch.compile itself, and an estimate can follow only the compiled "
            "code that the spec's field `compile` makes"
        )
        stack.enter_context(
            torch.compiler.set_stance(force_backend=lambda *_: kernels.refuse(refuse))
        )
        stack.enter_context(patch.object(estimating, "state", state))
        stack.enter_context(private.with_handler())
        try:
            yield kernels
        finally:
            if kernels.refusal is not None:
                raise kernels.refusal from None


def _register(kernels: Kernels, target: str, stack: ExitStack) -> None:
    aten, every = Library("aten", "IMPL"), Library("_", "IMPL")
    quantized = Library(bitsandbytes.NAMESPACE, "IMPL")
    for library in (aten, every, quantized):
        stack.callback(private.destroy, library)
    every.fallback(kernels.handle, private.KEY)
    bitsandbytes.register(quantized, kernels, target)

    def handle(name: str, /, *args: Any, **kwargs: Any) -> Any:
        return kernels.handle(private.op_named(name), *args, **kwargs)

    with warnings.catch_warnings(action="ignore"):
        for name in private.aten_names():
            family = name.removeprefix("aten::").partition(".")[0]
            is_decomposed = private.has_kernel(name, "CompositeImplicitAutograd")
            if is_decomposed and not private.has_kernel(name, "CPU"):
                continue
            is_composite = any(private.has_kernel(name, key) for key in _COMPOSITES)
            is_view = private.is_view(name) and family != "lift_fresh"
            if family in _PASSING or family.startswith(_PASSING_KINDS) or is_view:
                if private.has_kernel(name, "CPU") or not is_composite:
                    aten.impl(name, fallthrough_kernel, private.KEY)
            # For these, torch would prefer its kernel for all backends to the fallback.
            elif is_decomposed or is_composite:
                aten.impl(name, partial(handle, name), private.KEY)
        if target == "cuda":
            cuda.register(aten, kernels.refuse)


def _guarded(read: Callable[..., Any], kernels: Kernels) -> Callable[..., Any]:
    def guarded(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        with private.without_torch_function():
            if private.is_handled() and not kernels.values.are_real(tensor):
                kernels.refuse("it reads a tensor's values, which an estimate does not compute")
        return read(tensor, *args, **kwargs)

    return guarded
