"""Turn the emulation on for a process."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial, wraps
from itertools import chain
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn, cast
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from gradcost.engine.estimate.session import kernels_skipped
from gradcost.engine.measure.recorder import devices, placement
from gradcost.engine.ops import estimating
from gradcost.engine.ops.private import import_compiler
from gradcost.engine.script.emulation import cuda_api, headers, libraries, private, ranks
from gradcost.engine.script.emulation.cuda_api import Patch
from gradcost.engine.script.emulation.host import host_kernels_kept
from gradcost.engine.script.emulation.kernels import ScriptKernels
from gradcost.engine.script.emulation.mode import CudaMode
from gradcost.engine.script.emulation.saving import Saving
from gradcost.engine.script.emulation.weights import Weights
from gradcost.engine.script.overlay import Overlay
from gradcost.errors import EstimateError
from gradcost.spec import Spec
from gradcost.spec.cards import Card
from gradcost.spec.gpu import card_of

# What a script is told of its GPU if the spec names none. Such estimates have its workspace too.
_ANY_CARD = "h100-80gb"
_UNCOMPILED = (
    "torch.compile is left out of a script's estimate, so these figures are those of the eager "
    "step. A compiled one is usually smaller and faster."
)
_MEASURES_ITSELF = (
    "it calls a function of gradcost's that measures on the GPU, such as auto_checkpoint, "
    "plan_checkpoints or record"
)
_WITHOUT_MEASURING = (
    "For gradient checkpointing, use torch.utils.checkpoint or the model's own "
    "gradient_checkpointing_enable(), which an estimate follows. Or run the script on a GPU, "
    "without --gpu."
)
_FSDP_1 = "torch.distributed.fsdp.fully_sharded_data_parallel"


@dataclass(frozen=True)
class Emulation:
    card: Card | None
    kernels: ScriptKernels
    saving: Saving

    def notes(self) -> list[str]:
        return [*self.kernels.reads.notes(), *self.saving.notes()]


@contextmanager
def emulated(
    spec: Spec, overlay: Overlay, stop: Callable[[EstimateError], NoReturn]
) -> Iterator[Emulation]:
    """For this thread. `stop` has to end the script."""
    # With the real answers, since it reads some as it is imported.
    import_compiler()

    with ExitStack() as stack:

        def apply(patches: Iterable[Patch]) -> None:
            for owner, name, replacement in list(patches):
                stack.enter_context(patch.object(owner, name, replacement))

        def adapt(find: Callable[[ModuleType], Iterable[Patch]], module: ModuleType) -> None:
            apply(find(module))

        found = stack.enter_context(kernels_skipped("cuda", __file__, spec.card, ScriptKernels))
        kernels, state = cast(ScriptKernels, found), cast(estimating.State, estimating.state)
        kernels.stop, state.expandable_segments = stop, spec.expandable_segments
        # The mode answers for these.
        apply((Tensor, name, getattr(private.TensorBase, name)) for name in ("tolist", "numpy"))
        mode, saving = CudaMode(kernels, state.notes), Saving(kernels, overlay)
        weights = Weights(mode, overlay.readable)
        stack.callback(torch.set_autocast_dtype, "cpu", torch.get_autocast_dtype("cpu"))
        torch.set_autocast_dtype("cpu", torch.get_autocast_dtype("cuda"))
        apply(cuda_api.patches(mode, spec.card or card_of(_ANY_CARD)))
        apply([*saving.patches(), *ranks.patches(kernels), *_torch_patches(mode)])
        apply([(placement, "is_on_card", kernels.card.storages.__contains__)])
        adapters = _adapters(mode, saving, weights, Path(overlay.folder))
        actions = {name: partial(adapt, find) for name, find in adapters.items()}
        stack.enter_context(libraries.after_imports(actions, state.notes))
        stack.enter_context(register_module_parameter_registration_hook(weights.on_registration))
        stack.enter_context(private.restoring_first(weights.restore))
        stack.enter_context(host_kernels_kept(kernels.card))
        stack.enter_context(mode)
        yield Emulation(spec.card, kernels, saving)


def _adapters(
    mode: CudaMode, saving: Saving, weights: Weights, folder: Path
) -> dict[str, Callable[[ModuleType], Iterable[Patch]]]:
    kernels = mode.kernels
    return {
        "safetensors": weights.of_safetensors,
        "safetensors.torch": saving.of_safetensors,
        "safetensors.numpy": saving.of_safetensors,
        "h5py": saving.of_h5py,
        "huggingface_hub.hf_api": saving.of_the_hub,
        "transformers.modeling_utils": lambda module: chain(
            weights.of_transformers(module), headers.of_transformers(folder, module)
        ),
        "transformers.integrations.hub_kernels": partial(libraries.without_hub_kernels, mode.notes),
        "bitsandbytes.optim.optimizer": partial(libraries.without_paging, mode.notes),
        "torch.distributed.device_mesh": ranks.refusing(kernels, "DeviceMesh", "a device mesh"),
        _FSDP_1: ranks.refusing(kernels, "FullyShardedDataParallel", "FSDP"),
        "triton.runtime.jit": partial(libraries.without_launches, mode, "JITFunction"),
        "triton.runtime.autotuner": partial(libraries.without_launches, mode, "Autotuner"),
        "deepspeed": ranks.refusing(kernels, "initialize", "DeepSpeed"),
    }


def _torch_patches(mode: CudaMode) -> Iterator[Patch]:
    push_hooks = getattr(*private.PUSH_SAVING_HOOKS)

    def in_mode(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """torch takes a mode off while it handles a call, but hooks and recomputing need it."""
        with private.with_torch_function(), nullcontext() if private.is_active(mode) else mode:
            return function(*args, **kwargs)

    def uncompiled(model: Any = None, **_: Any) -> Any:
        if model is None:
            return uncompiled
        # Libraries compile functions as they are imported, whether or not those run.
        if isinstance(model, nn.Module):
            mode.notes.add(_UNCOMPILED)
            return model
        return _noting(model, partial(mode.notes.add, _UNCOMPILED))

    def refuse_measuring(*_: Any) -> None:
        mode.kernels.refuse(_MEASURES_ITSELF, _WITHOUT_MEASURING)

    yield torch.cuda, "get_allocator_backend", lambda: "native"
    yield devices.Cuda, "__init__", refuse_measuring
    yield *private.RUN_BACKWARD, partial(in_mode, getattr(*private.RUN_BACKWARD))
    yield *private.PUSH_SAVING_HOOKS, lambda *own: push_hooks(*(partial(in_mode, h) for h in own))
    yield torch, "compile", uncompiled
    yield nn.Module, "compile", lambda *_, **__: mode.notes.add(_UNCOMPILED)


def _noting(function: Callable[..., Any], note: Callable[[], None]) -> Callable[..., Any]:
    @wraps(function)
    def noted(*args: Any, **kwargs: Any) -> Any:
        note()
        return function(*args, **kwargs)

    return noted
