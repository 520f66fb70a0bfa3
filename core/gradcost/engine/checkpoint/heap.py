"""Keep the host's heap from swallowing what a plan frees.

glibc before 2.38 cannot reuse a freed aligned block for one of the same size while a small block
lies beside it. A forward pass leaves small blocks everywhere, so the heap can grow to the size of
the plain step although the tensors are gone. Blocks that are mapped one by one go back at once.
That costs page faults, so it is turned on only when memory is tight, and it then stays on.
"""

import ctypes
import platform
import re
import resource
from collections.abc import Iterator
from contextlib import suppress
from math import inf
from pathlib import Path

import torch

from gradcost.cgroups import cgroup_rooms_bytes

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
        applies = device.type == "cpu" and platform.libc_ver()[0] == "glibc"
        self._tolerated_bytes = _TOLERATED * min(_rooms_bytes(), default=inf) if applies else inf

    def expect(self, dropped_bytes: int) -> None:
        if dropped_bytes > self._tolerated_bytes and not self.is_spared:
            self.is_spared = bool(ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _LARGE_BYTES))


def _rooms_bytes() -> Iterator[int]:
    with suppress(OSError, KeyError):
        text = Path("/proc/self/status").read_text() + Path("/proc/meminfo").read_text()
        sizes = {name: int(kb) * 1024 for name, kb in re.findall(r"(\w+):\s*(\d+) kB", text)}
        for kind, used in ((resource.RLIMIT_DATA, "VmData"), (resource.RLIMIT_AS, "VmSize")):
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                yield limit - sizes[used]
        yield sizes["MemAvailable"]
    yield from cgroup_rooms_bytes()
