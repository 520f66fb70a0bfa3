"""Mark the modules and lines of an exported model, whose Python code no longer runs."""

from typing import NamedTuple

from gradcost.engine.measure.recorder import private
from gradcost.engine.measure.recorder.marks import Mark, Marks
from gradcost.engine.measure.recorder.sources import Sources


class Visit(NamedTuple):
    """One call of a module."""

    number: int
    name: str
    path: str | None
    source: str | None


class Retracer:
    def __init__(self, marks: Marks, sources: Sources) -> None:
        self._marks, self._sources = marks, sources
        self._open: list[tuple[Visit, private.Span]] = []

    def move(self, visits: tuple[Visit, ...], source: str | None) -> None:
        while self._open and self._open[-1][0] not in visits:
            self._open.pop()[1].__exit__(None, None, None)
        for visit in visits[len(self._open) :]:
            span = self._marks.span(Mark("module", visit.source, None, visit.name, visit.path))
            self._open.append((visit, span))
            span.__enter__()
        self._sources.pinned = source
