"""The supervisor's end of one engine process, and the log of what that prints."""

import os
import selectors
import shutil
import signal
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Self

from gradcost import wire
from gradcost.launch.server import ForkServer
from gradcost.system.children import Child, Children
from gradcost.system.printable import printable

_STOP_SECONDS = 10
_HALF_LOG_BYTES = 128 * 1024


class EngineProcess:
    def __init__(
        self, server: ForkServer, request: wire.Request, output: Callable[[bytes], object]
    ) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="gradcost-"))
        self.pid: int | None = None
        self.progress: str | None = None
        self.exit_status: int | None = None
        self.ended = False
        self._unread = b""
        (self.folder / wire.REQUEST_FILE).write_text(request.model_dump_json(), encoding="utf-8")
        parent_pipe, self._parent_pipe = os.pipe()
        (log, their_log), (events, their_events) = os.pipe(), os.pipe()
        self._selector = selectors.DefaultSelector()
        self._selector.register(log, selectors.EVENT_READ, output)
        self._selector.register(events, selectors.EVENT_READ, self._read_events)
        os.write(self._parent_pipe, os.fsencode(self.folder))
        try:
            server.fork([parent_pipe, their_log, their_events])
        finally:
            for descriptor in (parent_pipe, their_log, their_events):
                os.close(descriptor)

    def poll(self, seconds: float) -> bool:
        """Wait for output or an event, and take it in. True if there was any."""
        ready = self._selector.select(seconds)
        for key, _ in ready:
            chunk = os.read(key.fd, 65536)
            key.data(chunk)
            if not chunk:
                self._selector.unregister(key.fd)
                os.close(key.fd)
        return bool(ready)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # With its monitor gone, it counts as ended although it may run.
        self._kill()
        # The device is free for the next job only once this process is gone.
        Children(Child(self._status, self._kill, partial(os.close, self._parent_pipe))).stop()
        deadline = time.monotonic() + _STOP_SECONDS
        while time.monotonic() < deadline and self.poll(0):
            pass
        for descriptor in list(self._selector.get_map()):
            os.close(descriptor)  # type: ignore[arg-type]
        self._selector.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _status(self) -> int | None:
        self.poll(0)
        return self.exit_status or 0 if self.ended or self.pid is None else None

    def _kill(self) -> None:
        """Its monitor does this too, unless that was killed itself."""
        if self.pid is not None and self.exit_status is None:
            with suppress(OSError):
                os.killpg(self.pid, signal.SIGKILL)

    def _read_events(self, chunk: bytes) -> None:
        *lines, self._unread = (self._unread + chunk).split(b"\n")
        for line in lines:
            event, _, value = line.decode(errors="replace").partition(" ")
            if event == wire.STARTED:
                self.pid = int(value)
            elif event == wire.PROGRESS:
                self.progress = value
            elif event == wire.EXITED:
                self.exit_status = int(value)
        self.ended = self.ended or self.exit_status is not None or not chunk


class BoundedLog:
    """An engine's output, bounded: the start says how it began, the end how it failed."""

    def __init__(self) -> None:
        self._head = b""
        self._tail = b""
        self._total_bytes = 0

    def add(self, chunk: bytes) -> None:
        room = _HALF_LOG_BYTES - len(self._head)
        self._head += chunk[:room]
        self._tail = (self._tail + chunk[room:])[-_HALF_LOG_BYTES:]
        self._total_bytes += len(chunk)

    def text(self) -> str:
        cut_bytes = self._total_bytes - len(self._head) - len(self._tail)
        gap = f"\n[{cut_bytes:,} bytes left out]\n".encode() if cut_bytes else b""
        return printable((self._head + gap + self._tail).decode(errors="replace"))
