"""Predict a plan's bytes through the step, by counting references as the runtime's objects do.

A plan gives each node a *horizon*. Its outputs are kept once they are made for a backward node at
that position or below, and until then they are dropped again each time.
"""

import sys
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from gradcost.engine.techniques.checkpoint.planner.graph import Happening
from gradcost.engine.techniques.checkpoint.planner.layout import Layout

# Kept from the forward pass, and kept from the first recompute.
KEEP = sys.maxsize
ONCE = KEEP - 1
# Packing and unpacking bits takes a four-byte number for each of their bytes.
_PACKING = 4


class Run(NamedTuple):
    """A node runs at this moment, for a backward node at this position."""

    node: int
    moment: int
    position: int


@dataclass(frozen=True, kw_only=True)
class Outcome:
    horizons: list[int]
    # Live bytes at each moment.
    profile: list[int]
    peak_bytes: int
    peaks_in_forward: bool
    recompute_seconds: float
    runs: list[Run]
    # The moment that follows each event, forward and then backward.
    event_moments: list[int]
    # By node, how often its outputs are dropped.
    drops: list[int]
    # The values that are held when the forward pass ends.
    kept: list[int]


def simulate(layout: Layout, horizons: list[int]) -> Outcome:
    return _Simulation(layout, horizons).outcome()


def pruned(layout: Layout, plan: Outcome) -> Outcome:
    """Without the recipes that never run. Writing one takes longer than a small op does."""
    graph = layout.graph
    used = {run.node for run in plan.runs[len(graph.nodes) :]}
    used.update(graph.makers[value] for value in graph.saves)
    if all(index in used for index, drops in enumerate(plan.drops) if drops):
        return plan
    trial = simulate(layout, [h if i in used else KEEP for i, h in enumerate(plan.horizons)])
    is_as_good = trial.peak_bytes <= plan.peak_bytes and len(trial.runs) <= len(plan.runs)
    return trial if is_as_good else plan


