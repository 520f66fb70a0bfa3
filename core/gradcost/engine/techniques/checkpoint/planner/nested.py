"""Plans that recompute more than once, by dynamic programming over stages.

To run backward through stages i to j with the cut at i in hand, either keep all of stage i and go
on, or run to some cut k, finish k to j with less memory, and then do i to k. On a chain this is
Revolve (Griewank and Walther 2000), here for stages of any size (Beaumont et al. 2019,
arXiv:1911.13214). One table serves every budget up to the one that it was made for.
"""

from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from math import inf

import torch

from gradcost.engine.ops import estimating
from gradcost.engine.techniques.checkpoint.planner.layout import Layout
from gradcost.engine.techniques.checkpoint.planner.simulate import KEEP, Outcome, simulate

# The table has stages² × levels entries, and takes stages³ × levels steps to fill.
_MOST_STAGES = 128
_LEVELS = 160


@dataclass(kw_only=True)
class _Stage:
    start: int
    stop: int
    # What must stay if the stage is never to run again.
    kept_bytes: int
    # The most that running it holds, if that is kept.
    keeping_bytes: int
    # Backward through it when its values are made once, and when each is made anew for each use.
    backward_bytes: int
    inner_seconds: float
    inner_work_bytes: int
    thrifty_bytes: int
    thrifty_seconds: float
    # By a later stage: the bytes made from here on that cross its start, and the most that
    # running up to it holds.
    cut_bytes: list[int]
    run_bytes: list[int]


class Nested:
    @estimating.suspended()
    def __init__(self, layout: Layout, budget_bytes: int) -> None:
        self._layout = layout
        self._bounds = bounds = _bounds(layout)
        self._stages = [_stage(layout, bounds, index) for index in range(len(bounds) - 1)]
        # A whole number of units makes the commonest cut, so that an even chain is solved exactly.
        cuts = Counter(s.cut_bytes[i + 1] for i, s in enumerate(self._stages[:-1]))
        usual = max(cuts, key=lambda size: cuts[size] * size, default=0) or budget_bytes
        parts = usual * _LEVELS / max(budget_bytes, 1)
        self._unit = max(usual / int(parts) if parts >= 1 else usual * (int(1 / parts) + 1), 1)
        count = int(budget_bytes / self._unit) + 1
        # The last level is the budget itself.
        self.levels_bytes = [budget_bytes - round(self._unit * k) for k in reversed(range(count))]
        self._levels = torch.tensor(self.levels_bytes, device="cpu")
        self._seconds = self._fill()

    @estimating.suspended()
    def seconds(self) -> list[float]:
        """By level, the time of the best plan, or infinity."""
        return self._seconds[0, -1].tolist()

    @estimating.suspended()
    def plan(self, level: int) -> Outcome:
        horizons = [-1] * len(self._layout.graph.nodes)
        tasks = [(0, len(self._stages), level)]
        while tasks:
            tasks += self._decide(*tasks.pop(), horizons)
        return simulate(self._layout, horizons)

    def _units(self, size: int) -> int:
        return round(size / self._unit)

    def _between(self, first: int, stop: int) -> float:
        before = self._layout.seconds_before
        return before[self._bounds[stop]] - before[self._bounds[first]]

    def _fill(self) -> torch.Tensor:
        count, levels = len(self._stages), len(self.levels_bytes)
        table = torch.full((count, count + 1, levels), inf, dtype=torch.float32, device="cpu")
        floors = [self._layout.floor_bytes[bound] for bound in self._bounds]
        # By the end of a range, and by level: what is left beside the gradients.
        room = self._levels - torch.tensor(floors, device="cpu")[:, None]

        def offer(row: torch.Tensor, k: int, size: int, cost: torch.Tensor, need: int) -> None:
            if (shift := self._units(size)) < levels:
                total = table[k, k + 1 :, : levels - shift] + cost[shift:]
                total.masked_fill_(room[k + 1 :, shift:] < need, inf)
                best = row[k + 1 :, shift:]
                torch.minimum(best, total, out=best)

        for i, stage in reversed(list(enumerate(self._stages))):
            row = table[i]
            row[i + 1][self._levels >= stage.thrifty_bytes] = stage.thrifty_seconds
            row[i + 1][self._levels >= self._once_bytes(stage)] = stage.inner_seconds
            if i + 1 < count:
                cost = torch.where(
                    self._levels >= stage.backward_bytes, self._between(i, i + 1), inf
                )
                offer(row, i + 1, stage.kept_bytes, cost.float(), stage.keeping_bytes)
            for k in range(i + 1, count):
                offer(row, k, stage.cut_bytes[k], row[k] + self._between(i, k), stage.run_bytes[k])
        return table

    def _once_bytes(self, stage: _Stage) -> int:
        replay_bytes = self._layout.floor_bytes[stage.stop] + stage.inner_work_bytes
        return max(stage.backward_bytes, replay_bytes)

    def _decide(
        self, i: int, j: int, level: int, horizons: list[int]
    ) -> list[tuple[int, int, int]]:
        """Find again the choice that gave an entry and note it. Returns the ranges left."""
        layout, stage, table = self._layout, self._stages[i], self._seconds
        graph, available = layout.graph, self.levels_bytes[level]
        horizon = KEEP if j == len(self._stages) else self._bounds[j] - 1
        nodes = range(stage.start, min(stage.stop, len(graph.nodes)))
        if j == i + 1:
            for index in nodes:
                uses = (layout.first_save.get(value, -1) for value in graph.nodes[index].outputs)
                thrifty = available < self._once_bytes(stage)
                horizons[index] = max(
                    horizons[index], max(uses, default=-1) if thrifty else horizon
                )
            return []
        room = available - layout.floor_bytes[self._bounds[j]]
        options = []
        lower = level - self._units(stage.kept_bytes)
        if lower >= 0 and available >= stage.backward_bytes and room >= stage.keeping_bytes:
            options.append((self._between(i, i + 1) + table[i + 1, j, lower].item(), 0, lower))
        for k in range(i + 1, j):
            lower = level - self._units(stage.cut_bytes[k])
            if lower >= 0 and room >= stage.run_bytes[k]:
                rest = table[k, j, lower].item() + table[i, k, level].item()
                options.append((self._between(i, k) + rest, k, lower))
        _, k, lower = min(options)
        if k == 0:
            for index in nodes:
                horizons[index] = max(horizons[index], horizon)
            return [(i + 1, j, lower)]
        cut = self._bounds[k]
        for index in range(stage.start, cut):
            if any(layout.last_use[value] >= cut for value in graph.nodes[index].outputs):
                horizons[index] = max(horizons[index], horizon)
        return [(k, j, lower), (i, k, level)]


