"""Tell beforehand whether following a forward pass op by op would change it."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import NoReturn

import torch
from torch import Tensor, nn

from gradcost.engine.measure.recorder.live_tensors import nodes_behind
from gradcost.engine.measure.recorder.private import without_torch_function
from gradcost.engine.models.workload import tensors_in
from gradcost.engine.ops import estimating
from gradcost.engine.techniques.checkpoint.runtime import private
from gradcost.engine.techniques.checkpoint.runtime.lean import Vetting
from gradcost.engine.techniques.checkpoint.runtime.tape import Choices, Tape
from gradcost.engine.techniques.checkpoint.runtime.values import bytes_of

DIFFERENTIATES = "the forward pass takes gradients itself"
FOREIGN = "some tensors are sparse, nested or wrap others"
UNSEEN = "a kernel or NumPy writes to tensors without torch's dispatcher"

_SAMPLED_WORDS = 2**14


class UnsupportedError(Exception):
    """The step cannot be planned op by op. The message says why."""


def bears_a_lean_tape(model: nn.Module, forward: Callable[[], Tensor]) -> bool:
    """Raises if it bears none at all.

    Under any dispatch mode, compiled code is skipped and a few ops take another path. So do torch's
    transformer layers under the lean tape's function mode.
    """
    results = partial(_results, model, forward)
    plain = results(None)
    with suppress(Exception):
        if plain == results(vetting := Vetting()):
            return not vetting.misses_writes
    # Results that differ by themselves tell nothing.
    if plain != results(Tape(Choices({}, None), {})) and plain == results(None):
        raise UnsupportedError("the forward pass gives other bits when it is followed op by op")
    return False


def fingerprint_of(storage: torch.UntypedStorage) -> int:
    """A sum over a sample, so that a loop that reads slices of one tensor stays linear."""
    if estimating.is_on():
        return 0
    with private.without_modes(), without_torch_function():
        content = bytes_of(storage)
        whole = len(content) // 8 * 8
        words = content[:whole].view(torch.int64)
        sample = words[:: len(words) // _SAMPLED_WORDS | 1]
        return hash((sample.sum().item(), *content[whole:].tolist()))


def _results(model: nn.Module, forward: Callable[[], Tensor], tape: Tape | None) -> list[int]:
    """Fingerprints of the model's outputs and of the loss, from a pass that saves nothing."""
    prints: list[int] = []

    def note(*hook_arguments: object) -> None:
        for tensor in filter(private.is_plain, tensors_in(hook_arguments[-1])):
            with private.without_modes(), torch.no_grad():
                # A mean may lie in a larger storage, the rest of which means nothing.
                is_whole = tensor.nbytes == tensor.untyped_storage().nbytes()
                prints.append(
                    fingerprint_of((tensor if is_whole else tensor.clone()).untyped_storage())
                )

    with ExitStack() as stack:
        if tape is not None:
            stack.enter_context(tape.running())
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda _: None, _refuse))
        if not isinstance(model, torch.jit.ScriptModule):
            stack.enter_context(model.register_forward_hook(note))
        loss = forward()
    if any(type(node).__name__ == private.COMPILED_NODE for node in nodes_behind([loss.grad_fn])):
        raise UnsupportedError("a part of the model is compiled")
    note(loss)
    return prints


def _refuse(_: None) -> NoReturn:
    raise UnsupportedError(DIFFERENTIATES)
