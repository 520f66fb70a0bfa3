"""What each stage does in a step, and in which order.

The order of a stage's work comes from `torch.distributed.pipelining`. When to send and receive
does not: its stages keep a buffer for every micro-batch, and its waits are safe only between
neighbours. Here the work is laid out in ticks, as if all of it took equally long, and both ends of
a transfer post it in the tick in which it is made. Every stage then meets its transfers in one
global order, so none can deadlock, and few buffers are alive at once.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from gradcost.engine.techniques.pipeline.private import order_of_work
from gradcost.spec.techniques.pipeline import Schedule

# Under zero-bubble, `backward` gives only the inputs' gradients, and `weights` the rest.
Work = Literal["forward", "backward", "weights"]

_WORK: dict[str, Work] = {"F": "forward", "B": "backward", "I": "backward", "W": "weights"}
_CLASSES = {
    "gpipe": "ScheduleGPipe",
    "1f1b": "Schedule1F1B",
    "interleaved": "ScheduleInterleaved1F1B",
    "zero-bubble": "ScheduleInterleavedZeroBubble",
}


class Action(NamedTuple):
    work: Work
    part: int
    microbatch: int


class Transfer(NamedTuple):
    """Values on their way forward, or their gradients on the way back."""

    maker: Action
    taker: Action


@dataclass(frozen=True)
class Tick:
    """One stage's share of a tick. Part `p` is on stage `p % stages`."""

    action: Action | None
    # Those that the stage makes or will take, in the order in which every stage posts them.
    transfers: list[Transfer]


def orders(schedule: Schedule, stages: int, microbatches: int) -> list[list[Action]]:
    theirs = order_of_work(
        _CLASSES[schedule], stages, 2 if schedule == "interleaved" else 1, microbatches
    )
    table = [list(_numbered(theirs[stage])) for stage in range(stages)]
    if schedule == "gpipe":
        # Backward takes the last micro-batch first, so that `except_last` frees it at once.
        return [row[:microbatches] + row[microbatches:][::-1] for row in table]
    return table


def _numbered(row: list[Any]) -> Iterator[Action]:
    """Each kind of work takes the micro-batches in turn. torch's 1F1B table miscounts them."""
    done: Counter[tuple[Work, int]] = Counter()
    for entry in filter(None, row):
        if work := _WORK.get(entry.computation_type.value):
            yield Action(work, entry.stage_index, done[work, entry.stage_index])
            done[work, entry.stage_index] += 1


def forward_only(table: list[list[Action]]) -> list[list[Action]]:
    return [[action for action in row if action.work == "forward"] for row in table]


def in_flight(table: list[list[Action]]) -> list[int]:
    """For each part, the most micro-batches whose activations it holds at once."""
    held: Counter[int] = Counter()
    most: Counter[int] = Counter()
    for row in table:
        last = "weights" if any(action.work == "weights" for action in row) else "backward"
        for work, part, _ in row:
            held[part] += (work == "forward") - (work == last)
            most[part] = max(most[part], held[part])
    return [most[part] for part in range(len(most))]


def ticks(table: list[list[Action]], routes: Collection[tuple[int, int]]) -> list[list[Tick]]:
    """By stage. A route is a part that makes values, and a later one that reads them."""
    stages = len(table)
    last = max(action.part for row in table for action in row)
    waiting = [deque(row) for row in table]
    done: set[Action] = set()
    result: list[list[Tick]] = [[] for _ in table]
    while any(waiting):
        now = [row.popleft() if row and _is_ready(row[0], done, last) else None for row in waiting]
        assert any(now), "The schedule waits for itself."
        done.update(filter(None, now))
        transfers = defaultdict(list)
        for transfer in (t for action in now if action for t in _made_by(action, routes)):
            for stage in {action.part % stages for action in transfer}:
                transfers[stage].append(transfer)
        for stage, action in enumerate(now):
            if action or transfers[stage]:
                result[stage].append(Tick(action, transfers[stage]))
    return result


def _is_ready(action: Action, done: set[Action], last: int) -> bool:
    if action.work == "forward":
        return action.part == 0 or action._replace(part=action.part - 1) in done
    is_free = action.work == "weights" or action.part == last
    return is_free or action._replace(part=action.part + 1) in done


def _made_by(action: Action, routes: Collection[tuple[int, int]]) -> Iterator[Transfer]:
    for origin, reader in sorted(routes):
        if action.work == "forward" and origin == action.part:
            yield Transfer(action, action._replace(part=reader))
        elif action.work == "backward" and reader == action.part:
            yield Transfer(action, action._replace(part=origin))
