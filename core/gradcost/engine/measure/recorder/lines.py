"""Mark each torch call with the line that made it.

A dispatch mode would see more, but it changes what it measures: under one, gradients stop
accumulating in place. A function mode sits above autograd and leaves the kernels alone.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from gradcost.engine.measure.recorder import private
from gradcost.engine.measure.recorder.marks import Mark, Marks
from gradcost.engine.measure.recorder.sources import Sources

_BACKWARD = frozenset([torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad])
_PROPERTIES = (
    "shape dtype device ndim layout requires_grad grad is_leaf is_sparse is_cuda is_nested"
)
_METHODS = "size dim numel stride is_contiguous is_floating_point is_complex"
# These run no op, and they are most of what a model calls.
_UNMARKED = frozenset(
    [
        *private.SPAN_OPS,
        *(getattr(torch.Tensor, name).__get__ for name in _PROPERTIES.split()),
        torch.Tensor.grad.__set__,  # type: ignore[union-attr]
        *(getattr(torch.Tensor, name) for name in _METHODS.split()),
    ]
)
# New in torch 2.13. Before, a backward pass has lines of its own only inside modules.
_redispatch = getattr(torch.overrides, "redispatch_function", None)


class Lines(TorchFunctionMode):
    def __init__(self, marks: Marks, sources: Sources, after_backward: Callable[[], None]) -> None:
        super().__init__()
        self._marks = marks
        self._sources = sources
        self._after_backward = after_backward
        # For each backward pass that is running, whether it builds a graph.
        self._passes: list[bool] = []
        self.deepest_pass = 0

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
        if is_compiling() or func in _UNMARKED:
            return func(*args, **kwargs)
        source = self._sources.of(sys._getframe(1))
        if func in _BACKWARD:
            return self._backward(source, func, types, args, kwargs)
        # A backward pass turns gradients off. What turns them on again is redoing a forward.
        again = self._passes[-1:] == [False] and torch.is_grad_enabled() and private.in_node()
        with self._marks.span(Mark("line", source, "recompute" if again else None)):
            return func(*args, **kwargs)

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
