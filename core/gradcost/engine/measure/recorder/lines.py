"""Mark each torch call with the line that made it.

A dispatch mode would see more, but it changes what it measures: under one, gradients stop
accumulating in place. A function mode sits above autograd and leaves the kernels alone.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from gradcost.engine.measure.recorder import private
from gradcost.engine.measure.recorder.marks import Mark, Marks
from gradcost.engine.measure.recorder.sources import Sources
from gradcost.profile import Phase

_BACKWARD = frozenset([torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad])
_PROPERTIES = (
    "shape dtype device ndim layout requires_grad grad is_leaf is_sparse is_cuda is_nested"
)
_METHODS = "size dim numel stride is_contiguous is_floating_point is_complex"
# These run no op, and they are most of what a model calls.
_UNMARKED = frozenset(
    [
        *(getattr(torch.Tensor, name).__get__ for name in _PROPERTIES.split()),
        torch.Tensor.grad.__set__,  # type: ignore[union-attr]
        *(getattr(torch.Tensor, name) for name in _METHODS.split()),
    ]
)
# It is told whether the call is a backward pass.
BeforeCall = Callable[[bool], None]
_SPAN_OPS = frozenset(private.SPAN_OPS)
# New in torch 2.13. Before, a backward pass has lines of its own only inside modules.
_redispatch = getattr(torch.overrides, "redispatch_function", None)


class Lines(TorchFunctionMode):
    def __init__(
        self,
        marks: Marks,
        sources: Sources,
        after_backward: Callable[[], None],
        before_call: BeforeCall | None,
    ) -> None:
        """With `before_call` the code is a user's loop, in which a recording may end anywhere."""
        super().__init__()
        self.is_retired = False
        self._before_call = before_call
        self._open_spans: dict[int, object] = {}
        self._marks = marks
        self._sources = sources
        self._after_backward = after_backward
        # For each backward pass that is running, whether it builds a graph.
        self._passes: list[bool] = []
        self.deepest_pass = 0

    @contextmanager
    def installed(self) -> Iterator[None]:
        modes = _current_modes()
        # A loop's own `with` block may end first, and would take the topmost mode with it.
        place = sum(map(private.is_default_device, modes)) if self._before_call else len(modes)
        _set_modes([*modes[:place], self, *modes[place:]])
        try:
            yield
        finally:
            self.is_retired = True
            remove_retired()
            # A span that ends under a later profiler writes to this one's freed memory.
            with private.without_torch_function():
                while self._open_spans:
                    private.close_span(self._open_spans.popitem()[1])

    def switch(self, on: bool) -> bool:
        """Put the mode on this thread's stack, or take it off. True if that changed anything."""
        count = private.mode_count()
        if on:
            if any(private.mode_at(index) is self for index in range(count)):
                return False
            private.push_mode(self)
            return True
        if count and private.mode_at(count - 1) is self:
            private.pop_mode()
            return True
        return False

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_compiling() or func in _UNMARKED or self.is_retired:
            return func(*args, **kwargs)
        if func in _SPAN_OPS:
            return self._span_op(func, args, kwargs)
        if self._before_call is not None and not self._passes:
            self._before_call(func in _BACKWARD)
            if self.is_retired:
                return func(*args, **kwargs)
        source = self._sources.of(sys._getframe(1))
        if func in _BACKWARD:
            return self._backward(source, func, types, args, kwargs)
        # A backward pass turns gradients off. What turns them on again is redoing a forward.
        again = self._passes[-1:] == [False] and torch.is_grad_enabled() and private.in_node()
        phase: Phase | None = "recompute" if again else None
        if self._before_call is not None and private.is_clipping(sys._getframe(1)):
            phase = "optimizer"
        with self._marks.span(Mark("line", source, phase)):
            return func(*args, **kwargs)

    def _span_op(self, func: Any, args: Any, kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        if func is private.open_span:
            self._open_spans[id(result)] = result
        else:
            self._open_spans.pop(id(args[0]), None)
        return result

    def _backward(self, source: str | None, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        builds_graph = bool(kwargs.get("create_graph"))
        self._passes.append(builds_graph)
        self.deepest_pass = max(self.deepest_pass, len(self._passes))
        # torch takes a mode off while it handles a call. Recompute, hooks and custom backward
        # functions need it on, unless that would skip a mode of the user's.
        redispatch = None if private.mode_count() else _redispatch
        sealed = redispatch is not None and not builds_graph
        try:
            with self._marks.span(Mark("pass", source, "backward", sealed=sealed)):
                if redispatch is None:
                    return func(*args, **kwargs)
                with self:
                    return redispatch(func, types, args, kwargs)
        finally:
            self._passes.pop()
            if not self._passes:
                self._after_backward()


def remove_retired() -> None:
    """torch puts a mode back after each call that it handles, even if it was retired meanwhile."""
    _set_modes(_current_modes())


@contextmanager
def without_lines() -> Iterator[None]:
    modes = _current_modes()
    _set_modes([mode for mode in modes if not isinstance(mode, Lines)])
    try:
        yield
    finally:
        _set_modes(modes)


def _current_modes() -> list[Any]:
    modes = map(private.mode_at, range(private.mode_count()))
    return [mode for mode in modes if not (isinstance(mode, Lines) and mode.is_retired)]


def _set_modes(modes: list[Any]) -> None:
    for _ in range(private.mode_count()):
        private.pop_mode()
    for mode in modes:
        private.push_mode(mode)
