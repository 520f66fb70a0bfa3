"""Note when each task of a stage runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from gradcost.engine.ops import estimating
from gradcost.profile import Lap, Task


class Stopwatch:
    """For one step. On a GPU it reads events, because waiting after each task would slow it."""

    def __init__(self, stage: int, device: torch.device) -> None:
        self._stage, self._device = stage, device
        self._laps: list[tuple[Task, int | None, int | None, Any, Any]] = []
        self._start = estimating.clock()
        self._origin = self._now()

    @contextmanager
    def lap(self, task: Task, part: int | None, microbatch: int | None) -> Iterator[None]:
        start = self._now()
        yield
        self._laps.append((task, part, microbatch, start, self._now()))

    def stop(self) -> tuple[float, float, list[Lap]]:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        end = estimating.clock()
        laps = [
            Lap(
                stage=self._stage,
                task=task,
                part=part,
                microbatch=microbatch,
                start_seconds=self._seconds(first),
                end_seconds=self._seconds(last),
            )
            for task, part, microbatch, first, last in self._laps
        ]
        return self._start, end, laps

    def _now(self) -> Any:
        if self._device.type != "cuda":
            return estimating.clock()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _seconds(self, moment: Any) -> float:
        is_event = self._device.type == "cuda"
        return float(self._start + self._origin.elapsed_time(moment) / 1000 if is_event else moment)
