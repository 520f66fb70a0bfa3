"""Put dry runs' costs together, by a schedule, into a step's time and each stage's peak."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from gradcost.engine.techniques.pipeline.predict.dry_run import Kind, OptimizerCost, PartCost
from gradcost.engine.techniques.pipeline.predict.meters import Stretch
from gradcost.engine.techniques.pipeline.predict.timing import Costs, simulate
from gradcost.engine.techniques.pipeline.schedule import Action, Tick, Transfer
from gradcost.profile import Lap, Link, Task

_MOST_MORE_WORK = 1.1


@dataclass(frozen=True, kw_only=True)
class Forecast:
    ticks: list[list[Tick]]
    # Of each micro-batch, and the costs of each part.
    kinds: Sequence[Kind]
    parts: Sequence[dict[Kind, PartCost]]
    optimizers: Sequence[OptimizerCost]
    tied_bytes: Counter[tuple[int, ...]]
    receives_early: bool

    @property
    def microbatch_seconds(self) -> float:
        return microbatch_seconds(simulate(self.ticks, Costs(seconds=self._seconds))[1])

    def timeline(self, link: Link | None, pace: float = 1.0) -> tuple[float, list[Lap]]:
        """Each task takes `pace` times as long as it did in the dry_run."""

        def seconds(task: Task, part: int, microbatch: int) -> float | None:
            own = self._seconds(task, part, microbatch)
            return own and own * pace

        costs = Costs(
            seconds=seconds,
            transfer_bytes=self.transfer_bytes,
            link=link,
            receives_early=self.receives_early,
            tied_bytes=self.tied_bytes,
            optimizer_seconds=[optimizer.seconds for optimizer in self.optimizers],
        )
        return simulate(self.ticks, costs)

    def transfer_bytes(self, transfer: Transfer) -> int:
        maker, taker = transfer
        if maker.work == "forward":
            return self._cost(maker).sent_bytes.get(taker.part, 0)
        return self._cost(taker).returned_bytes.get(maker.part, 0)

    def growth_bytes(self, stage: int) -> int:
        """The most that the stage holds beyond its weights, its buffers and the batch."""
        live = peak = sending = 0
        done: set[tuple[Stretch, int]] = set()
        for tick in self.ticks[stage]:
            taken = [t for t in tick.transfers if t.taker.part % len(self.ticks) == stage]
            early = [t for t in taken if self.receives_early and t.maker != tick.action]
            live += sum(map(self.transfer_bytes, early))
            sent = 0
            if (action := tick.action) is not None:
                cost = self._cost(action)
                for stretch in _stretches(action):
                    is_first = (stretch, action.part) not in done
                    done.add((stretch, action.part))
                    if growth := (cost.first_growth if is_first else cost.growth).get(stretch):
                        peak = max(peak, live + growth.peak_bytes)
                        live += growth.net_bytes
                sent = _sent_bytes(cost, action)
            live += sum(self.transfer_bytes(t) for t in taken if t not in early)
            peak = max(peak, live)
            if action is not None:
                live, sending = live - sending, sent
        optimizer = self.optimizers[stage]
        return optimizer.state_bytes + max(peak, live - sending + optimizer.peak_bytes)

    def _cost(self, action: Action) -> PartCost:
        return self.parts[action.part][self.kinds[action.microbatch]]

    def _seconds(self, task: Task, part: int, microbatch: int) -> float | None:
        return self.parts[part][self.kinds[microbatch]].seconds.get(task)


def microbatch_seconds(laps: Sequence[Lap]) -> float:
    """The work of one micro-batch in the whole model."""
    samples = defaultdict(list)
    for lap in laps:
        if lap.part is not None:
            samples[lap.task, lap.part].append(lap.end_seconds - lap.start_seconds)
    return sum(map(fmean, samples.values()))


def pace_of(forecast: Forecast, of_real_cuts: Forecast | None, real: Sequence[Lap]) -> float:
    """A dry run is brief and has the machine alone, so the real stages set the pace.

    Other cuts change the work a little. Beyond that, the machine's speed changed in between.
    """
    real_seconds = microbatch_seconds(real)
    for_equal_work = real_seconds / forecast.microbatch_seconds
    pace = real_seconds / (of_real_cuts or forecast).microbatch_seconds
    return min(max(pace, for_equal_work / _MOST_MORE_WORK), for_equal_work * _MOST_MORE_WORK)


def _stretches(action: Action) -> tuple[Stretch, ...]:
    return ("recompute", "backward") if action.work == "backward" else (action.work,)


def _sent_bytes(cost: PartCost, action: Action) -> int:
    """What is freed once the action's messages have gone."""
    if action.work == "weights":
        return 0
    return -cost.growth["forward sent" if action.work == "forward" else "backward sent"].net_bytes
