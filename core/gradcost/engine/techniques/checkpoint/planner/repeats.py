"""Plan a block once, however often the model repeats it.

With a price on each byte that is kept, the best choice of a block's ops to run again is a minimum
cut. A rising price gives a ladder of such choices, from keeping all to keeping only the block's
output. All blocks climb their ladders at one price, the earliest block first, until the step fits.
"""

import re
from collections import Counter
from collections.abc import Iterator
from functools import cache
from itertools import groupby, pairwise
from math import inf
from typing import NamedTuple

from gradcost.engine.techniques.checkpoint.planner.graph import MODULE_TOLLS
from gradcost.engine.techniques.checkpoint.planner.layout import Layout
from gradcost.engine.techniques.checkpoint.planner.min_cut import SINK, SOURCE, Arc, source_side
from gradcost.engine.techniques.checkpoint.planner.simulate import KEEP, ONCE, Outcome, simulate

# A member of a list of modules, as in `layers.3`.
_MEMBER = re.compile(r"(.*?\.)??\d+(?=\.|$)")
# Cutting takes a time that grows faster than the block.
_MOST_OPS = 400
_NANOSECONDS = 10**9


class _Op(NamedTuple):
    """With its module, values and makers numbered from the start of its block."""

    module: int
    # None if it cannot run again.
    nanoseconds: int | None
    inputs: tuple[int, ...]
    overwritten: tuple[int, ...]


class _Value(NamedTuple):
    maker: int
    bytes: int
    is_saved: bool


class _Block(NamedTuple):
    """Equal for two blocks that the same plan suits."""

    ops: tuple[_Op, ...]
    values: tuple[_Value, ...]
    # What following one op with the tape costs.
    toll_nanoseconds: int


class _Rung(NamedTuple):
    again: frozenset[int]
    kept_bytes: int
    nanoseconds: int


class Repeats:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        graph = layout.graph
        self._saved = set(graph.saves)
        self._last_reader = {v: i for i, node in enumerate(graph.nodes) for v in node.inputs}
        spans = [span for span in _spans([n.module for n in graph.nodes]) if len(span) <= _MOST_OPS]
        blocks = {span: self._block(span) for span in spans}
        counts = Counter(blocks.values())
        self.repeated_ops = sum(len(block.ops) * n for block, n in counts.items() if n > 1)
        ladder = cache(_ladder)
        # A block's next rung: its price, the block's first op, the rung and the bytes it saves.
        self._climbs = sorted(
            (_price(lower, upper), span.start, upper, lower.kept_bytes - upper.kept_bytes)
            for span, block in (blocks.items() if self.repeated_ops else ())
            for lower, upper in pairwise(ladder(block))
        )

    def within(self, budget_bytes: int, plain: Outcome) -> Outcome | None:
        """With as few climbs as will do."""
        low, high = 0, len(self._climbs)
        best = self._after(high)
        if best.peak_bytes > budget_bytes:
            return None
        count, excess_bytes = 0, plain.peak_bytes - budget_bytes
        for round_ in range(high):
            if high - low <= 1:
                break
            # The peak mostly falls by what each climb saves. If it does not, halving finds it.
            guess = self._count_for(count, excess_bytes) if round_ < 4 else (low + high) // 2
            count = min(max(guess, low + 1), high - 1)
            plan = self._after(count)
            if (excess_bytes := plan.peak_bytes - budget_bytes) > 0:
                low = count
            else:
                high, best = count, plan
        return best

    def _count_for(self, count: int, excess_bytes: int) -> int:
        while excess_bytes > 0 and count < len(self._climbs):
            excess_bytes, count = excess_bytes - self._climbs[count][-1], count + 1
        while count and excess_bytes + self._climbs[count - 1][-1] <= 0:
            excess_bytes, count = excess_bytes + self._climbs[count - 1][-1], count - 1
        return count

    def _after(self, count: int) -> Outcome:
        horizons = [KEEP] * len(self._layout.graph.nodes)
        for start, rung in {start: rung for _, start, rung, _ in self._climbs[:count]}.items():
            for index in rung.again:
                horizons[start + index] = ONCE
        return simulate(self._layout, horizons)

    def _block(self, span: range) -> _Block:
        graph, droppable = self._layout.graph, self._layout.droppable
        nodes = graph.nodes[span.start : span.stop]
        made = [(at, value) for at, node in enumerate(nodes) for value in node.outputs]
        # What leaves the block is kept, so that no block runs again for another's sake.
        inner = [
            (a, v) for a, v in made if droppable[v] and self._last_reader.get(v, 0) < span.stop
        ]
        numbers = {value: number for number, (_, value) in enumerate(inner)}
        modules: dict[str, int] = {}
        ops = [
            _Op(
                modules.setdefault(node.module, len(modules)),
                round(node.seconds * _NANOSECONDS)
                if node.outputs and all(value in numbers for value in node.outputs)
                else None,
                tuple(numbers[value] for value in node.inputs if value in numbers),
                tuple(graph.makers[old] - span.start for old in node.replaces.values()),
            )
            for node in nodes
        ]
        values = [_Value(at, graph.sizes[value], value in self._saved) for at, value in inner]
        return _Block(tuple(ops), tuple(values), round(graph.toll_seconds * _NANOSECONDS))


