"""Say where a recording's wall time went."""

from itertools import groupby
from typing import get_args

from gradcost.engine.measure.recorder import private
from gradcost.engine.measure.recorder.calls import Call
from gradcost.profile import Activity

# Where two overlap, the earlier counts. A collective that runs beside an op delays nothing.
_ORDER: tuple[Activity, ...] = ("compile", "data", "communication", "compute")
_WAITING = len(_ORDER)


def wall_seconds(
    calls: list[Call], collectives_ns: list[tuple[int, int]], whole_ns: int
) -> dict[Activity, float]:
    """`python` is the time in which nothing else ran."""
    spans = [(c.start_ns, c.end_ns, rank) for c in calls if (rank := _rank(c)) is not None]
    spans += [(start, end, _WAITING) for start, end in collectives_ns]
    edges = sorted(
        (min(max(time, 0), whole_ns), rank, change)
        for start, end, rank in spans
        if end > start
        for time, change in ((start, 1), (end, -1))
    )
    activities: tuple[Activity, ...] = (*_ORDER, "communication", "python")
    totals = dict.fromkeys(get_args(Activity), 0)
    running, since = [0] * (_WAITING + 1) + [1], 0
    for time, changes in groupby([*edges, (whole_ns, 0, 0)], key=lambda edge: edge[0]):
        first = next(rank for rank, count in enumerate(running) if count)
        totals[activities[first]] += time - since
        since = time
        for _, rank, change in changes:
            running[rank] += change
    return {activity: total / 1e9 for activity, total in totals.items()}


def compile_seconds(calls: list[Call]) -> float:
    compiling = [call for call in calls if call.name.endswith(private.COMPILING_SUFFIX)]
    return wall_seconds(compiling, [], max((c.end_ns for c in compiling), default=0))["compile"]


def _rank(call: Call) -> int | None:
    parent = call.parent
    if call.name.endswith(private.COMPILING_SUFFIX):
        return 0
    if call.phase in ("data", "communication"):
        return None if parent and parent.phase == call.phase else _ORDER.index(call.phase)
    is_inner = parent is not None and parent.kind in ("op", "autograd")
    return _ORDER.index("compute") if call.kind in ("op", "autograd") and not is_inner else None
