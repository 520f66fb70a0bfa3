"""The grad mode and autocast under which a piece of code runs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Self

import torch


@dataclass(frozen=True)
class Modes:
    """None leaves a mode as it is."""

    grad: bool | None = None
    autocast: bool | None = None
    dtype: torch.dtype | None = None

    @classmethod
    def now(cls, device: torch.device) -> Self:
        autocast = torch.is_autocast_enabled(device.type)
        dtype = torch.get_autocast_dtype(device.type) if autocast else None
        return cls(torch.is_grad_enabled(), autocast, dtype)

    @contextmanager
    def entered(self, device: torch.device) -> Iterator[None]:
        with ExitStack() as stack:
            if self.grad is not None:
                stack.enter_context(torch.set_grad_enabled(self.grad))
            if self.autocast is not None:
                stack.enter_context(torch.autocast(device.type, self.dtype, self.autocast))
            yield
