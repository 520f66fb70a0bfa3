"""Be told of each module call, without torch.compile noticing.

Compiled code is guarded on the global module hooks and on the function modes that were there when
it was compiled. With gradcost's in place it would be compiled again. So both are taken away for as
long as a compiled function runs, which from outside is one call.
"""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from torch import nn
from torch.compiler import is_compiling
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from gradcost.engine.measure.recorder import private
from gradcost.engine.measure.recorder.lines import without_lines

_HOOKS_WARNING = r"Using `torch.compile\(module\)` when there are global hooks"


class Follower:
    def enter(self, module: nn.Module) -> None:
        pass

    def leave(self, module: nn.Module) -> None:
        """After an exception too."""

    def before_compiled(self) -> None:
        """A compiled function is called, and the modules inside it will not be heard of."""

    def around_compiled(self) -> AbstractContextManager[object]:
        return nullcontext()


class _Calls:
    def __init__(self) -> None:
        self.followers: list[Follower] = []
        self.compiled_depth = 0
        self.thread = 0
        self._module_hooks: ExitStack | None = None
        self._compile_hook: ExitStack | None = None

    def update(self) -> None:
        """Have torch call this object exactly while there is someone to tell."""
        is_wanted = bool(self.followers)
        self._compile_hook = _kept(self._compile_hook, is_wanted, self._hook_compile)
        is_wanted &= not self.compiled_depth
        self._module_hooks = _kept(self._module_hooks, is_wanted, self._hook_modules)

    def _hook_modules(self, stack: ExitStack) -> None:
        stack.enter_context(register_module_forward_pre_hook(self._enter))
        stack.enter_context(register_module_forward_hook(self._leave, always_call=True))

    def _hook_compile(self, stack: ExitStack) -> None:
        stack.enter_context(private.around_compiled_calls(self._enter_compiled))
        warnings.filterwarnings("ignore", _HOOKS_WARNING)

    def _enter(self, module: nn.Module, *_: Any) -> None:
        if not is_compiling():
            # A follower may end a later one, or start one, which then hears of this call too.
            for follower in self.followers:
                follower.enter(module)

    def _leave(self, module: nn.Module, *_: Any) -> None:
        if not is_compiling():
            for follower in self.followers[::-1]:
                follower.leave(module)

    def _enter_compiled(self, module: nn.Module | None) -> Callable[[], None]:
        stack = ExitStack()
        is_followed = threading.get_ident() == self.thread or private.profiler_is_on()
        if is_followed and not self.compiled_depth:
            if module is not None:
                self._enter(module)
                stack.callback(self._leave, module)
            for follower in self.followers:
                follower.before_compiled()
            for follower in self.followers:
                stack.enter_context(follower.around_compiled())
            stack.enter_context(without_lines())
            self._descend(1)
            stack.callback(self._descend, -1)
        return stack.close

    def _descend(self, levels: int) -> None:
        self.compiled_depth += levels
        self.update()


def _kept(
    stack: ExitStack | None, is_wanted: bool, fill: Callable[[ExitStack], None]
) -> ExitStack | None:
    if stack is None and is_wanted:
        fill(stack := ExitStack())
    elif stack is not None and not is_wanted:
        stack.close()
    return stack if is_wanted else None


_calls = _Calls()


@contextmanager
def following(follower: Follower) -> Iterator[None]:
    _calls.followers.append(follower)
    _calls.thread = threading.get_ident()
    try:
        _calls.update()
        yield
    finally:
        _calls.followers.remove(follower)
        _calls.update()
