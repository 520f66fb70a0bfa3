"""Which waiting job a worker starts next, and on which of its devices.

The highest priority goes first. Among equals, it is the turn of the owner whom this worker served
longest ago on that kind of device, and of their oldest job. A job whose turn has come keeps the
devices that it could use from all jobs behind it, so one that needs several is not starved.
"""

from collections.abc import Collection, Sequence
from itertools import count
from typing import NamedTuple

from gradcost.schema.job import Worker
from gradcost.service.placement import DeviceKind
from gradcost.service.store.lanes import Head
from gradcost.service.store.queue import MAX_LOST_LEASES


class Choice(NamedTuple):
    head: Head
    kind: DeviceKind
    devices: list[str]
    # Its devices, and those that stay idle while it runs.
    held: list[str]


class Turns:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._clock = count(1)
        self._served: dict[tuple[DeviceKind, str | None], int] = {}

    def choose(
        self, heads: Sequence[Head], alive: Sequence[Worker], free: Collection[str]
    ) -> Choice | None:
        worker, left = self._worker, set(free)
        workers = [worker, *(other for other in alive if other.id != worker.id)]
        placed = [(head, place) for head in heads if (place := head.demand.place(workers))]
        placed.sort(key=lambda pair: self._rank(pair[0], pair[1].kind))
        for head, (kind, needed) in placed:
            suitable = head.demand.devices_of(worker, kind)
            if len(suitable) < needed:
                continue
            devices = [device for device in suitable if device in left][:needed]
            # One of the jobs that a worker died with may be the cause. The last try tells which.
            runs_alone = head.lost_leases >= MAX_LOST_LEASES - 1
            held = worker.devices if runs_alone else devices
            if len(devices) == needed and left.issuperset(held):
                return Choice(head, kind, devices, held)
            left -= set(worker.devices if runs_alone else suitable)
        return None

    def served(self, choice: Choice) -> None:
        self._served[choice.kind, choice.head.owner] = next(self._clock)

    def _rank(self, head: Head, kind: DeviceKind) -> tuple[int, int, int]:
        return -head.priority, self._served.get((kind, head.owner), 0), head.number
