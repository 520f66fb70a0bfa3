"""Single calls, and their sums by place in the call tree."""

from dataclasses import dataclass, field

from gradcost.profile import Function, Kind, Phase


@dataclass(slots=True, eq=False)
class Call:
    """One call of a module, a backward node, an op or a scope.

    A figure includes the call's children, and its `self_` twin does not.
    """

    kind: Kind
    name: str
    module: str | None
    source: str | None
    phase: Phase
    depth: int
    parent: "Call | None" = field(repr=False)
    # On the host's clock, since the recording began. On CUDA `seconds` is kernel time instead.
    start_ns: int
    end_ns: int
    seconds: float = 0.0
    self_seconds: float = 0.0
    used_bytes: int = 0
    self_used_bytes: int = 0
    acquired_bytes: int = 0
    self_acquired_bytes: int = 0
    at_peak_bytes: int = 0
    self_at_peak_bytes: int = 0


def include_children(calls: list[Call], host_time: bool) -> None:
    """Fill in the totals. `calls` is in order of starting, so a parent precedes its children."""
    for call in reversed(calls):
        if host_time:
            call.self_seconds = max(0.0, (call.end_ns - call.start_ns) / 1e9 - call.seconds)
        call.seconds += call.self_seconds
        call.used_bytes += call.self_used_bytes
        call.acquired_bytes += call.self_acquired_bytes
        call.at_peak_bytes += call.self_at_peak_bytes
        if (parent := call.parent) is not None:
            parent.seconds += call.seconds
            parent.used_bytes += call.used_bytes
            parent.acquired_bytes += call.acquired_bytes
            parent.at_peak_bytes += call.at_peak_bytes


def merge_calls(calls: list[Call]) -> list[Function]:
    """Merge the calls that have the same ancestry, name, module, source and phase."""
    ids: dict[tuple[object, ...], int] = {}
    id_of: dict[Call | None, int | None] = {None: None}
    groups: list[list[Call]] = []
    for call in calls:
        key = (id_of[call.parent], call.kind, call.name, call.module, call.source, call.phase)
        index = id_of[call] = ids.setdefault(key, len(groups))
        if index == len(groups):
            groups.append([call])
        else:
            groups[index].append(call)
    return [_function(index, id_of[group[0].parent], group) for index, group in enumerate(groups)]


def _function(index: int, parent: int | None, group: list[Call]) -> Function:
    call = group[0] if len(group) == 1 else _sum(group)
    return Function(
        id=index,
        parent=parent,
        depth=call.depth,
        kind=call.kind,
        name=call.name,
        module=call.module,
        source=call.source,
        phase=call.phase,
        calls=len(group),
        seconds=call.seconds,
        self_seconds=call.self_seconds,
        used_bytes=call.used_bytes,
        self_used_bytes=call.self_used_bytes,
        acquired_bytes=call.acquired_bytes,
        self_acquired_bytes=call.self_acquired_bytes,
        at_peak_bytes=call.at_peak_bytes,
        self_at_peak_bytes=call.self_at_peak_bytes,
    )


def _sum(group: list[Call]) -> Call:
    first = group[0]
    total = Call(
        first.kind, first.name, first.module, first.source, first.phase, first.depth, None, 0, 0
    )
    for call in group:
        total.seconds += call.seconds
        total.self_seconds += call.self_seconds
        total.used_bytes += call.used_bytes
        total.self_used_bytes += call.self_used_bytes
        total.acquired_bytes += call.acquired_bytes
        total.self_acquired_bytes += call.self_acquired_bytes
        total.at_peak_bytes += call.at_peak_bytes
        total.self_at_peak_bytes += call.self_at_peak_bytes
    return total
