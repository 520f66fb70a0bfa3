"""Adapt a library as the script imports it, before the script can take names from it."""

import logging
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch

from gradcost.engine.script.emulation.cuda_api import Patch
from gradcost.engine.script.emulation.mode import CudaMode

# Imported as if there were no GPU, so that it loads its library for the CPU.
_WITHOUT_GPU = ("bitsandbytes",)
_HUB_KERNELS = (
    "With the package `kernels`, transformers may fetch fused kernels for a GPU. These figures "
    "are for its plain layers, so a real run may need less."
)
_TRITON = (
    "The script launches Triton kernels, which the FLOPs and the predicted time leave out. A real "
    "step takes longer."
)
_NO_TRITON = (
    "A library looked for Triton, which comes with torch for a GPU and is missing here. It may "
    "have taken a path that needs much more memory. Run `pip install triton`, which needs no GPU, "
    "and estimate again."
)
_PAGED = (
    "The paged optimizer's state is counted in full. On a full card, CUDA would move some of it to "
    "the host, and the step would be slower."
)


@contextmanager
def after_imports(
    actions: Mapping[str, Callable[[ModuleType], None]], notes: set[str]
) -> Iterator[None]:
    """By the name of a module, which may be imported already."""
    finder = _Finder(actions, notes)
    for name in actions.keys() & sys.modules.keys():
        actions[name](sys.modules[name])
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


class _Finder:
    def __init__(
        self, actions: Mapping[str, Callable[[ModuleType], None]], notes: set[str]
    ) -> None:
        self._actions, self._notes = actions, notes

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in (*self._actions, *_WITHOUT_GPU, "triton"):
            return None
        finders = (f for f in sys.meta_path if f is not self and hasattr(f, "find_spec"))
        found = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        if name == "triton":
            self._notes.update([_NO_TRITON] * (found is None and _is_asked_by_a_library()))
        elif found is not None and (loader := found.loader) is not None:
            load = loader.exec_module

            def load_and_adapt(module: ModuleType) -> None:
                del loader.exec_module
                if name in _WITHOUT_GPU:
                    with _without_gpu():
                        load(module)
                else:
                    load(module)
                    self._actions[name](module)

            loader.exec_module = load_and_adapt  # type: ignore[method-assign]
        return found


def _is_asked_by_a_library() -> bool:
    """torch itself wants Triton only to compile."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    packages = (name.partition(".")[0] for name in modules)
    asker = next(own for own in packages if own != "gradcost" and "importlib" not in own)
    return asker not in ("torch", *_WITHOUT_GPU)


@contextmanager
def _without_gpu() -> Iterator[None]:
    """Nor does it fetch a kernel for the CPU from the Hub, or say that it could not."""
    modules: dict[str, Any] = sys.modules
    with ExitStack() as stack:
        stack.enter_context(patch.object(torch.cuda, "is_available", lambda: False))
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.WARNING)
        if (kernels := modules.get("kernels")) is None:
            stack.callback(modules.pop, "kernels")
        else:
            stack.callback(modules.update, kernels=kernels)
        modules["kernels"] = None
        yield


def without_hub_kernels(notes: set[str], module: ModuleType) -> Iterator[Patch]:
    """`USE_HUB_KERNELS` has turned them off."""
    notes.update([_HUB_KERNELS] * bool(find_spec("kernels")))
    yield from ()


def without_launches(mode: CudaMode, name: str, module: ModuleType) -> Iterator[Patch]:
    """A Triton kernel allocates nothing itself. `name` is the class whose `run` launches one."""

    def run(_: object, *args: Any, **kwargs: Any) -> None:
        mode.notes.add(_TRITON)
        mode.kernels.skip((*args, *kwargs.values()))

    yield getattr(module, name), "run", run


def without_paging(notes: set[str], module: ModuleType) -> Iterator[Patch]:
    def buffer(optimizer: Any, p: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        notes.update([_PAGED] * optimizer.is_paged)
        return torch.zeros_like(p, dtype=dtype)

    yield module.Optimizer8bit, "get_state_buffer", buffer
