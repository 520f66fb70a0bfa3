"""Play a step through on a clock, with the waits that the real transport has."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from gradcost.engine.techniques.pipeline.schedule import Action, Tick, Transfer
from gradcost.profile import Lap, Link, Task

# The seconds of a task on a part and a micro-batch, or None if there is no such task.
Seconds = Callable[[Task, int, int], float | None]


@dataclass(frozen=True, kw_only=True)
class Costs:
    seconds: Seconds
    transfer_bytes: Callable[[Transfer], int] = lambda _: 0
    # Without one, transfers take no time.
    link: Link | None = None
    # gloo posts a receive before a tick's work, and NCCL after it.
    receives_early: bool = True
    # For each group of stages with tied weights, the bytes that travel in turn to sum them.
    tied_bytes: Mapping[tuple[int, ...], int] = field(default_factory=dict)
    optimizer_seconds: Sequence[float] | None = None


def simulate(ticks: list[list[Tick]], costs: Costs) -> tuple[float, list[Lap]]:
    """The step's seconds, and when each piece of work runs."""
    play = _Play(len(ticks), costs)
    waiting = deque(play.stage(stage, own) for stage, own in enumerate(ticks))
    while waiting:
        if next(stage := waiting.popleft(), None):
            waiting.append(stage)
    clocks = play.clocks
    for group, size in sorted(costs.tied_bytes.items()):
        end = max(clocks[index] for index in group) + play.travel(size)
        for index in group:
            clocks[index] = end
    for index, seconds in enumerate(costs.optimizer_seconds or ()):
        if seconds:
            play.work(index, "optimizer", None, None, seconds)
    return max(clocks), sorted(play.laps, key=lambda lap: (lap.stage, lap.start_seconds))


class _Play:
    def __init__(self, stages: int, costs: Costs) -> None:
        self.clocks = [0.0] * stages
        self.laps: list[Lap] = []
        self._costs = costs
        # When each end of a transfer posted it.
        self._posted: dict[Transfer, dict[int, float]] = {}

    def stage(self, stage: int, ticks: list[Tick]) -> Iterator[bool]:
        """Yields whenever it waits for a stage that has not been played that far."""
        incoming: dict[Action, list[Transfer]] = {}
        sending: list[Transfer] = []
        for tick in ticks:
            remote = [t for t in tick.transfers if self._home(t.maker) != self._home(t.taker)]
            sends = [t for t in remote if self._home(t.maker) == stage]
            receives = [t for t in remote if t not in sends]
            self._post(stage, receives if self._costs.receives_early else [])
            if (action := tick.action) is not None:
                if action.work == "backward":
                    self._task(stage, "recompute", action)
                yield from self._wait(stage, incoming.pop(action, []))
                self._task(stage, action.work, action)
            self._post(stage, sends if self._costs.receives_early else remote)
            for transfer in receives:
                incoming.setdefault(transfer.taker, []).append(transfer)
            if action is not None:
                yield from self._wait(stage, sending)
                sending = sends
        yield from self._wait(stage, sending)

    def travel(self, size: int) -> float:
        link = self._costs.link
        return link.latency_seconds + size / link.bytes_per_second if link and size else 0.0

    def work(
        self, stage: int, task: Task, part: int | None, microbatch: int | None, seconds: float
    ) -> None:
        start = self.clocks[stage]
        self.clocks[stage] = end = start + seconds
        self.laps.append(
            Lap(
                stage=stage,
                task=task,
                part=part,
                microbatch=microbatch,
                start_seconds=start,
                end_seconds=end,
            )
        )

    def _task(self, stage: int, task: Task, action: Action) -> None:
        if (seconds := self._costs.seconds(task, action.part, action.microbatch)) is not None:
            self.work(stage, task, action.part, action.microbatch, seconds)

    def _home(self, action: Action) -> int:
        return action.part % len(self.clocks)

    def _post(self, stage: int, transfers: list[Transfer]) -> None:
        for transfer in transfers:
            self._posted.setdefault(transfer, {})[stage] = self.clocks[stage]

    def _wait(self, stage: int, transfers: list[Transfer]) -> Iterator[bool]:
        for transfer in transfers:
            while len(self._posted[transfer]) < 2:
                yield True
            start = max(self._posted[transfer].values())
            arrival = start + self.travel(self._costs.transfer_bytes(transfer))
            self.clocks[stage] = max(self.clocks[stage], arrival)


def busy_seconds(laps: Sequence[Lap], stage: int) -> float:
    return sum(lap.end_seconds - lap.start_seconds for lap in laps if lap.stage == stage)


def bubble(busy: Sequence[float], step_seconds: float) -> float:
    """The share of all the devices' time in which they do no work."""
    return max(0.0, 1 - sum(busy) / (len(busy) * step_seconds))
