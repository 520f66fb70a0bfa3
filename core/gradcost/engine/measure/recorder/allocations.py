"""The bare sequence of a block's allocations and frees, with the caller's marks between them.

A recording explains a step to people. This is for code that models one, and costs far less.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from operator import itemgetter
from typing import Generic, NamedTuple, TypeVar

import torch

from gradcost.engine.measure.collector import collector_paused
from gradcost.engine.measure.recorder import private
from gradcost.engine.measure.recorder.running import alone

T = TypeVar("T")

_MARK = "gradcost@"


class Change(NamedTuple):
    # Blocks are numbered in order of allocation. A free has negative bytes.
    block: int
    bytes: int


class Allocations(Generic[T]):
    def __init__(self, device: torch.device) -> None:
        # In order of time, once the block has ended. Frees of older blocks are left out.
        self.events: list[Change | T] = []
        self._device = device
        self._marks: list[T] = []
        self._is_watching = False

    def mark(self, meaning: T) -> None:
        """A late mark, as from a finaliser, is ignored: it would land in another's profiler."""
        if self._is_watching:
            self._marks.append(meaning)
            private.user_span(f"{_MARK}{len(self._marks) - 1}")

    @property
    def peak_bytes(self) -> int:
        return max(accumulate((e.bytes for e in self.events if isinstance(e, Change)), initial=0))

    @contextmanager
    def watched(self) -> Iterator[None]:
        roots: list[private.Event] = []
        profiler = private.sparse_profiler if self._device.type == "cpu" else _with_ops
        with alone(), collector_paused(), profiler(roots):
            self._is_watching = True
            try:
                yield
            finally:
                self._is_watching = False
        with collector_paused():
            self._read(roots)

    def _read(self, roots: list[private.Event]) -> None:
        found = []
        unvisited = roots[::-1]
        while unvisited:
            event = unvisited.pop()
            name = event.name
            if name == private.ALLOCATION or name.startswith(_MARK):
                found.append((event.start_time_ns, name, event))
            else:
                unvisited += event.children[::-1]
        live: dict[int, Change] = {}
        for _, name, event in sorted(found, key=itemgetter(0)):
            if name != private.ALLOCATION:
                self.events.append(self._marks[int(name.removeprefix(_MARK))])
            elif (fields := event.extra_fields).device != self._device:
                continue
            elif fields.alloc_size > 0:
                live[fields.ptr] = Change(len(self.events), fields.alloc_size)
                self.events.append(live[fields.ptr])
            elif made := live.pop(fields.ptr, None):
                self.events.append(Change(made.block, -made.bytes))


@contextmanager
def _with_ops(roots: list[private.Event]) -> Iterator[None]:
    """The host's profiler hears of a GPU's blocks, but its tree has them only inside some span."""
    with private.host_profiler() as profiler, private.Span("gradcost.allocations"):
        yield
    roots += private.event_tree(profiler)