def _spans(modules: list[str]) -> Iterator[range]:
    """The ops of each call of a list's member."""
    start = 0
    for member, ops in groupby(modules, cache(lambda path: (m := _MEMBER.match(path)) and m[0])):
        stop = start + len(list(ops))
        if member:
            yield range(start, stop)
        start = stop


def _ladder(block: _Block) -> list[_Rung]:
    """The lower convex hull of time against bytes, from the most bytes to the fewest."""

    def between(lower: _Rung, upper: _Rung) -> list[_Rung]:
        seconds, size = upper.nanoseconds - lower.nanoseconds, lower.kept_bytes - upper.kept_bytes
        middle = _cheapest(block, byte_price=seconds, time_price=size)
        if not upper.kept_bytes < middle.kept_bytes < lower.kept_bytes:
            return []
        return [*between(lower, middle), middle, *between(middle, upper)]

    first, last = _rung(block, frozenset()), _cheapest(block, byte_price=2**62, time_price=1)
    return [first, *between(first, last), last] if last.kept_bytes < first.kept_bytes else []


def _price(lower: _Rung, upper: _Rung) -> float:
    return (upper.nanoseconds - lower.nanoseconds) / (lower.kept_bytes - upper.kept_bytes)


def _cheapest(block: _Block, byte_price: int, time_price: int) -> _Rung:
    """On the source's side lie the ops that run again, their modules and the values they need."""
    arcs: list[Arc] = []
    for number, value in enumerate(block.values):
        arcs.append((("value", number), value.maker, byte_price * value.bytes))
        arcs += [(SOURCE, ("value", number), inf)] * value.is_saved
    for at, op in enumerate(block.ops):
        is_fixed = op.nanoseconds is None or any(maker < 0 for maker in op.overwritten)
        arcs.append((at, SINK, inf if is_fixed else time_price * (op.nanoseconds or 0)))
        arcs.append((at, ("module", op.module), inf))
        arcs += [(at, ("value", number), inf) for number in op.inputs]
        # What is written over cannot be kept.
        arcs += [(at, maker, inf) for maker in op.overwritten if maker >= 0]
    for module, count in Counter(op.module for op in block.ops).items():
        toll = (count + MODULE_TOLLS) * block.toll_nanoseconds
        arcs.append((("module", module), SINK, time_price * toll))
    return _rung(block, frozenset(at for at in source_side(arcs) if isinstance(at, int)))


def _rung(block: _Block, again: frozenset[int]) -> _Rung:
    read = {number for at in again for number in block.ops[at].inputs}
    kept = (
        v for n, v in enumerate(block.values) if v.maker not in again and (v.is_saved or n in read)
    )
    taped = {block.ops[at].module for at in again}
    nanoseconds = sum(block.ops[at].nanoseconds or 0 for at in again)
    tolls = sum(op.module in taped for op in block.ops) + MODULE_TOLLS * len(taped)
    nanoseconds += tolls * block.toll_nanoseconds
    return _Rung(again, sum(value.bytes for value in kept), nanoseconds)
