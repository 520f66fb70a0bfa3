"""Spend the room that a plan leaves: keep the values that save the most time for their bytes.

Simulating each candidate would take quadratic time. But keeping a value only strikes runs out of
the schedule and moves the ends of a few lifetimes, so its effect on the profile can be written
down. A simulation then confirms each batch of such moves.
"""

import gc
import heapq
from dataclasses import dataclass, field

import torch

from gradcost.engine.measure.collector import collector_paused
from gradcost.engine.ops import estimating
from gradcost.engine.techniques.checkpoint.planner.graph import Happening
from gradcost.engine.techniques.checkpoint.planner.layout import Layout
from gradcost.engine.techniques.checkpoint.planner.simulate import KEEP, Outcome, simulate

_MOST_ROUNDS = 6
_NEVER = -(2**60)


@dataclass(slots=True, eq=False)
class _Copy:
    """One making of a value. It is alive from its run to its last use."""

    bytes: int
    run: "_Run"
    # Each run that reads it, and each moment up to which backward or the model's code holds it.
    readers: "set[_Run]" = field(default_factory=set)
    held_until: int = -1

    def end(self, without: "set[_Run] | tuple[()]" = ()) -> int:
        read = max((run.moment for run in self.readers if run not in without), default=-1)
        return max(read, self.held_until)


@dataclass(slots=True, eq=False)
class _Run:
    node: int
    moment: int
    position: int
    inputs: list[_Copy]
    outputs: list[_Copy] = field(default_factory=list)


@dataclass(slots=True)
class _Move:
    struck: set[_Run]
    seconds: float
    # Each adds bytes to the moments from the first to the last.
    changes: list[tuple[int, int, int]]


@estimating.suspended()
def refine(layout: Layout, plan: Outcome, budget_bytes: int, by_area: bool) -> Outcome:
    """`by_area` prices a value by how long it is held as well, which suits a plan that is tight
    at many moments and not only at the start of backward."""
    banned: set[int] = set()
    for _ in range(_MOST_ROUNDS):
        # A schedule is many small cycles, which the collector would search again and again.
        with collector_paused():
            moves = _Schedule(layout, plan, by_area).improve(budget_bytes, banned)
        gc.collect(0)
        if not moves:
            break
        # The longest run of the moves that the simulation bears out.
        low, high, count, start = 0, len(moves) + 1, len(moves), plan.horizons
        while high - low > 1:
            horizons = start.copy()
            for node, horizon in moves[:count]:
                horizons[node] = horizon
            trial = simulate(layout, horizons)
            if trial.peak_bytes <= budget_bytes:
                low = count
                plan = trial if trial.recompute_seconds <= plan.recompute_seconds else plan
            else:
                high = count
            count = (low + high) // 2
        banned.update(node for node, _ in moves[low : low + 1])
    return plan


