"""Find the forward call that a backward node came from.

Autograd numbers its nodes as each thread creates them, and an op's event holds the number that
the next node will get. So a node belongs to the last op that started at or below its number.
That also finds the nodes which no op announces, such as `CopySlices`.
"""

from bisect import bisect_right
from collections import defaultdict

from gradcost.engine.measure.recorder.calls import Call


class Origins:
    def __init__(self) -> None:
        self._numbers: dict[int, list[int]] = defaultdict(list)
        self._calls: dict[int, list[Call]] = defaultdict(list)
        self._scripts: dict[tuple[int, int], Call] = {}
        self._forward_lines: set[tuple[str | None, str | None]] = set()

    def add(self, thread: int, number: int, call: Call) -> None:
        if number >= 0:
            self._numbers[thread].append(number)
            self._calls[thread].append(call)

    def position(self, thread: int) -> int:
        return len(self._numbers[thread])

    def add_script(self, thread: int, position: int, call: Call) -> None:
        """TorchScript makes one node for many ops, and gives no event its number."""
        for spanned in range(position, self.position(thread) + 1):
            self._scripts[thread, spanned] = call

    def of(self, thread: int, number: int, scripted: bool) -> Call | None:
        position = bisect_right(self._numbers[thread], number)
        if scripted:
            return self._scripts.get((thread, position))
        return self._calls[thread][position - 1] if position else None

    def add_line(self, module: str | None, source: str | None) -> None:
        self._forward_lines.add((module, source))

    def module_of_line(self, inner: str | None, source: str | None) -> str | None:
        """The module in which a recomputed line first ran.

        Recompute starts in whichever node needs a value first, which may lie in a child module.
        """
        path = inner
        while path is not None and (path, source) not in self._forward_lines:
            path = path.rpartition(".")[0] if path else None
        return path if (path, source) in self._forward_lines else inner