def _bounds(layout: Layout) -> list[int]:
    """Where stages start, and the end. Too many are thinned out, the dearest cuts first."""
    cut_bytes = layout.crossing_bytes(layout.crossing)
    nodes = layout.graph.nodes
    # No cut comes between two writes to one storage: the first value cannot be kept by itself.
    bounds = [
        index + 1
        for index, node in enumerate(nodes)
        if layout.needed[index] and not (index + 1 < len(nodes) and nodes[index + 1].replaces)
    ]
    width = 1
    chosen = bounds
    while len(chosen) >= _MOST_STAGES:
        # Each cut is the cheapest within `width` of it on one side.
        width += 1 + width // 8
        chosen, place = [], 0
        while place < len(bounds):
            window = range(place + width // 2, min(place + width + width // 2, len(bounds)))
            if not window:
                break
            place = min(window, key=lambda at: (cut_bytes[bounds[at]], -at))
            chosen.append(bounds[place])
    return [0, *chosen, layout.end]


def _stage(layout: Layout, bounds: list[int], index: int) -> _Stage:
    graph, start, stop = layout.graph, bounds[index], bounds[index + 1]
    later = [value for value in layout.crossing if graph.makers[value] >= start]
    own = [value for value in later if graph.makers[value] < stop]
    crossing = layout.crossing_bytes(later)
    held = [crossing[p] + layout.work_bytes(p) for p in range(layout.end)]
    run_bytes = [0] * (index + 1)
    for first, last in pairwise(bounds[index:]):
        run_bytes.append(max(run_bytes[-1], *held[first:last]))
    saved = [value for value in own if layout.first_save.get(value, stop) < stop]
    asked = sorted({layout.first_save[value] for value in saved})
    last_asked = max((graph.makers[value] + 1 for value in saved), default=start)
    in_use = dict.fromkeys(range(start, stop), 0)
    for value in saved:
        in_use[layout.first_save[value]] += graph.sizes[value]
    backward_bytes = thrifty_bytes = inner_work_bytes = total = 0
    for position, size in in_use.items():
        if position < last_asked:
            inner_work_bytes = max(inner_work_bytes, total + held[position])
            thrifty_bytes = max(thrifty_bytes, layout.floor_bytes[position + 1] + held[position])
        total += size
        backward_bytes = max(backward_bytes, layout.base_bytes[position] + total)
        thrifty_bytes = max(thrifty_bytes, layout.base_bytes[position] + crossing[position])
    kept = (value for value in own if value in layout.first_save or layout.last_use[value] >= stop)
    kept_bytes = sum(graph.sizes[value] for value in kept)
    before = layout.seconds_before
    return _Stage(
        start=start,
        stop=stop,
        kept_bytes=kept_bytes,
        keeping_bytes=kept_bytes + max(0, run_bytes[index + 1] - crossing[stop]),
        backward_bytes=backward_bytes,
        inner_seconds=before[last_asked] - before[start],
        inner_work_bytes=inner_work_bytes,
        thrifty_bytes=thrifty_bytes,
        thrifty_seconds=sum(before[position] - before[start] for position in asked),
        cut_bytes=[crossing[bound] for bound in bounds],
        run_bytes=run_bytes,
    )
