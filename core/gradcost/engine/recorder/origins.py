"""Find the forward call that a backward node came from.

Autograd numbers its nodes as each thread creates them, and an op's event holds the number that
the next node will get. So a node belongs to the last op that started at or below its number.
That also finds the nodes which no op announces, such as `CopySlices`.
"""

from bisect import bisect_right
from collections import defaultdict

from gradcost.engine.recorder.calls import Call


class Origins:
    def __init__(self) -> None:
        self._numbers: dict[int, list[int]] = defaultdict(list)
        self._calls: dict[int, list[Call]] = defaultdict(list)
        self._forward_lines: set[tuple[str | None, str | None]] = set()

    def add(self, thread: int, number: int, call: Call) -> None:
        if number >= 0:
            self._numbers[thread].append(number)
            self._calls[thread].append(call)

    def of(self, thread: int, number: int) -> Call | None:
        index = bisect_right(self._numbers[thread], number)
        return self._calls[thread][index - 1] if index else None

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
