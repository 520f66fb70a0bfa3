"""The fastest plan that is found within a budget, and the lowest peak that is found at all."""

from functools import cached_property
from math import isfinite

from gradcost.engine.techniques.checkpoint.planner.graph import MODULE_TOLLS
from gradcost.engine.techniques.checkpoint.planner.layout import Layout
from gradcost.engine.techniques.checkpoint.planner.nested import Nested
from gradcost.engine.techniques.checkpoint.planner.refine import refine
from gradcost.engine.techniques.checkpoint.planner.repeats import Repeats
from gradcost.engine.techniques.checkpoint.planner.segments import Segments
from gradcost.engine.techniques.checkpoint.planner.simulate import KEEP, Outcome, simulate

# The last few bytes would cost time that grows with the square of the model's depth.
MOST_EXTRA_FORWARDS = 10
_SEEDS = 6
# Beyond so many ops, the search tries fewer plans.
_MANY_OPS = 1000
# If repeated blocks are then this much of the step, their plan is the only one that is tried.
_MOSTLY = 0.8


class Search:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.plain = simulate(layout, [KEEP] * len(layout.graph.nodes))
        self._segments = Segments(layout)
        self._most_seconds = MOST_EXTRA_FORWARDS * layout.graph.forward_seconds
        self._is_large = len(layout.graph.nodes) > _MANY_OPS

    @property
    def frugal(self) -> Outcome:
        """About as low as `once`, and found sooner."""
        return self._segments.lowest(is_rough=True) if self._is_large else self.once

    @cached_property
    def once(self) -> Outcome:
        """The lowest peak with at most one extra forward pass."""
        return min(self.plain, self._segments.lowest(), key=_by_peak)

    @cached_property
    def lowest(self) -> Outcome:
        plan = min([self.once, *self._ladder], key=_by_peak)
        return self._refined([plan], plan.peak_bytes)

    def within(self, budget_bytes: int) -> Outcome | None:
        """Plans with room to spare are seeds too: their room may be put to better use."""
        if self.plain.peak_bytes <= budget_bytes:
            return self.plain
        repeats, plans = self._repeats, []
        if repeats.repeated_ops and (plan := repeats.within(budget_bytes, self.plain)):
            plans.append(refine(self.layout, plan, budget_bytes, by_area=False))
            is_mostly = repeats.repeated_ops >= _MOSTLY * len(self.layout.graph.nodes)
            if self._is_large and is_mostly:
                return plans[0]
        plans += filter(None, [self._from_seeds(budget_bytes)])
        return min(plans, key=self._with_tolls, default=None)

    @cached_property
    def _repeats(self) -> Repeats:
        return Repeats(self.layout)

    def _with_tolls(self, plan: Outcome) -> float:
        graph = self.layout.graph
        taped = {graph.nodes[run.node].module for run in plan.runs[len(graph.nodes) :]}
        followed = sum(node.module in taped for node in graph.nodes) + MODULE_TOLLS * len(taped)
        return plan.recompute_seconds + followed * graph.toll_seconds

    def _from_seeds(self, budget_bytes: int) -> Outcome | None:
        once_bytes = self.once.peak_bytes
        seeds = [self.once, *self._nested_seeds(budget_bytes)]
        if once_bytes <= budget_bytes:
            spare_bytes = budget_bytes - once_bytes
            shares = [1] if self._is_large else [step / _SEEDS for step in range(_SEEDS + 1)]
            seeds += self._segments.plans(once_bytes + spare_bytes * share for share in shares)
        else:
            fitting = [plan for plan in self._ladder if plan.peak_bytes <= budget_bytes]
            seeds += sorted(fitting, key=_by_time)[:_SEEDS]
        seeds = [plan for plan in seeds if plan.peak_bytes <= budget_bytes]
        return self._refined(seeds, budget_bytes) if seeds else None

    @cached_property
    def _ladder(self) -> list[Outcome]:
        """Plans for budgets below that of one extra forward pass, most of them near the least."""
        nested = Nested(self.layout, self.once.peak_bytes)
        levels = self._distinct_levels(nested)
        chosen = {*levels[:12], *levels[:: len(levels) // 12 + 1]}
        return self._affordable([nested.plan(level) for level in sorted(chosen)])

    def _nested_seeds(self, budget_bytes: int) -> list[Outcome]:
        nested = Nested(self.layout, budget_bytes)
        levels = self._distinct_levels(nested)[::-1]
        return self._affordable([nested.plan(levels[k]) for k in (0, 1, 3, 7) if k < len(levels)])

    def _distinct_levels(self, nested: Nested) -> list[int]:
        """The lowest level for each time that can be afforded."""
        most_seconds = self._most_seconds + self.layout.graph.forward_seconds
        lowest = {
            seconds: level
            for level, seconds in reversed(list(enumerate(nested.seconds())))
            if isfinite(seconds) and seconds <= most_seconds
        }
        return sorted(lowest.values())

    def _affordable(self, plans: list[Outcome]) -> list[Outcome]:
        return [plan for plan in plans if plan.recompute_seconds <= self._most_seconds]

    def _refined(self, seeds: list[Outcome], budget_bytes: int) -> Outcome:
        if self._is_large:
            # The best plan nearly always comes from one of these two.
            seeds = [min(seeds, key=_by_peak), min(seeds, key=_by_time)]
        distinct = {tuple(plan.drops): plan for plan in seeds}.values()
        plans = [
            refine(self.layout, plan, budget_bytes, by_area)
            for plan in distinct
            for by_area in ([False] if self._is_large else [False, True])
        ]
        return min(plans, key=_by_time)


def _by_peak(plan: Outcome) -> tuple[int, float]:
    return plan.peak_bytes, plan.recompute_seconds


def _by_time(plan: Outcome) -> tuple[float, int]:
    return plan.recompute_seconds, plan.peak_bytes
