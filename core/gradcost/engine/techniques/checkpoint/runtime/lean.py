"""Take the tape off in the modules of which a plan drops nothing.

A dispatch mode costs every op a trip through Python, even if it does nothing. Yet of a kept op the
tape needs to know only whether it writes, since a recipe may read what it writes over. A function
mode tells that for a quarter of the cost, and puts the tape back on for each call that may write.

TorchScript and extensions pass no function mode. A step in which they write gets no lean tape, nor
does a plan that reads a buffer again. Any other such write is caught by the tensor's version,
unless it goes through `.data` or the storage.
"""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from types import BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from gradcost.engine.techniques.checkpoint.runtime import private
from gradcost.engine.techniques.checkpoint.runtime.ops import Arguments, Keywords, Op
from gradcost.engine.techniques.checkpoint.runtime.tape import OUTSIDE, Choices, Tape

# Calls that give a tensor. Most that are no op of the plan are views.
_CALLS_AN_OP, _SPARE_CALLS = 4, 12

_IN_CPP = (BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType)
_OPERATORS = {"__get__", "__getitem__", "__and__", "__or__", "__invert__", "__eq__", "__bool__"}
# These write although their names do not end in an underscore.
_WRITERS = ("batch_norm", "instance_norm", "fake_quant", "rrelu")
# Common functions that are written in Python, and that write only if `inplace` is set.
_READERS = {
    *(functional.dropout, functional.relu, functional.silu, functional.leaky_relu),
    *(functional.layer_norm, functional.group_norm, functional.rms_norm, functional.softmax),
    *(functional.pad, torch.einsum, Tensor.split, Tensor.__pow__, Tensor.__rsub__),
}


def tape_for(choices: Choices, paths: Mapping[nn.Module, str]) -> Tape:
    return Tape(choices, paths) if choices.quiet is None else LeanTape(choices, paths)


class LeanTape(Tape):
    def __init__(self, choices: Choices, paths: Mapping[nn.Module, str]) -> None:
        super().__init__(choices, paths)
        self._storages.checks_versions = True
        # By quiet module, how many more calls it may make before it is taken to have left the plan.
        self._quiet = {
            path: _CALLS_AN_OP * ops + _SPARE_CALLS for path, ops in (choices.quiet or {}).items()
        }
        self._bare = self._quiet.keys() - choices.saving
        self._thread = threading.get_ident()
        self._is_on = self._is_held_on = self._has_hooks = True

    @contextmanager
    def running(self) -> Iterator[None]:
        self._depth = private.mode_count()
        if private.pack_hook() is not None:
            # The hooks of a block around the plan would take over.
            self._bare.clear()
        with super().running(), _Writes(self):
            try:
                self._is_held_on, self.places.on_move = False, self._on_move
                self._on_move(OUTSIDE)
                yield
            finally:
                self._is_held_on, self.places.on_move = True, None
                self._switch(True)
                self._switch_hooks(True)

    def run(self, op: Op, args: Arguments, kwargs: Keywords) -> Any:
        if self.places.path in self._quiet:
            return self._kept(op, args, kwargs)
        return super().run(op, args, kwargs)

    def count_call(self) -> None:
        """Ops that the plan has not seen are dropped in stretches, which needs the tape."""
        path = self.places.path
        if (left := self._quiet.get(path)) is None:
            return
        self._quiet[path] = left - 1
        if not left and threading.get_ident() == self._thread:
            del self._quiet[path]
            self._bare.discard(path)
            self._on_move(path)

    def call_taped(self, function: Any, args: Arguments, kwargs: Keywords) -> Any:
        """The function mode is off until it returns, also in any module that it calls."""
        if self._is_held_on or threading.get_ident() != self._thread:
            return function(*args, **kwargs)
        was_on, self._is_held_on = self._is_on, True
        self._switch(True)
        try:
            return function(*args, **kwargs)
        finally:
            self._is_held_on = False
            self._switch(was_on)

    def _on_move(self, path: str) -> None:
        if not self._is_held_on:
            if (path in self._quiet) is self._is_on:
                self._switch(not self._is_on)
            if (path in self._bare) is self._has_hooks:
                self._switch_hooks(not self._has_hooks)

    def _switch_hooks(self, on: bool) -> None:
        """Unless the model has hooks of its own in force, which come first."""
        if on != self._has_hooks and private.pack_hook() is (None if on else self._hooks.pack_hook):
            self._has_hooks = on
            if on:
                self._hooks.__enter__()
            else:
                self._hooks.__exit__()

    def _switch(self, on: bool) -> None:
        """It stays below the modes that the model has entered, and so sees the ops that ran."""
        if on != self._is_on:
            self._is_on = on
            above = [
                private.pop_mode() for _ in range(private.mode_count() - self._depth - (not on))
            ]
            if on:
                private.push_mode(self)
            else:
                private.pop_mode()
            while above:
                private.push_mode(above.pop())


class Vetting(LeanTape):
    """It stays on, and looks for writes that a lean tape would miss."""

    misses_writes = False

    def __init__(self) -> None:
        super().__init__(Choices({}, None, {}), {})

    def run(self, op: Op, args: Arguments, kwargs: Keywords) -> Any:
        # A function mode leaves the stack while it handles a call.
        if op.writes and any(type(mode) is _Writes for mode in private.function_modes()):
            self.misses_writes = True
        return super().run(op, args, kwargs)


class _Writes(TorchFunctionMode):
    def __init__(self, tape: LeanTape) -> None:
        super().__init__()
        self._tape = tape

    def __torch_function__(
        self, func: Any, types: Any, args: Arguments = (), kwargs: Keywords | None = None
    ) -> Any:
        if not _only_reads(func):
            result = self._tape.call_taped(func, args, kwargs or {})
        elif not kwargs:
            result = func(*args)
        elif kwargs.get("out") is None and not kwargs.get("inplace"):
            result = func(*args, **kwargs)
        else:
            result = self._tape.call_taped(func, args, kwargs)
        if type(result) is Tensor:
            self._tape.count_call()
        return result


@lru_cache(maxsize=4096)
def _only_reads(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    if name in _OPERATORS or function in _READERS:
        return True
    is_marked = name.startswith("_") or name.endswith("_") or any(w in name for w in _WRITERS)
    return isinstance(function, _IN_CPP) and not is_marked
