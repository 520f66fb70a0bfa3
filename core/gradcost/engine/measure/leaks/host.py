"""Find what grows outside torch's allocator: arrays, Python objects and autograd graphs.

The process's size is no guide. It grows with every library's caches, and says nothing of where.
"""

import tracemalloc
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from gradcost.engine.measure.leaks import trend
from gradcost.engine.measure.leaks.census import Census
from gradcost.engine.measure.leaks.loads import Load, swells
from gradcost.engine.measure.leaks.tensors import Line
from gradcost.engine.measure.recorder.ledger import Ledger
from gradcost.engine.measure.recorder.sources import Sources, is_users
from gradcost.profile import Site

# A typical backward node with its edges, from the growth of a process that chains many.
NODE_BYTES = 700
# Less is a log of numbers, which every loop keeps.
LEAST_LEAK_BYTES = 1000
_TRACED_FRAMES = 12


class HostGrowth:
    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        self._steps: list[int] = []
        # By holder: its level at first, and after each step that changed it.
        self._objects: dict[str, dict[int, int]] = defaultdict(dict)
        self._nodes: dict[str, dict[int, int]] = defaultdict(dict)
        self._loads: dict[int, Load | None] = {}
        # A collection that is appended to stays the same object, with the same first item.
        self._identities: dict[str, tuple[int, int]] = {}
        self._replaced: set[str] = set()
        self._lines: dict[str, Line] = {}

    def observe(self, step: int, census: Census, ledger: Ledger, load: Load | None) -> None:
        self._steps += [step] * (step not in self._steps[-1:])
        sizes = {key: n for key, n in census.reach.host_bytes.items() if n >= LEAST_LEAK_BYTES}
        for table, now in ((self._objects, sizes), (self._nodes, census.old_nodes)):
            for holder in table.keys() | now.keys():
                if now.get(holder, 0) != next(reversed(table[holder].values()), 0):
                    table[holder][step] = now.get(holder, 0)
        self._loads[step] = load
        for holder in sizes:
            identity = census.reach.identities.get(holder)
            if identity is None or self._identities.setdefault(holder, identity) != identity:
                self._replaced.add(holder)
        blocks = ledger.by_address()
        for holder, address in census.graph_tensors.items():
            if (block := blocks.get(address)) and block.function:
                self._lines[holder] = Line(block.module, block.source, block.function)
        for holder in sizes if tracemalloc.is_tracing() else ():
            _, largest = census.reach.largest.get(holder, (0, None))
            if source := self._source_of(largest):
                self._lines[holder] = Line(None, source, type(largest).__name__)

    @property
    def lacks_a_line(self) -> bool:
        return any(holder not in self._lines for holder, _ in self._growing_objects())

    def sites(self) -> list[Site]:
        graphs = ((h, levels) for h in self._nodes if (levels := self._growing(self._nodes[h])))
        sizes = [
            (h, trend.per_step({s: n * NODE_BYTES for s, n in ls.items()})) for h, ls in graphs
        ]
        sites = [
            Site(
                category="other",
                **self._lines.get(holder, Line())._asdict(),
                bytes=size,
                holder=holder,
            )
            for holder, size in (*sizes, *self._growing_objects())
        ]
        return sorted(sites, key=lambda site: (-site.bytes, site.holder))

    def _growing_objects(self) -> Iterator[tuple[str, int]]:
        for holder, changes in self._objects.items():
            levels = self._growing(changes)
            if (
                levels
                and holder in self._replaced
                and not swells(levels, self._loads, False, False)
            ):
                continue
            if levels and (size := trend.per_step(levels)) >= LEAST_LEAK_BYTES:
                yield holder, size

    def _growing(self, changes: dict[int, int]) -> trend.Levels | None:
        if len(changes) < 2 or self._steps[-1] < 3:
            return None
        levels, level = {}, 0
        for step in self._steps:
            levels[step] = level = changes.get(step, level)
        return levels if trend.keeps_growing(levels) else None

    def _source_of(self, value: object) -> str | None:
        for frame in reversed(tracemalloc.get_object_traceback(value) or ()):
            if is_users(frame.filename) and "/numpy/" not in frame.filename:
                return self._sources.of_file(frame.filename, frame.lineno)
        return None


@contextmanager
def objects_traced() -> Iterator[None]:
    """Note the line that makes each Python object. It slows Python down several times."""
    if tracemalloc.is_tracing():
        yield
        return
    tracemalloc.start(_TRACED_FRAMES)
    try:
        yield
    finally:
        tracemalloc.stop()
