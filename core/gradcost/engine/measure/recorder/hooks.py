"""Follow modules and optimizers through torch's global hooks. The model is not touched."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradcost.engine.measure.recorder import private
from gradcost.engine.measure.recorder.following import Follower, following
from gradcost.engine.measure.recorder.lines import BeforeCall, Lines
from gradcost.engine.measure.recorder.marks import Mark, Marks
from gradcost.engine.measure.recorder.owners import Owners
from gradcost.engine.measure.recorder.sources import Sources

# In eval mode these have a fused path, which they refuse to take under a function mode.
_FUSED_IN_EVAL = (nn.MultiheadAttention, nn.TransformerEncoder, nn.TransformerEncoderLayer)


@contextmanager
def around_modules(enter: Callable[..., None], leave: Callable[..., None]) -> Iterator[None]:
    """`leave` runs after an exception too."""
    with (
        register_module_forward_pre_hook(enter),
        register_module_forward_hook(leave, always_call=True),
    ):
        yield


class Hooks(Follower):
    def __init__(
        self,
        marks: Marks,
        sources: Sources,
        owners: Owners,
        device: torch.device,
        before_call: BeforeCall | None = None,
    ) -> None:
        self.saw_python_thread = False
        self._device, self._is_watched = device, before_call is not None
        self._in_compiled: ExitStack | None = None
        self._marks = marks
        self._sources = sources
        self.owners = owners
        # The block may drop its gradients before it ends, so they are claimed as they appear.
        gradients = partial(owners.claims, device, gradients_only=True)
        self._lines = Lines(marks, sources, partial(marks.claim, gradients), before_call)
        # Each running module, with its mark, its span, and whether it switched the mode.
        self._open: list[tuple[nn.Module, Mark, private.Span, bool]] = []

    @property
    def saw_autograd_thread(self) -> bool:
        return self._lines.deepest_pass > private.MOST_NESTED_PASSES

    @property
    def is_in_module(self) -> bool:
        return bool(self._open)

    def place_of(self, frame: FrameType) -> tuple[str | None, str | None]:
        """The module and the line to which an op would belong if it ran in this frame."""
        marks = [mark for _, mark, _, _ in self._open]
        module = next((mark.module for mark in reversed(marks) if mark.module is not None), None)
        return module, marks[-1].source if marks and marks[-1].sealed else self._sources.of(frame)

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(following(self))
            if not self._is_watched:  # A watch keeps one hook for all its steps.
                stack.enter_context(register_optimizer_step_pre_hook(self.meet_optimizer))
            stack.enter_context(self._lines.installed())
            stack.callback(self._close_all)
            yield

    @contextmanager
    def around_compiled(self) -> Iterator[None]:
        _, source = self.place_of(sys._getframe())
        with self._marks.span(Mark("line", source)), ExitStack() as self._in_compiled:
            self._in_compiled.callback(setattr, self, "_in_compiled", None)
            yield

    def meet_optimizer(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
        if is_compiling():
            return None
        self.owners.add_optimizer(optimizer)
        if self._in_compiled is not None:
            # The compiler drops the optimizer's own span.
            self._in_compiled.enter_context(self._marks.span(Mark("phase", None, "optimizer")))
        # A closure runs the forward pass inside the optimizer's step, as Lightning does.
        if callable(closure := kwargs.get("closure")):
            return args, kwargs | {"closure": partial(self._run_closure, closure)}
        if args[1:] and callable(args[1]):
            return (args[0], partial(self._run_closure, args[1]), *args[2:]), kwargs
        return None

    def _run_closure(self, closure: Callable[..., object], *args: object, **kwargs: object) -> Any:
        with self._marks.lasting_span(Mark("phase", None, "forward")):
            return closure(*args, **kwargs)

    def enter(self, module: nn.Module) -> None:
        if not private.profiler_is_on():
            self.saw_python_thread = True
            return
        if self.owners.is_of_loop and not (self._open or private.in_node()):
            self._marks.claim(
                partial(self.owners.meet, module, sys._getframe(), self._device), is_guess=True
            )
        around = self._open[-1][1] if self._open else None
        sealed, inherited = _is_sealed(module), around is not None and around.sealed
        source = around.source if around and inherited else self._sources.of(sys._getframe(1))
        mark = Mark("module", source, None, type(module).__name__, self._path(module), sealed)
        span = self._marks.span(mark)
        switched = not (sealed and inherited) and self._lines.switch(not sealed)
        self._open.append((module, mark, span, switched))
        span.__enter__()

    def leave(self, module: nn.Module) -> None:
        if not private.profiler_is_on():
            return
        # Under torch.compile, one hook of a pair can run without the other.
        if self._open and self._open[-1][0] is module:
            self._close()

    def _close(self) -> None:
        _, mark, span, switched = self._open.pop()
        span.__exit__(None, None, None)
        if switched:
            self._lines.switch(mark.sealed)

    def _close_all(self) -> None:
        # torch runs no hook after a KeyboardInterrupt.
        while self._open:
            self._close()

    def _path(self, module: nn.Module) -> str | None:
        owners = self.owners
        if not (owners.has_model or self._open or owners.knows(module)):
            owners.add(module, type(module).__name__)
        return owners.path(module)


def _is_sealed(module: nn.Module) -> bool:
    """Whether all of a module's own ops belong to the line that called it."""
    if not module.training and isinstance(module, _FUSED_IN_EVAL):
        return True
    return private.is_compiled(module) or (
        type(module).__module__.startswith("torch.nn.modules.")
        and not private.has_pre_hooks(module)
        and "forward" not in module.__dict__
        # A transformer layer may call a function of the user's.
        and "activation" not in module.__dict__
    )
