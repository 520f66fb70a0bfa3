"""End all that a process has started, also what has left its group, as torchrun's ranks do.

It takes Linux. Elsewhere only the process group is killed, by whoever made it.
"""

import ctypes
import os
import signal
import sys
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

_SET_CHILD_SUBREAPER = 36
# Even a killed process takes a while to give a large memory back.
_DYING_SECONDS = 10


def adopt_orphans() -> None:
    """A descendant whose parent ends becomes this process's child, and so can still be found."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def kill_descendants() -> None:
    """All are stopped first, so that none sees another die and saves its model or restarts it."""
    stopped: list[int] = []
    while new := [pid for pid in _descendants() if pid not in stopped]:
        _signal(new, signal.SIGSTOP)
        stopped += new
    deadline = time.monotonic() + _DYING_SECONDS
    while stopped and time.monotonic() < deadline:
        _signal(stopped[::-1], signal.SIGKILL)
        time.sleep(0.01)
        stopped = _descendants()


def _signal(pids: list[int], number: int) -> None:
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, number)


def _descendants() -> list[int]:
    """Parents before their children, and without those that have ended."""
    children, ended = defaultdict(list), set()
    for file in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, ValueError):
            state, parent, *_ = file.read_bytes().rpartition(b")")[2].split()
            children[int(parent)].append(pid := int(file.parent.name))
            ended |= {pid} if state == b"Z" else set()
    found = list(children[os.getpid()])
    for pid in found:
        found += children[pid]
    return [pid for pid in found if pid not in ended]
