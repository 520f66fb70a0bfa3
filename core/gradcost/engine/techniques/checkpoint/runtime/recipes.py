"""Write down an op's call, so that it can be repeated without the tensors that it was given."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradcost.engine.techniques.checkpoint.runtime import batch_norm, masks, private
from gradcost.engine.techniques.checkpoint.runtime.ops import Arguments, Keywords, Op
from gradcost.engine.techniques.checkpoint.runtime.storages import Storages
from gradcost.engine.techniques.checkpoint.runtime.values import Recipe, Value, View


class _UnrepeatableError(Exception):
    """An argument is more than a view of a storage."""


def draft(
    op: Op, args: Arguments, kwargs: Keywords, written: list[Tensor], storages: Storages
) -> Recipe | None:
    """The recipe for an op that is about to run, less its outputs. None if there can be none."""
    recipe = Recipe()
    recipe.name, recipe.call, recipe.inputs = op.name, op.call, []
    recipe.grad_enabled = torch.is_grad_enabled()
    recipe.random_state = recipe.generator = None
    if op.is_random:
        generator = op.generator(args, kwargs)
        recipe.random_state = generator.clone_state()
        if op.takes("generator") and op.argument("generator", args, {}) is None:
            kwargs = {name: given for name, given in kwargs.items() if name != "generator"}
        else:
            recipe.generator = generator
    if op.is_blank or op.fill:
        recipe.args, recipe.kwargs = list(args[1:]) if op.fill else [], {}
        return recipe
    if op.is_batch_norm and args[5]:
        args = (*args[:3], None, None, *args[5:])
    try:
        recipe.args = _template(args, recipe.inputs, written, storages)
        recipe.kwargs = kwargs and dict(
            zip(kwargs, _template(kwargs.values(), recipe.inputs, written, storages), strict=True)
        )
    except _UnrepeatableError:
        return None
    return recipe


def shorten(recipe: Recipe, op: Op, args: Arguments, result: Any) -> None:
    """Once the op has run, its result may allow a cheaper way to the same bits."""
    if op.is_blank or op.fill:
        recipe.call = _from_shape_alone(op, result)
    elif op.is_batch_norm and len(recipe.outputs) == 1 and batch_norm.has_shortcut(op, args):
        recipe.call = partial(batch_norm.normalise, result[1].detach(), result[2].detach())
        del recipe.args[3:]
    elif masks.packed_bytes(op, args):
        recipe.call, recipe.kwargs = partial(masks.unpack, masks.pack(result)), {}
        recipe.random_state = None
        del recipe.args[1:]


def _from_shape_alone(op: Op, result: Tensor) -> Callable[..., Tensor]:
    """What stands in for an op such as `empty_like`, which must not keep its argument alive."""
    blank = partial(
        torch.empty_strided,
        result.size(),
        result.stride(),
        dtype=result.dtype,
        device=result.device,
    )
    fill = op.fill
    return blank if fill is None else lambda *args: fill(blank(), *args)  # type: ignore[return-value]


def _template(
    given: Any, inputs: list[Value], written: list[Tensor], storages: Storages
) -> list[Any]:
    template: list[Any] = []
    for item in given:
        if isinstance(item, Tensor):
            if not private.is_plain(item):
                raise _UnrepeatableError
            storage = item.untyped_storage()
            value = storages.read(item, storage)
            if value.is_blank and not any(t.untyped_storage() is storage for t in written):
                # It is read, yet no op wrote it. So a kernel that torch does not know did.
                storages.keep(item)
                value = storages.read(item, storage)
            if value not in inputs:
                inputs.append(value)
            template.append(View(item, inputs.index(value)))
        elif type(item) is list:
            template.append(_template(item, inputs, written, storages))
        else:
            template.append(item)
    return template
