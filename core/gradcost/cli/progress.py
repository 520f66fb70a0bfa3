"""One line on a terminal that says what a job is doing."""

import shutil
import sys
import time
from contextlib import suppress
from typing import Self

from gradcost.report.table import inert

_ERASE = "\r\x1b[K"


class ProgressLine:
    """Draws nothing unless stderr is a terminal."""

    def __init__(self) -> None:
        self._start = time.monotonic()
        self._shown = ""
        # Output that has not ended its line would be erased with ours.
        self._mid_line = False
        self._passed_on: set[bytes] = set()
        self._unended = b""

    def show(self, text: str) -> None:
        line = f"[{time.monotonic() - self._start:.0f} s] {inert(text)}"
        if sys.stderr.isatty() and line != self._shown and not self._mid_line:
            self._shown = line
            self._write(_ERASE + line[: shutil.get_terminal_size().columns - 1])

    def pass_on(self, output: bytes) -> None:
        """Print the engine's own output above the line."""
        if output:
            self._erase()
            self._mid_line = not output.endswith(b"\n")
            sys.stderr.buffer.write(output)
            sys.stderr.buffer.flush()

    def pass_on_once(self, output: bytes) -> None:
        """For engine processes that run one model again and again, and so repeat its warnings."""
        *lines, self._unended = (self._unended + output).split(b"\n")
        new = [line for line in dict.fromkeys(lines) if line not in self._passed_on]
        self._passed_on.update(new)
        self.pass_on(b"".join(line + b"\n" for line in new))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._unended:
            self.pass_on_once(b"\n")
        self._erase()

    def _erase(self) -> None:
        if self._shown:
            self._shown = ""
            self._write(_ERASE)

    def _write(self, text: str) -> None:
        with suppress(OSError):  # After a hang-up there is no terminal.
            sys.stderr.buffer.write(text.encode(sys.stderr.encoding, "replace"))
            sys.stderr.buffer.flush()
