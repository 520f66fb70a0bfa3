"""A recorded step in the Trace Event format."""

from collections.abc import Iterable, Iterator
from typing import Any, Protocol

from gradcost.profile import Memory

Event = dict[str, Any]


class Slice(Protocol):
    """One call. The engine's own class has these fields and more."""

    name: str
    module: str | None
    source: str | None
    depth: int
    start_ns: int
    end_ns: int
    seconds: float
    used_bytes: int
    at_peak_bytes: int

    @property
    def kind(self) -> str: ...

    @property
    def phase(self) -> str: ...


def step_events(process: int, name: str, calls: Iterable[Slice], memory: Memory) -> Iterator[Event]:
    track = {"pid": process, "tid": process, "ts": 0}
    yield naming("process", process, process, name)
    yield naming("thread", process, process, "step")
    yield from ({**track, **_slice(call)} for call in calls)
    occurring = {name for moment in memory.timeline for name, n in moment.by_category.items() if n}
    for moment in memory.timeline:
        counts = {str(name): n for name, n in moment.by_category.items() if name in occurring}
        arguments = {"total": moment.live_bytes, **counts}
        time = round((moment.seconds or 0) * 1e6, 3)
        yield {**track, "ph": "C", "name": "live bytes", "ts": time, "args": arguments}
    if request := memory.failed_request:
        time = round(max((m.seconds or 0 for m in memory.timeline), default=0) * 1e6, 3)
        mark = {"ph": "i", "s": "p", "name": "out of memory", "ts": time}
        yield {**track, **mark, "args": request.model_dump()}


def naming(what: str, process: int, thread: int, name: str) -> Event:
    """Gives a process or a thread its name."""
    track = {"pid": process, "tid": thread, "ts": 0}
    return {**track, "ph": "M", "name": f"{what}_name", "args": {"name": name}}


def _slice(call: Slice) -> dict[str, Any]:
    named = call.kind == "module" and call.module
    return {
        "ph": "X",
        "name": f"{call.module} ({call.name})" if named else call.name,
        "cat": call.kind,
        "ts": call.start_ns / 1000,
        "dur": (call.end_ns - call.start_ns) / 1000,
        "args": {
            "phase": call.phase,
            "module": call.module,
            "source": call.source,
            "seconds": round(call.seconds, 9),
            "used_bytes": call.used_bytes,
            "at_peak_bytes": call.at_peak_bytes,
        },
    }
