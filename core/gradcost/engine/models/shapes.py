"""Pass a batch through a list of layers, and say which one it does not fit.

torch's own errors name neither the layer nor its input, and some misfits raise none: a
convolution takes a batch that lacks an axis for one sample, and a sum broadcasts.
"""

import re

import torch
from torch import Tensor, nn

from gradcost.engine.models.extra_layers import Parallel
from gradcost.engine.out_of_memory import is_out_of_memory
from gradcost.errors import SpecError


def output_shape(model: nn.Module, inputs: Tensor) -> tuple[int, ...]:
    # Eval mode draws no random numbers and updates no statistics.
    model.eval()
    with torch.no_grad():
        output = _through(model, inputs.clone(), "model")
    model.train()
    return tuple(output.shape)


def _through(layer: nn.Module, x: Tensor, place: str) -> Tensor:
    if isinstance(layer, nn.Sequential):
        for index, child in enumerate(layer):
            x = _through(child, x, f"{place}.layers[{index}]")
        return x
    if isinstance(layer, Parallel):
        return _through_branches(layer, x, place)
    name, shape, needed = type(layer).__name__, tuple(x.shape), _needed(layer, tuple(x.shape))
    if needed != shape:
        raise SpecError(
            f"{place}: {name} needs an input of shape {_shown(needed)}, but gets {_shown(shape)}. "
            "Change its arguments, the layer before it, or input_shape."
        )
    try:
        output: Tensor = layer(x)
    except (RuntimeError, ValueError, IndexError, TypeError, AssertionError) as error:
        if is_out_of_memory(error):
            raise
        given = f"{_shown(shape)} and type {str(x.dtype).removeprefix('torch.')}"
        raise SpecError(f"{place}: {name} cannot take an input of shape {given}: {error}") from None
    if not output.numel():
        raise SpecError(
            f"{place}: {name} turns {_shown(shape)} into the empty {_shown(output.shape)}."
        )
    return output


def _through_branches(layer: Parallel, x: Tensor, place: str) -> Tensor:
    first = _through(layer.branches[0], x, f"{place}.branches[0]")
    for index in range(1, len(layer.branches)):
        other = _through(layer.branches[index], x, f"{place}.branches[{index}]")
        if other.shape != first.shape:
            raise SpecError(
                f"{place}.branches[{index}]: gives shape {_shown(other.shape)}, but the first "
                f"branch gives {_shown(first.shape)}. Branches are summed, so make them equal."
            )
    return first


def _needed(layer: nn.Module, shape: tuple[int, ...]) -> tuple[int | str, ...]:
    """The shape nearest to `shape` that the layer takes. A free axis that is missing is `*`."""
    needed: list[int | str] = list(shape)
    if rank := _rank(layer, len(shape)):
        needed = needed if len(shape) == rank else [*shape[:1], *"*" * (rank - len(shape[:1]))]
    for name in ("in_channels", "num_features", "num_channels"):
        if hasattr(layer, name):
            needed[1:2] = [getattr(layer, name)]
    trailing = getattr(layer, "normalized_shape", ())
    for name in ("in_features", "input_size"):
        if hasattr(layer, name):
            trailing = (getattr(layer, name),)
    if isinstance(layer, nn.TransformerEncoderLayer):
        trailing = (layer.linear1.in_features,)
    return (*needed[: max(1, len(needed) - len(trailing))], *trailing) if trailing else (*needed,)


def _rank(layer: nn.Module, given: int) -> int | None:
    if isinstance(layer, nn.RNNBase | nn.TransformerEncoderLayer):
        return 3
    if isinstance(layer, nn.BatchNorm1d):
        return min(max(given, 2), 3)
    match = re.fullmatch(r"(Conv|ConvTranspose|BatchNorm|InstanceNorm)(\d)d", type(layer).__name__)
    return int(match[2]) + 2 if match else None


def _shown(shape: tuple[int | str, ...]) -> str:
    return f"({', '.join(map(str, shape))})"
