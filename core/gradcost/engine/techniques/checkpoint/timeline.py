"""Fill a surveyed graph with events, and with the bytes that no plan changes.

Whatever an op or a recompute allocates is the plan's business, and the simulation counts it. All
else, such as gradients and the backward kernels' workspaces, is measured here.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum, auto

from gradcost.engine.measure.recorder.allocations import Change
from gradcost.engine.techniques.checkpoint.planner.graph import Event, Graph, Happening


class Span(Enum):
    BACKWARD = auto()
    # What is allocated up to the end is no part of a plain step. A RUN opens a span too.
    OURS = auto()
    END = auto()
    # The op's results are no values, and so count as bytes that no plan changes.
    END_UNTRACKED = auto()


Mark = Span | tuple[Happening, int]


@contextmanager
def ours(mark: Callable[[Mark], None]) -> Iterator[None]:
    mark(Span.OURS)
    try:
        yield
    finally:
        mark(Span.END)


def add_events(graph: Graph, log: list[Change | Mark]) -> None:
    counted = _counted_blocks(log)
    happenings: list[tuple[Happening, int]] = []
    levels, tops = [0], [0]
    level = work = forward_count = 0
    running = None
    for entry in log:
        if isinstance(entry, Change):
            work += entry.bytes
            level += entry.bytes if entry.block in counted else 0
            tops[-1] = max(tops[-1], level)
            if running is not None:
                running.work_bytes = max(running.work_bytes, work)
        elif entry is Span.BACKWARD:
            forward_count = len(happenings)
        elif entry in (Span.END, Span.END_UNTRACKED):
            running = None
        elif not isinstance(entry, Span):
            happenings.append(entry)
            levels.append(level)
            tops.append(level)
            if entry[0] is Happening.RUN:
                running, work = graph.nodes[entry[1]], 0
    events = [
        Event(*h, *bytes_) for h, *bytes_ in zip(happenings, levels[1:], tops[1:], strict=True)
    ]
    graph.opening_bytes = tops[0]
    graph.forward, graph.backward = events[:forward_count], events[forward_count:]


def _counted_blocks(log: list[Change | Mark]) -> set[int]:
    """Those made outside every span. One that is never freed is a cache, which only a first step
    makes."""
    spans: list[list[int]] = [[]]
    freed: set[int] = set()
    for entry in log:
        if isinstance(entry, Change):
            (spans[-1].append if entry.bytes > 0 else freed.add)(entry.block)
        elif entry is Span.OURS or (isinstance(entry, tuple) and entry[0] is Happening.RUN):
            spans.append([])
        elif entry in (Span.END, Span.END_UNTRACKED):
            blocks = spans.pop()
            spans[0] += blocks if entry is Span.END_UNTRACKED else ()
    return freed.intersection(spans[0])


def guess_backward(graph: Graph) -> None:
    """For a dry survey: saves are used in reverse, each beside two gradients of its size."""
    graph.backward = []
    for save, value in reversed(list(enumerate(graph.saves))):
        size = graph.sizes[value]
        graph.backward.append(Event(Happening.UNPACK, save, size, 2 * size))
        graph.backward.append(Event(Happening.RELEASE, save, size, size))


def merged(dry: Graph, full: Graph) -> Graph:
    """Only a dry survey sees when the model lets go of a value that a plan keeps."""
    full.obstacles |= dry.obstacles
    if dry.outline() != full.outline():
        return _with_guessed_releases(full)
    released = {e.subject for e in dry.forward if e.happening is Happening.LET_GO}
    # The gradients of an earlier slice of the batch.
    earlier_bytes = full.forward[0].level_bytes - dry.forward[0].level_bytes if full.nodes else 0
    full.forward = [
        Event(happening, subject, level + earlier_bytes, top + earlier_bytes)
        for happening, subject, level, top in dry.forward
    ]
    full.backward = _without_releases(full.backward, released)
    for node, seen in zip(full.nodes, dry.nodes, strict=True):
        node.is_pinned |= seen.is_pinned
        node.work_bytes = seen.work_bytes
    return full


def _with_guessed_releases(graph: Graph) -> Graph:
    """The model's steps differ. A value that outlived the forward pass goes after its last use."""
    late = {e.subject for e in graph.backward if e.happening is Happening.LET_GO}
    last_uses = {v: i for i, n in enumerate(graph.nodes) for v in n.inputs + n.outputs if v in late}
    events = []
    for event in graph.forward:
        events.append(event)
        if event.happening is Happening.RUN:
            node = graph.nodes[event.subject]
            ending = [v for v in node.inputs + node.outputs if last_uses.get(v) == event.subject]
            events += [event._replace(happening=Happening.LET_GO, subject=v) for v in ending]
    graph.forward, graph.backward = events, _without_releases(graph.backward, set(last_uses))
    return graph


def _without_releases(events: list[Event], values: set[int]) -> list[Event]:
    left: list[Event] = []
    for event in events:
        if not (event.happening is Happening.LET_GO and event.subject in values):
            left.append(event)
        elif left and event.top_bytes > left[-1].top_bytes:
            left[-1] = left[-1]._replace(top_bytes=event.top_bytes)
    return left
