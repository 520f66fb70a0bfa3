"""`quantize`: replace Linear layers with bitsandbytes' Linear4bit, as transformers does."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, get_args

import torch
from torch import nn

from gradcost.engine.models.extras import import_extra
from gradcost.engine.models.quantized import is_quantized, never_repack
from gradcost.engine.models.workload import initialise_lazy_layers
from gradcost.engine.training.job import Part
from gradcost.engine.training.step import Step
from gradcost.errors import SpecError
from gradcost.spec.names import advice
from gradcost.spec.techniques.precision import Precision
from gradcost.spec.techniques.quantize import Quantize, QuantizeName

# The CPU's inference kernel asserts that these divide a weight's rows and columns.
_TILE = (32, 64)
_READ_DIRECTLY = (
    "If the model runs without quantize, it probably reads a Linear layer's weight itself, which "
    "is now packed. To leave that layer as it is, call gradcost.quantize(model, skip=[...]) in a "
    "python factory."
)


def quantize(
    model: nn.Module,
    kind: QuantizeName = "nf4",
    *,
    device: torch.device | str | None = None,
    skip: tuple[str, ...] | list[str] = (),
    compute_dtype: torch.dtype | None = None,
    inference: bool = False,
) -> nn.Module:
    """Freeze the weights of the model's Linear layers in four bits, in place.

    Each layer goes to `device` by itself, and then the rest of the model does. `skip` has the
    paths of layers to leave, or their last parts. Tied weights are always left, and so is the head
    of a transformers model. The layers multiply in `compute_dtype`, by default their weight's.

    With `inference`, layers in eval mode may use a faster kernel that some CPUs have. That kernel
    has no backward pass, and a layer that has used it once keeps it.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"quantize() takes an nn.Module, but got {type(model).__name__}.")
    if kind not in (kinds := get_args(QuantizeName)):
        raise SpecError(f"quantize: unknown value {kind!r}. {advice(str(kind), kinds)}")
    library = import_extra("quantize")
    paths = list(_paths(model, _known(model, [skip] if isinstance(skip, str) else [*skip])))
    if not (paths or any(map(is_quantized, model.parameters()))):
        raise SpecError(
            f"quantize: is {kind}, but this {type(model).__name__} contains no Linear layer with "
            "a weight of its own, and only those can be quantised. Remove the field quantize."
        )
    for path in paths:
        layer = _packed(library, model.get_submodule(path), kind, device, compute_dtype)
        has_tiles = layer.out_features % _TILE[0] == layer.in_features % _TILE[1] == 0
        if not (inference and has_tiles):
            never_repack(layer)
        model.set_submodule(path, layer)
    # peft chooses its layers by it.
    vars(model)["is_loaded_in_4bit"] = True
    return model if device is None else model.to(device)


def _known(model: nn.Module, skip: list[str]) -> list[str]:
    paths = [path for path, _ in model.named_modules()]
    for name in skip:
        if not any(f".{name}." in f".{path}." for path in paths):
            names = [*dict.fromkeys(path.rpartition(".")[2] for path in paths if path)]
            raise SpecError(f"skip: no module is named {name!r}. {advice(str(name), names)}")
    return skip


def _paths(model: nn.Module, skip: list[str]) -> Iterator[str]:
    named = list(model.named_parameters(remove_duplicate=False))
    uses, head = Counter(id(weight) for _, weight in named), None
    if hasattr(model, "get_output_embeddings") and named:
        last = model.get_submodule(named[-1][0].rpartition(".")[0])
        head = getattr(model, "get_output_embeddings")() or last  # noqa: B009
        # T5 converts its activations to the dtype of these layers' weights.
        skip = [*skip, *(getattr(model, "_keep_in_fp32_modules", None) or ())]
    for path, layer in model.named_modules():
        # A subclass may do anything, and MultiheadAttention reads its projection's weight itself.
        if not (path and (type(layer) is nn.Linear or _is_transposed(layer))):
            continue
        is_skipped = ".lora_" in path or any(f".{name}." in f".{path}." for name in skip)
        if uses[id(layer.weight)] == 1 and layer is not head and not is_skipped:
            yield path


def _is_transposed(layer: nn.Module) -> bool:
    """GPT-2's Linear layer."""
    return type(layer).__name__ == "Conv1D" and type(layer).__module__.startswith("transformers.")


def _packed(
    library: Any,
    layer: Any,
    kind: str,
    device: torch.device | str | None,
    compute_dtype: torch.dtype | None,
) -> Any:
    weight = layer.weight.detach().T if _is_transposed(layer) else layer.weight.detach()
    options = {"quant_type": "nf4", "compress_statistics": kind == "nf4-dq"}
    packed = library.nn.Linear4bit(
        *weight.shape[::-1], False, compute_dtype or weight.dtype, device="meta", **options
    )
    # Moving it is what quantises it.
    unpacked = library.nn.Params4bit(weight, module=packed, **options)
    packed.weight, packed.bias = unpacked.to(device or weight.device), layer.bias
    if layer.bias is not None and layer.bias.dtype != packed.compute_dtype:
        # Its first call would, behind the optimizer's back. A loss scaler refuses float16 weights.
        trains = layer.bias.requires_grad and packed.compute_dtype != torch.float16
        packed.bias = nn.Parameter(layer.bias.detach().to(packed.compute_dtype), trains)
    return packed.train(layer.training)


class QuantizePart(Part[Quantize]):
    builds_on_host = True

    def prepare(self, step: Step) -> None:
        initialise_lazy_layers(step.workload)
        model = step.workload.model
        before = sum(weight.numel() for weight in model.parameters())
        # Autocast does not reach into bitsandbytes' op on all paths, as under a checkpoint plan.
        autocast = Precision.of(step.spec.precision).autocast
        quantize(
            model,
            self.section.kind,
            device=step.device,
            compute_dtype=getattr(torch, autocast) if autocast else None,
            inference=not step.spec.backward,
        )
        step.workload = step.workload.placed(step.device, None)
        left = sum(weight.numel() for weight in model.parameters() if not is_quantized(weight))
        self._share_left = left / before

    @contextmanager
    def around_forward(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if any(word in str(error) for word in ("shape", "size", "Byte", "unsigned char")):
                error.add_note(_READ_DIRECTLY)
            raise

    def notes(self, step: Step) -> list[str]:
        note = (
            f"{self._share_left:.0%} of the weights are not quantised. Only Linear layers are, and "
            "not embeddings, a language model's head, convolutions or stacked experts."
        )
        return [note] * (self._share_left > 0.5)
