"""Find the tensors that pile up.

Bytes alone cannot tell: longer sequences and late optimizer state also make them grow. A leak is a
growing number of blocks from one line, or one block that grows while the step's work does not.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from gradcost.engine.measure.leaks import trend
from gradcost.engine.measure.leaks.loads import Load, swells
from gradcost.engine.measure.leaks.reach import Holder
from gradcost.engine.measure.recorder.ledger import Block, Ledger, Life
from gradcost.profile import Site

# The model's size bounds these. A buffer may grow for ever.
_BOUNDED = ("parameters", "gradients", "optimizer")


class Line(NamedTuple):
    module: str | None = None
    source: str | None = None
    function: str | None = None


_UNKNOWN = Line()


@dataclass(slots=True)
class _Kept:
    """A block that outlived a step."""

    bytes: int
    line: Line
    # The first and the last step after which it was there.
    first: int
    last: int
    holder: Holder | None = None
    is_visible: bool = False


class Pile(NamedTuple):
    """Its site has the growth in one step if it leaks, and otherwise the whole growth."""

    site: Site
    is_leak: bool
    last_rise: int

    def is_undecided(self, steps: int) -> bool:
        """Whether it grew too late to tell if it will again."""
        return not self.is_leak and self.last_rise > 3 and steps - self.last_rise < self.last_rise


class TensorGrowth:
    def __init__(self) -> None:
        self._alive: dict[Life, _Kept] = {}
        self._freed: list[_Kept] = []
        # Of each step that was observed.
        self._loads: dict[int, Load | None] = {}
        # The lines that each holder has been seen to hold blocks of, by path and by size too.
        self._lines: dict[tuple[str, int | None], set[Line]] = defaultdict(set)

    def name(self, ledger: Ledger, holders: Mapping[int, Holder]) -> None:
        """Give a block that no profiler saw the line of the others in its place."""
        placed = [(b, holders[at]) for at, b in ledger.by_address().items() if at in holders]
        for block, holder in placed:
            if _line_of(block) != _UNKNOWN and block.category not in _BOUNDED:
                for size in (block.bytes, None):
                    self._lines[holder.path, size].add(_line_of(block))
        for block, holder in placed:
            is_nameless = _line_of(block) == _UNKNOWN and block.category == "other"
            if is_nameless and (line := self._line_in(holder, block.bytes)) != _UNKNOWN:
                block.module, block.source, block.function = line

    def observe(
        self, step: int, ledger: Ledger, holders: Mapping[int, Holder], load: Load | None
    ) -> None:
        """A step may be observed again, if it turned out not to have ended."""
        self._loads[step] = load
        earlier, self._alive = self._alive, {}
        for address, block in ledger.by_address().items():
            if block.life is not None and block.category not in _BOUNDED:
                kept = earlier.get(block.life)
                if kept is None or _has_moved(kept.holder, holders.get(address)):
                    kept = _Kept(block.bytes, _UNKNOWN, step, step)
                else:
                    del earlier[block.life]
                kept.line, kept.last = _line_of(block), step
                kept.holder = holders.get(address, kept.holder)
                kept.is_visible |= block.life.storage is not None or address in ledger.adopted
                self._alive[block.life] = kept
        self._freed += [kept for kept in earlier.values() if kept.last < step]

    def piles(self, trusts_native: bool) -> list[Pile]:
        """Largest first. With threads about, what no tensor holds may have been freed unseen."""
        groups: dict[tuple[Line, str | None, bool], list[_Kept]] = defaultdict(list)
        for kept in self._with_lines():
            holder = kept.holder
            if (kept.is_visible or trusts_native) and not (holder and holder.is_bounded):
                groups[kept.line, holder and holder.collection, kept.is_visible].append(kept)
        found = (self._pile(line, group) for (line, _, _), group in groups.items())
        return sorted(filter(None, found), key=lambda pile: (-pile.site.bytes, str(pile.site)))

    def _with_lines(self) -> Iterator[_Kept]:
        """A line may have become known only after a block was freed."""
        for kept in (*self._freed, *self._alive.values()):
            if kept.line == _UNKNOWN and kept.holder is not None:
                kept.line = self._line_in(kept.holder, kept.bytes)
            yield kept

    def _line_in(self, holder: Holder, size: int) -> Line:
        lines = self._lines.get((holder.path, size)) or self._lines.get((holder.path, None), set())
        return next(iter(lines)) if len(lines) == 1 else _UNKNOWN

    def _pile(self, line: Line, group: list[_Kept]) -> Pile | None:
        steps = list(self._loads)
        if not group[0].is_visible:
            # Only a profiler sees these, so they are known up to the first step without one.
            steps = steps[
                : next((i for i, s in enumerate(steps) if s and self._loads[s] is None), None)
            ]
        if steps[-1] < 2 or all(kept.first <= 1 for kept in group):
            return None
        counts = _levels(steps, ((kept, 1) for kept in group))
        sizes = _levels(steps, ((kept, kept.bytes) for kept in group))
        is_as_old = any(kept.first == 1 and kept.last >= steps[-1] for kept in group)
        risen = trend.rises(counts)
        # A list that each step fills anew has more blocks as sequences get longer, but no old ones.
        oldest = min((kept.first for kept in group if kept.last >= steps[-1]), default=steps[-1])
        risen = risen if risen and (2 * oldest <= risen[0] + risen[-1]) else []
        is_leak = bool(risen) and trend.keeps_growing(counts, is_as_old)
        is_leak = is_leak or swells(sizes, self._loads, line.function == "aten::cat", is_as_old)
        size = trend.per_step(sizes) if is_leak else sizes[steps[-1]] - sizes[1]
        if size <= 0 or not (is_leak or risen):
            return None
        holders = Counter(k.holder and k.holder.words for k in group if k.last >= steps[-1])
        holder = holders.most_common(1)[0][0]
        site = Site(category="other", **line._asdict(), bytes=size, holder=holder)
        return Pile(site, is_leak, max(risen, default=0))


def _has_moved(old: Holder | None, new: Holder | None) -> bool:
    """From a variable into a collection, say. It counts there from now on."""
    if old is None or new is None or old.collection == new.collection:
        return False
    # A list of one object looks like a record.
    return old.path.replace("[0]", "[]", 1) != new.path


def _line_of(block: Block) -> Line:
    """A step without hooks knows only the op."""
    is_placed = block.module is not None or block.source is not None
    return Line(block.module, block.source, block.function) if is_placed else _UNKNOWN


def _levels(steps: list[int], weighted: Iterable[tuple[_Kept, int]]) -> dict[int, int]:
    come: Counter[int] = Counter()
    go: Counter[int] = Counter()
    for kept, weight in weighted:
        come[kept.first] += weight
        go[kept.last] += weight
    levels, level = {}, 0
    for step in steps:
        levels[step] = level = level + come[step]
        level -= go[step]
    return levels
