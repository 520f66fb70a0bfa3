"""Plans that recompute at most once: cut the forward pass into segments, and keep the cuts.

While backward is in a segment, it holds that segment's values and every cut before it. So segments
shrink towards the end, and not at a steady √n (Chen et al. 2016, arXiv:1604.06174).
"""

import heapq
from bisect import bisect_right
from collections.abc import Container, Iterable
from itertools import accumulate, takewhile

from gradcost.engine.techniques.checkpoint.planner.layout import Layout
from gradcost.engine.techniques.checkpoint.planner.simulate import KEEP, ONCE, Outcome, simulate

# The estimate below is close and not exact, so budgets a little above its least are tried too.
_SLACKS = (1.0, 1.02, 1.05, 1.1, 1.15, 1.2, 1.3, 1.5)


class Segments:
    def __init__(self, layout: Layout, allowed: Container[int] | None = None) -> None:
        self._layout = layout
        graph, end = layout.graph, layout.end
        self._allowed = range(end) if allowed is None else allowed
        made, in_use = [0] * (end + 1), [0] * (end + 1)
        for value, position in layout.first_save.items():
            made[graph.makers[value] + 1] += graph.sizes[value]
            in_use[position] += graph.sizes[value]
        # By position: the saved bytes made before it, and what the plain step holds while
        # backward is there or while the op before it runs again.
        self._saved_bytes = list(accumulate(made))
        unsaved = layout.crossing_bytes([v for v in layout.crossing if v not in layout.first_save])
        self._backward_bytes = [
            base + saved for base, saved in zip(layout.base_bytes, accumulate(in_use), strict=False)
        ]
        self._replay_bytes = [0] + [
            layout.floor_bytes[p + 2] + self._saved_bytes[p] + unsaved[p] + layout.work_bytes(p)
            for p in range(end - 1)
        ]

    def cuts_within(self, budget_bytes: int) -> list[int] | None:
        """The cuts that hold the fewest bytes. The last segment is as long as it can be."""
        # Each place at which the current segment may have begun, after the bytes held there.
        starts = [(0, 0)]
        earlier: dict[int, int] = {}
        crossing = _Crossing(self._layout)
        needs = _Maxima()
        for position in range(self._layout.end):
            needs.add(position, max(self._backward_bytes[position], self._replay_bytes[position]))
            while starts:
                held_bytes, start = starts[0]
                need = max(self._backward_bytes[start], needs.after(start))
                if held_bytes + need - self._saved_bytes[start] <= budget_bytes:
                    break
                heapq.heappop(starts)
            else:
                return None
            crossing.pass_over(position)
            if (cut := position + 1) in self._allowed:
                earlier[cut] = start
                heapq.heappush(starts, (held_bytes + crossing.bytes_since(start), cut))
        cuts = []
        while start:
            cuts.append(start)
            start = earlier[start]
        return cuts[::-1]

    def least_bytes(self, parts: int = 500) -> int:
        """To within one part in so many."""
        low, high = 0, max(*self._backward_bytes, *self._replay_bytes)
        while high - low > high // parts + 1:
            middle = (low + high) // 2
            low, high = (middle, high) if self.cuts_within(middle) is None else (low, middle)
        return high

    def plans(self, budgets_bytes: Iterable[float]) -> list[Outcome]:
        found = (self.cuts_within(int(budget)) for budget in budgets_bytes)
        distinct = dict.fromkeys(tuple(cuts) for cuts in found if cuts is not None)
        plans = []
        for cuts in distinct:
            plans.append(simulate(self._layout, self._horizons(cuts, keep_last=True)))
            # The last segment is kept beside what the model's code holds, which may be too much.
            if plans[-1].peaks_in_forward:
                plans.append(simulate(self._layout, self._horizons(cuts, keep_last=False)))
        return plans

    def lowest(self, is_rough: bool = False) -> Outcome:
        least_bytes = self.least_bytes(20) if is_rough else self.least_bytes()
        plans = self.plans(least_bytes * slack for slack in _SLACKS[: 1 if is_rough else None])
        return min(plans, key=lambda plan: (plan.peak_bytes, plan.recompute_seconds))

    def _horizons(self, cuts: tuple[int, ...], keep_last: bool) -> list[int]:
        layout, graph = self._layout, self._layout.graph
        last = max(cuts, default=0) if keep_last else len(graph.nodes)
        horizons = [ONCE] * last + [KEEP] * (len(graph.nodes) - last)
        marked = set(cuts)
        cuts_up_to = list(accumulate(position in marked for position in range(layout.end)))
        for value in layout.crossing:
            if cuts_up_to[layout.last_use[value]] > cuts_up_to[graph.makers[value]]:
                horizons[graph.makers[value]] = KEEP
        return horizons


class _Crossing:
    """The values that cross a position, as it moves on."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        # In order of making.
        self._values: dict[int, None] = {}
        self._start = self._bytes_since_start = 0

    def pass_over(self, position: int) -> None:
        layout, graph = self._layout, self._layout.graph
        for node in graph.nodes[position : position + 1]:
            for value in filter(layout.crosses, node.outputs):
                self._values[value] = None
                self._bytes_since_start += graph.sizes[value]
        for value in layout.last_used_at[position]:
            del self._values[value]
            if graph.makers[value] >= self._start:
                self._bytes_since_start -= graph.sizes[value]

    def bytes_since(self, start: int) -> int:
        """What also crossed the cut at `start`, as a long skip does, is held only once."""
        if start != self._start:
            graph = self._layout.graph
            since = takewhile(lambda value: graph.makers[value] >= start, reversed(self._values))
            self._start, self._bytes_since_start = start, sum(graph.sizes[v] for v in since)
        return self._bytes_since_start


class _Maxima:
    """The largest of the numbers after any position, in logarithmic time."""

    def __init__(self) -> None:
        self._positions: list[int] = []
        self._numbers: list[int] = []

    def add(self, position: int, number: int) -> None:
        while self._numbers and self._numbers[-1] <= number:
            self._positions.pop()
            self._numbers.pop()
        self._positions.append(position)
        self._numbers.append(number)

    def after(self, position: int) -> int:
        place = bisect_right(self._positions, position)
        return self._numbers[place] if place < len(self._numbers) else 0
