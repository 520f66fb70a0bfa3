"""Measure the bytes and the seconds of each stretch of a piece of work, by running it."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import accumulate
from typing import Any, Literal, NamedTuple

import torch

from gradcost.engine.measure.recorder.allocations import Allocations, Change
from gradcost.engine.measure.recorder.devices import Device
from gradcost.profile import Task

# After a task, the freeing of what it sent.
Stretch = Task | Literal["forward sent", "backward sent"]
# The work is given one of these, and puts it around each of its stretches.
During = Callable[[Stretch], AbstractContextManager[object]]

_MOST_ROUNDS = 5
_ENOUGH_SECONDS = 2.0


class Growth(NamedTuple):
    """Of the live bytes over a stretch: at most, and at its end."""

    peak_bytes: int
    net_bytes: int


def growths(device: torch.device, run: Callable[[During], None]) -> list[dict[Stretch, Growth]]:
    """In a first run, and in a second."""
    allocations: Allocations[tuple[int, Stretch] | None] = Allocations(device)

    @contextmanager
    def during(number: int, stretch: Stretch) -> Iterator[None]:
        allocations.mark((number, stretch))
        yield
        allocations.mark(None)

    with allocations.watched():
        for number in (0, 1):
            run(partial(during, number))
    changes: list[dict[Stretch, list[int]]] = [{}, {}]
    current: list[int] = []
    for event in allocations.events:
        if isinstance(event, Change):
            current.append(event.bytes)
        else:
            current = [] if event is None else changes[event[0]].setdefault(event[1], [])
    return [
        {key: Growth(max(accumulate(sizes, initial=0)), sum(sizes)) for key, sizes in own.items()}
        for own in changes
    ]


def typical_seconds(device: Device, run: Callable[[During], None], shares: int) -> dict[Any, float]:
    """The medians over as many rounds as fit in one of so many shares of the time allowed."""
    samples: dict[Stretch, list[float]] = defaultdict(list)

    @contextmanager
    def during(stretch: Stretch) -> Iterator[None]:
        device.synchronize()
        start = time.perf_counter()
        yield
        device.synchronize()
        samples[stretch].append(time.perf_counter() - start)

    deadline = time.perf_counter() + _ENOUGH_SECONDS / shares
    for _ in range(_MOST_ROUNDS):
        run(during)
        if time.perf_counter() > deadline:
            break
    return {stretch: statistics.median_low(times) for stretch, times in samples.items()}
