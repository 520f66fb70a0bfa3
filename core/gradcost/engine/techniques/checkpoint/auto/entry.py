"""Stand between a trainer and its model, without the trainer noticing.

A hook cannot put a `with` block around a call. A wrapper around `forward` cannot be taken off again
once accelerate or TRL has wrapped it in turn. So the attribute that calling a module looks up is
shadowed, which lies outside all of those. A copy or a pickle of the model is made without it.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import update_wrapper
from typing import Any

from torch import nn

from gradcost.engine.measure.recorder.private import uncompiled
from gradcost.engine.ops.shadowing import shadowed
from gradcost.engine.techniques.checkpoint.blocks import shadow
from gradcost.engine.techniques.checkpoint.runtime import private
from gradcost.errors import CheckpointError

# It is given the function that was meant, and the arguments.
Handler = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]

_MARK = "_gradcost_auto_checkpoint"
_MANUAL = (
    "This LightningModule optimizes manually, so its training_step cannot be run for planning. "
    "Give auto_checkpoint the network that the step calls, such as module.generator."
)


def is_lightning(model: nn.Module) -> bool:
    return all(hasattr(type(model), name) for name in ("training_step", "automatic_optimization"))


@contextmanager
def intercepted(model: nn.Module, handler: Handler) -> Iterator[None]:
    """Lightning's `training_step` stands for the call, which it may never make."""
    if _MARK in vars(model):
        raise CheckpointError(
            "This model is already under auto_checkpoint. Keep only one of the two `with` blocks."
        )
    if is_lightning(model) and not model.automatic_optimization:
        raise CheckpointError(_MANUAL)
    name = "training_step" if is_lightning(model) else private.entry_of(model)
    meant = getattr(model, name)
    # Lightning reads the signature.
    entry = update_wrapper(uncompiled(lambda *args, **kwargs: handler(meant, args, kwargs)), meant)
    with shadowed(model, {name: entry, _MARK: True}):
        yield


@contextmanager
def muted(model: nn.Module) -> Iterator[None]:
    """What Lightning logs goes into an epoch's means, and perhaps to the other ranks."""
    with ExitStack() as stack:
        for name in ("log", "log_dict") if is_lightning(model) else ():
            stack.callback(shadow(model, name, lambda *args, **kwargs: None))
        yield
