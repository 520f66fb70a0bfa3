"""An engine's output, bounded: the start says how it began, the end how it failed."""

from gradcost.system.printable import printable

_HALF_BYTES = 128 * 1024


class BoundedLog:
    def __init__(self) -> None:
        self._head = b""
        self._tail = b""
        self._total_bytes = 0

    def add(self, chunk: bytes) -> None:
        room = _HALF_BYTES - len(self._head)
        self._head += chunk[:room]
        self._tail = (self._tail + chunk[room:])[-_HALF_BYTES:]
        self._total_bytes += len(chunk)

    def text(self) -> str:
        cut_bytes = self._total_bytes - len(self._head) - len(self._tail)
        gap = f"\n[{cut_bytes:,} bytes left out]\n".encode() if cut_bytes else b""
        return printable((self._head + gap + self._tail).decode(errors="replace"))
