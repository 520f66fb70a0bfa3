"""Hear of every module's call through torch's global hooks, so that the model is not touched."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook


@contextmanager
def around_modules(enter: Callable[..., None], leave: Callable[..., None]) -> Iterator[None]:
    """`leave` runs after an exception too."""
    with (
        register_module_forward_pre_hook(enter),
        register_module_forward_hook(leave, always_call=True),
    ):
        yield