class _Schedule:
    def __init__(self, layout: Layout, plan: Outcome, by_area: bool) -> None:
        self._graph = graph = layout.graph
        self._by_area = by_area
        self._profile = torch.tensor(plan.profile, device="cpu")
        self._overwritten = {graph.makers[v] for n in graph.nodes for v in n.replaces.values()}
        self._runs: list[list[_Run]] = [[] for _ in graph.nodes]
        self._read(plan)

    def improve(self, budget_bytes: int, banned: set[int]) -> list[tuple[int, int]]:
        """Each move as a node and its new horizon, the best first."""
        queue = [(-self._worth(self._move(node)), node) for node in range(len(self._runs))]
        heapq.heapify(queue)
        made = []
        while queue:
            _, node = heapq.heappop(queue)
            move = None if node in banned else self._move(node)
            if move is None:
                continue
            if queue and (-self._worth(move), node) > queue[0]:
                heapq.heappush(queue, (-self._worth(move), node))
            elif self._fits(move, budget_bytes):
                made.append((node, self._runs[node][-2].position))
                for touched in self._apply(node, move):
                    heapq.heappush(queue, (-self._worth(self._move(touched)), touched))
        return made

    def _read(self, plan: Outcome) -> None:
        graph = self._graph
        latest: dict[int, _Copy] = {}
        lent: dict[int, _Copy] = {}
        runs = plan.runs[::-1]
        for event, moment in zip(graph.forward + graph.backward, plan.event_moments, strict=True):
            while runs and runs[-1].moment < moment:
                index, at, position = runs.pop()
                node = graph.nodes[index]
                run = _Run(index, at, position, [latest[value] for value in node.inputs])
                for copy in run.inputs:
                    copy.readers.add(run)
                for value in node.outputs:
                    latest[value] = _Copy(graph.sizes[value], run)
                    run.outputs.append(latest[value])
                if position == KEEP:
                    latest |= {v: _Copy(graph.sizes[v], run) for v in node.side_outputs}
                self._runs[index].append(run)
            if event.happening is Happening.UNPACK:
                lent[event.subject] = latest[graph.saves[event.subject]]
                lent[event.subject].held_until = max(lent[event.subject].held_until, moment)
            elif event.happening is Happening.RELEASE and event.subject in lent:
                lent.pop(event.subject).held_until = moment - 1
            elif event.happening is Happening.LET_GO:
                copy = latest[event.subject]
                copy.held_until = max(copy.held_until, moment - 1)

    def _move(self, node: int) -> _Move | None:
        """Strike out the node's last run, and keep what the run before it made."""
        if len(self._runs[node]) < 2:
            return None
        before, last = self._runs[node][-2:]
        if before.position == KEEP and node in self._overwritten:
            return None
        changes = [
            (max(old.end(), before.moment) + 1, last.moment, old.bytes)
            for old, new in zip(before.outputs, last.outputs, strict=True)
            if new.end() >= 0
        ]
        struck = {last}
        # Latest first, so that a run is judged after all of its readers.
        touched = {copy.run.moment: copy.run for copy in last.inputs}
        inputs = set(last.inputs)
        while touched:
            run = touched.pop(max(touched))
            if run.position != KEEP and all(copy.end(struck) < 0 for copy in run.outputs):
                struck.add(run)
                inputs.update(run.inputs)
                touched |= {copy.run.moment: copy.run for copy in run.inputs}
        for copy in inputs:
            changes.append((max(copy.end(struck), copy.run.moment) + 1, copy.end(), -copy.bytes))
        seconds = sum(self._graph.nodes[node].seconds for node in sorted(r.node for r in struck))
        return _Move(struck, seconds, [change for change in changes if change[0] <= change[1]])

    def _worth(self, move: _Move | None) -> float:
        if move is None:
            return 0.0
        area = sum((last - first + 1) * size for first, last, size in move.changes)
        span = max((last - first + 1 for first, last, size in move.changes if size > 0), default=1)
        return move.seconds / max(area if self._by_area else area / span, 1)

    def _fits(self, move: _Move, budget_bytes: int) -> bool:
        """If it does, the profile now has the move in it."""
        first = min((first for first, _, _ in move.changes), default=0)
        last = max((last for _, last, _ in move.changes), default=0)
        trial = self._profile[first : last + 1].clone()
        for start, stop, size in move.changes:
            trial[start - first : stop + 1 - first].add_(size)
        moments = [run.moment for run in move.struck]
        trial[[moment - first for moment in moments if first <= moment <= last]] = _NEVER
        if trial.max().item() > budget_bytes:
            return False
        self._profile[first : last + 1] = trial
        self._profile[moments] = _NEVER
        return True

    def _apply(self, node: int, move: _Move) -> set[int]:
        """Returns the nodes whose moves may now be worth more."""
        before, last = self._runs[node][-2:]
        for old, new in zip(before.outputs, last.outputs, strict=True):
            old.readers |= new.readers
            old.held_until = max(old.held_until, new.held_until)
            for reader in new.readers:
                reader.inputs[reader.inputs.index(new)] = old
        touched = {node, *(reader.node for copy in last.outputs for reader in copy.readers)}
        for run in move.struck:
            self._runs[run.node].remove(run)
            for copy in run.inputs:
                copy.readers.discard(run)
        for copy in {copy for run in move.struck for copy in run.inputs}:
            if len(copy.readers) <= 4:
                touched.update(reader.node for reader in copy.readers)
        return touched
