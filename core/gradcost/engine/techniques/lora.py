"""`lora`: have peft add its adapters. The model keeps its class and its modules' paths."""

import warnings

from torch import nn

from gradcost.engine.models.extras import import_extra
from gradcost.engine.models.workload import initialise_lazy_layers
from gradcost.engine.training.job import Part
from gradcost.engine.training.step import Step
from gradcost.errors import SpecError
from gradcost.spec.names import advice
from gradcost.spec.techniques.lora import ALL_LINEAR, NEW_HEADS, Lora

_UNUSED = (
    "torch's MultiheadAttention never calls its out_proj, so the adapters there are not trained. "
    "Name the attention modules themselves in lora.targets."
)


class LoraPart(Part[Lora]):
    def prepare(self, step: Step) -> None:
        peft, model = import_extra("lora"), step.workload.model
        initialise_lazy_layers(step.workload)
        if any(isinstance(m, peft.tuners.lora.LoraLayer) for m in model.modules()):
            raise SpecError(
                "lora: the factory's model already has adapters. Remove the field lora, or have "
                "the factory return the model without them."
            )
        _check_targets(model, self.section.targets)
        is_hf = step.spec.model.kind == "hf"
        heads = [name for name in NEW_HEADS if is_hf and hasattr(model, name)]
        config = peft.LoraConfig(**self.section.keywords, modules_to_save=heads or None)
        try:
            with warnings.catch_warnings():
                # peft puts it right by itself, layer by layer.
                warnings.filterwarnings("ignore", "fan_in_fan_out")
                peft.get_peft_model(
                    model, config, autocast_adapter_dtype=self.section.autocast_adapter_dtype
                )
        except ValueError as error:
            # It may print a whole module.
            reason = " ".join(str(error).split())
            reason = reason if len(reason) < 400 else f"{reason[:80]} … {reason[-320:]}"
            raise SpecError(
                f"lora.targets: peft refuses them: {reason} List the Linear layers to adapt."
            ) from None
        if not model.training:
            model.eval()

    def notes(self, step: Step) -> list[str]:
        modules = list(step.workload.model.modules())
        wrapped = {id(getattr(module, "base_layer", None)) for module in modules}
        bare = [m for m in modules if isinstance(m, nn.MultiheadAttention) and id(m) not in wrapped]
        return [_UNUSED] * any(hasattr(attention.out_proj, "lora_A") for attention in bare)


def _check_targets(model: nn.Module, targets: str | list[str]) -> None:
    """peft passes over a misspelt name as long as another one matches."""
    modules = {path: module for path, module in model.named_modules() if path}
    holders = (
        path for path, m in modules.items() if next(m.parameters(recurse=False), None) is not None
    )
    names = list(dict.fromkeys(path.rpartition(".")[2] for path in holders))
    if targets == ALL_LINEAR:
        if not any(
            isinstance(m, nn.Linear) or type(m).__name__ == "Conv1D" for m in modules.values()
        ):
            raise SpecError(
                f"lora.targets: is {ALL_LINEAR}, but this {type(model).__name__} contains no "
                "Linear layer. List its convolutions or embeddings by their paths, or wrap a lone "
                "layer in nn.Sequential."
            )
        return
    for name in targets:
        if not any(f".{path}".endswith(f".{name}") for path in modules):
            raise SpecError(
                f"lora.targets: no module's path ends in {name!r}. {advice(name, names)}"
            )
