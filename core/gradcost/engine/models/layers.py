"""Build a model from a list of layers."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from gradcost.engine.models.extra_layers import EXTRA_LAYERS
from gradcost.engine.models.losses import supervised
from gradcost.engine.models.seeding import seed_everything
from gradcost.engine.models.shapes import output_shape
from gradcost.engine.models.workload import Workload
from gradcost.engine.out_of_memory import is_out_of_memory
from gradcost.errors import SpecError
from gradcost.spec import LayersModel
from gradcost.spec.layer_table import CONTAINERS
from gradcost.spec.layers import Layer, every_layer
from gradcost.wire import Request

_TIME_FIRST = (
    "A recurrent or transformer layer has no batch_first: true, so, as in torch, it reads the "
    "first axis as time and not as the batch. Set batch_first: true, unless that is what you want."
)


def build(section: LayersModel, request: Request) -> Workload:
    seed_everything(request.spec.seed)
    model = _module({"type": "Sequential", "layers": section.layers}, "model")
    inputs = _inputs(section, model, (request.spec.batch_size or 1, *section.input_shape))
    workload = supervised(model, inputs, output_shape(model, inputs), request.spec)
    return replace(workload, notes=(_TIME_FIRST,)) if _takes_batch_for_time(section) else workload


def _module(layer: Layer, place: str) -> nn.Module:
    name = layer["type"]
    constructor = EXTRA_LAYERS.get(name) or getattr(nn, name)
    if key := CONTAINERS.get(name):
        children = enumerate(layer[key])
        return constructor(*(_module(child, f"{place}.{key}[{i}]") for i, child in children))
    arguments: dict[str, Any] = {
        key: tuple(value) if isinstance(value, list) else value
        for key, value in layer.items()
        if key != "type"
    }
    try:
        return constructor(**arguments)
    except (ValueError, TypeError, AssertionError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        raise SpecError(f"{place}: {name} refuses its arguments: {error}") from None


def _inputs(section: LayersModel, model: nn.Module, shape: tuple[int, ...]) -> Tensor:
    if section.input_dtype.startswith("float"):
        # The spec's precision decides the width of floats, for the model and the batch alike.
        return torch.randn(shape)
    tables = [module.num_embeddings for module in model.modules() if type(module) is nn.Embedding]
    return torch.randint(min(tables, default=2), shape, dtype=getattr(torch, section.input_dtype))


def _takes_batch_for_time(section: LayersModel) -> bool:
    for layer in every_layer(section.layers):
        if layer["type"] == "Permute" and layer["dims"][:1] != [0]:
            return False
        if ("hidden_size" in layer or "d_model" in layer) and "batch_first" not in layer:
            return True
    return False
