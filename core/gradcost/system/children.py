"""Watch child processes, and see to it that none outlives its parent.

A parent that is killed cannot stop its children, but its end of a pipe always closes. So each
child watches such a pipe, and closing it is also how a parent asks the child to stop.
"""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from math import inf
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple, Self

_TICK_SECONDS = 0.02
# Even a killed process takes a while to give a large memory back.
_DYING_SECONDS = 10


class Child(NamedTuple):
    # None while it runs, and negative for a signal.
    status: Callable[[], int | None]
    kill: Callable[[], object]
    close_pipe: Callable[[], object] = lambda: None


class Ended(NamedTuple):
    place: int
    status: int

    @property
    def words(self) -> str:
        return describe_exit(self.status)


class Children:
    """Processes that end together. Each has `grace_seconds` to stop by itself."""

    def __init__(self, *children: Child, grace_seconds: float = 0) -> None:
        self._children, self._grace_seconds = list(children), grace_seconds

    def spawn(self, command: Sequence[str], **options: Any) -> None:
        """In a session of its own, so that the terminal's signals reach only the parent."""
        process = subprocess.Popen(command, start_new_session=True, **options)
        close = process.stdin.close if process.stdin else lambda: None
        self._children.append(Child(process.poll, process.kill, close))

    def start(self, process: BaseProcess) -> None:
        process.start()
        self._children.append(Child(lambda: process.exitcode, process.kill))

    def first_ended(self, seconds: float = inf) -> Ended | None:
        _wait(lambda: len(self._running()) < len(self._children), seconds)
        statuses = enumerate(child.status() for child in self._children)
        return next((Ended(place, own) for place, own in statuses if own is not None), None)

    def stop(self) -> None:
        for child in self._children:
            child.close_pipe()
        _wait(lambda: not self._running(), self._grace_seconds)
        for child in self._running():
            child.kill()
        _wait(lambda: not self._running(), _DYING_SECONDS)
        self._children.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _running(self) -> list[Child]:
        return [child for child in self._children if child.status() is None]


def when_closed(descriptor: int, action: Callable[[], object]) -> threading.Thread:
    """For the child."""

    def watch() -> None:
        while os.read(descriptor, 4096):
            pass
        action()

    thread = threading.Thread(target=watch, name="parent watch", daemon=True)
    thread.start()
    return thread


def describe_exit(status: int | None) -> str:
    if status is None:
        return "vanished"
    if status >= 0:
        return f"exited with status {status}"
    if status == -signal.SIGKILL:
        return "was killed (SIGKILL, which the kernel also sends when memory runs out)"
    names = {number.value: number.name for number in signal.Signals}
    return f"died of {names.get(-status, f'signal {-status}')}"


def _wait(is_done: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not is_done() and time.monotonic() < deadline:
        time.sleep(_TICK_SECONDS)
