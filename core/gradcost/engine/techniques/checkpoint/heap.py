"""Keep the host's heap from swallowing what a plan frees.

glibc before 2.38 cannot reuse a freed aligned block for one of the same size while a small block
lies beside it. A forward pass leaves small blocks everywhere, so the heap can grow to the size of
the plain step although the tensors are gone. Blocks that are mapped one by one go back at once.
That costs page faults, so it is turned on only when memory is tight, and it then stays on.
"""

import ctypes
import platform
from math import inf

import torch

from gradcost.engine.ops import estimating
from gradcost.engine.out_of_memory import free_bytes

NOTE = (
    "Memory is tight, so this process now returns each large block to the system when it is freed. "
    "That costs some time."
)

_M_MMAP_THRESHOLD = -3
_LARGE_BYTES = 2**17
# The share of the room that the heap may lose before this steps in.
_TOLERATED = 1 / 8


class Heap:
    def __init__(self, device: torch.device) -> None:
        self.is_spared = False
        applies = (
            device.type == "cpu" and not estimating.is_on() and platform.libc_ver()[0] == "glibc"
        )
        self._tolerated_bytes = _TOLERATED * free_bytes(device) if applies else inf

    def expect(self, dropped_bytes: int) -> None:
        if dropped_bytes > self._tolerated_bytes and not self.is_spared:
            self.is_spared = bool(ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _LARGE_BYTES))
