"""Build an image model of timm or torchvision, with random weights."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from gradcost.engine.models.extras import import_extra
from gradcost.engine.models.losses import supervised
from gradcost.engine.models.seeding import seed_everything
from gradcost.engine.models.workload import Workload, tensors_in
from gradcost.engine.out_of_memory import is_out_of_memory
from gradcost.errors import SpecError
from gradcost.spec import Spec, TimmModel, TorchvisionModel
from gradcost.spec.names import RefusalError, spelled
from gradcost.wire import Request


def build_timm(section: TimmModel, request: Request) -> Workload:
    timm = import_extra("timm")
    architecture, dot, tag = section.name.partition(".")
    name = _known(architecture, timm.list_models()) + dot + tag
    model = _create(timm.create_model, name, section.args, request.spec)
    channels, *size = model.pretrained_cfg["input_size"]
    size = section.args.get("img_size", size)
    default = [section.args.get("in_chans", channels), *([size] * 2 if type(size) is int else size)]
    return _workload(model, section.input_shape or default, request.spec)


def build_torchvision(section: TorchvisionModel, request: Request) -> Workload:
    models = import_extra("torchvision").models
    name = _known(section.name, models.list_models())
    arguments = dict(section.args)
    if name in models.list_models(models.segmentation):
        # Its default is to download the backbone's weights.
        arguments["weights_backbone"] = None
    elif name not in models.list_models(models) + models.list_models(models.video):
        raise SpecError(
            f"model.name: {name} needs inputs and a loss of its own. The kind torchvision builds "
            "classification, video and segmentation models. Use a python factory."
        )
    model = _create(models.get_model, name, arguments, request.spec)
    default = [3, 299, 299] if name == "inception_v3" else [3, 224, 224]
    return _workload(model, section.input_shape or default, request.spec)


def _known(name: str, names: list[str]) -> str:
    try:
        return spelled(name, names, "model")
    except RefusalError as error:
        raise SpecError(f"model.name: {error}") from None


def _create(create: Callable[..., nn.Module], name: str, args: dict[str, Any], spec: Spec) -> Any:
    seed_everything(spec.seed)
    try:
        return create(name, **args)
    except TypeError as error:
        raise SpecError(f"model.args: {name} refuses them: {error}") from None


def _workload(model: nn.Module, input_shape: list[int], spec: Spec) -> Workload:
    inputs = torch.randn(spec.batch_size or 1, *input_shape)
    model.eval()
    try:
        with torch.no_grad():
            output = tensors_in(model(inputs[:1]))[0]
    except (RuntimeError, ValueError, AssertionError) as error:
        if is_out_of_memory(error):
            raise
        raise SpecError(
            f"model.input_shape: the model cannot take {input_shape}. Give the shape of one "
            f"sample, without the batch axis. The model said: {error}"
        ) from None
    model.train()
    workload = supervised(model, inputs, (len(inputs), *output.shape[1:]), spec, heads=True)
    return replace(workload, resolved={"input_shape": list(input_shape)})
