"""A recorded step in the Trace Event format, which Perfetto and chrome://tracing open."""

from collections.abc import Iterable
from typing import Any, Protocol

from gradcost.profile import Profile


class Slice(Protocol):
    """One call. The engine's own class has these fields and more."""

    name: str
    module: str | None
    source: str | None
    start_ns: int
    end_ns: int
    seconds: float
    used_bytes: int
    at_peak_bytes: int

    @property
    def kind(self) -> str: ...

    @property
    def phase(self) -> str: ...


def trace_document(profile: Profile, calls: Iterable[Slice]) -> dict[str, Any]:
    track = {"pid": 1, "tid": 1, "ts": 0}
    events: list[dict[str, Any]] = [
        {**track, "ph": "M", "name": "process_name", "args": {"name": profile.spec.name}},
        {**track, "ph": "M", "name": "thread_name", "args": {"name": "step"}},
    ]
    events += ({**track, **_slice(call)} for call in calls)
    timeline = profile.memory.timeline
    occurring = {name for moment in timeline for name, n in moment.by_category.items() if n}
    for moment in timeline:
        counts = {str(name): n for name, n in moment.by_category.items() if name in occurring}
        arguments = {"total": moment.live_bytes, **counts}
        time = round(moment.seconds * 1e6, 3)
        events.append({**track, "ph": "C", "name": "live bytes", "ts": time, "args": arguments})
    return {"traceEvents": events, "displayTimeUnit": "ms"}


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
