"""Keep a DataLoader's workers from getting ahead while gradcost works between two steps.

They would fill their queue, and a loop that waits for its data in every step would seem never to.
"""

import multiprocessing
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def workers_paused() -> Iterator[None]:
    workers = [child.pid for child in multiprocessing.active_children() if child.daemon]
    try:
        _signal(workers, signal.SIGSTOP)
        yield
    finally:
        _signal(workers, signal.SIGCONT)


def _signal(pids: list[int | None], number: int) -> None:
    for pid in filter(None, pids):
        with suppress(OSError):
            os.kill(pid, number)