class _Simulation:
    def __init__(self, layout: Layout, horizons: list[int]) -> None:
        self._layout, self._graph, self._horizons = layout, layout.graph, horizons
        graph = layout.graph
        # Who needs each value: the model's code, autograd's saves, and live recipes.
        self._holders = [1] * len(graph.sizes)
        for value in graph.saves:
            self._holders[value] += 1
        self._kept = [False] * len(graph.sizes)
        # By node, its outputs that are alive and dropped. Its recipe lives as long as one is.
        self._waiting = [0] * len(graph.nodes)
        self._drops = [0] * len(graph.nodes)
        self._order = [node.rank * len(graph.nodes) + i for i, node in enumerate(graph.nodes)]
        self._bytes = 0
        self._profile = [graph.opening_bytes]
        self._runs: list[Run] = []

    def outcome(self) -> Outcome:
        graph, sizes = self._graph, self._graph.sizes
        positions = [KEEP] * len(graph.forward) + self._layout.event_positions
        lent: dict[int, int] = {}
        moments: list[int] = []
        kept = []
        for event, position in zip(graph.forward + graph.backward, positions, strict=True):
            happening, subject, level_bytes, top_bytes = event
            if happening is Happening.RUN:
                self._run_forward(subject, level_bytes)
            elif happening is Happening.LET_GO:
                self._bytes -= 0 if self._kept[subject] else sizes[subject]
                self._release([subject])
            elif happening is Happening.RELEASE:
                self._bytes -= lent.pop(subject, 0)
                self._release([graph.saves[subject]])
            elif not self._kept[value := graph.saves[subject]]:
                self._bytes -= lent.pop(subject, 0)
                self._sweep(value, level_bytes, position)
                lent[subject] = 0 if self._kept[value] else sizes[value]
            moments.append(len(self._profile))
            self._profile.append(self._bytes + top_bytes)
            if len(moments) == len(graph.forward):
                kept = [value for value, is_kept in enumerate(self._kept) if is_kept]
        peak_bytes = max(self._profile)
        return Outcome(
            horizons=self._horizons,
            profile=self._profile,
            peak_bytes=peak_bytes,
            peaks_in_forward=peak_bytes in self._profile[: moments[len(graph.forward) - 1] + 1],
            recompute_seconds=sum(
                graph.nodes[r.node].seconds for r in self._runs[len(graph.nodes) :]
            ),
            runs=self._runs,
            event_moments=moments,
            drops=self._drops,
            kept=kept,
        )

    def _run_forward(self, index: int, level_bytes: int) -> None:
        node, sizes, kept = self._graph.nodes[index], self._graph.sizes, self._kept
        keeps = (
            self._horizons[index] == KEEP
            or node.is_pinned
            or not node.outputs
            or any(kept[old] for old in node.replaces.values())
        )
        if not keeps:
            self._waiting[index], self._drops[index] = len(node.outputs), 1
            self._bytes += node.packed_bytes
            for value in node.inputs:
                self._holders[value] += 1
        for old in node.replaces.values():
            # The storage goes on as the new value. Recipes that read the old one get a copy.
            self._bytes += sizes[old] if kept[old] else 0
            self._release([old])
        self._note(index, level_bytes + (0 if keeps else _PACKING * node.packed_bytes), KEEP)
        for value in node.outputs + node.side_outputs:
            kept[value] = keeps or value in node.side_outputs
            # An op in place may resize its storage.
            old_bytes = sizes[node.replaces[value]] if value in node.replaces else 0
            self._bytes += sizes[value] - old_bytes

    def _sweep(self, target: int, level_bytes: int, position: int) -> None:
        graph, kept = self._graph, self._kept
        uses = Counter([target])
        missing = [graph.makers[target]]
        found = set(missing)
        for index in missing:
            for value in graph.nodes[index].inputs:
                if not kept[value]:
                    uses[value] += 1
                    if (maker := graph.makers[value]) not in found:
                        found.add(maker)
                        missing.append(maker)
        for index in sorted(missing, key=self._order.__getitem__):
            self._run_again(index, uses, level_bytes, position)

    def _run_again(self, index: int, uses: Counter[int], level_bytes: int, position: int) -> None:
        node, sizes, kept = self._graph.nodes[index], self._graph.sizes, self._kept
        final = position <= self._horizons[index]
        before_bytes = self._bytes
        for value in node.inputs:
            if not kept[value]:
                uses[value] -= 1
                self._bytes -= 0 if uses[value] else sizes[value]
        if final:
            self._waiting[index] = 0
            self._bytes -= node.packed_bytes
            self._release(node.inputs.copy())
        else:
            self._drops[index] += 1
        copied_bytes = sum(sizes[old] for old in node.replaces.values() if kept[old] or uses[old])
        copied_bytes += _PACKING * node.packed_bytes
        # The inputs are freed only when the op has run.
        self._note(index, level_bytes + before_bytes - self._bytes + copied_bytes, position)
        for value in node.outputs:
            kept[value] = final and self._holders[value] > 0
            self._bytes += sizes[value] if kept[value] or uses[value] else 0

    def _note(self, index: int, beside_bytes: int, position: int) -> None:
        self._runs.append(Run(index, len(self._profile), position))
        self._profile.append(self._bytes + beside_bytes + self._graph.nodes[index].work_bytes)

    def _release(self, values: list[int]) -> None:
        graph, holders, waiting = self._graph, self._holders, self._waiting
        while values:
            value = values.pop()
            holders[value] -= 1
            if holders[value]:
                continue
            if self._kept[value]:
                self._kept[value] = False
                self._bytes -= graph.sizes[value]
            elif waiting[maker := graph.makers[value]]:
                waiting[maker] -= 1
                if not waiting[maker]:
                    self._bytes -= graph.nodes[maker].packed_bytes
                    values += graph.nodes[maker].inputs
