"""Numbers that stand for values which were never computed, and the lines that rely on them.

A script reads its loss to print it, and any number will do for that. So it gets one that can be
printed and calculated with, and that reports where it decides a branch or a shape.
"""

import math
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from gradcost.engine.estimate.values import is_harmless_read
from gradcost.engine.measure.recorder import running
from gradcost.engine.measure.recorder.sources import Sources

_MOST_LINES = 5
_MOST_REPEATS = 10_000
_PRINTED = (
    "An estimate computes no values, so the losses and other results that the script prints are "
    "placeholders."
)
_BRANCHED = (
    "A value that the estimate never computed decides a branch at {}. The script went on as if "
    "each such number were 1, and a real run may take the other way."
)
_UNFOLLOWED = (
    "A value that the estimate never computed becomes a plain number or an array at {}, and is 1 "
    "there. If it decides a shape or a branch, the figures may be wrong."
)
SHAPE = (
    "a tensor's value, which an estimate never computes, decides a shape, an index or the length "
    "of a loop"
)
_ENDLESS = "a loop waits for a tensor's value, which an estimate never computes"


class Reads:
    """What the script has done with placeholders."""

    def __init__(self, sources: Sources, refuse: Callable[[str], NoReturn]) -> None:
        self._sources, self._refuse = sources, refuse
        self._lines: dict[str, dict[str, None]] = {_BRANCHED: {}, _UNFOLLOWED: {}}
        self._has_read = False
        self._last: str | None = None
        self._repeats = 0

    def number(self, value: float | bool) -> "float | bool":
        if is_harmless_read():
            return False
        self._has_read = True
        return (Placeholder if isinstance(value, float) else WholePlaceholder)(value, self)

    def branch(self, outcome: bool) -> bool:
        if is_harmless_read():
            return False
        line = self._note(_BRANCHED)
        self._last, self._repeats = line, self._repeats + 1 if line == self._last else 0
        if self._repeats > _MOST_REPEATS:
            self._refuse(_ENDLESS)
        return outcome

    def unfollowed(self) -> None:
        self._note(_UNFOLLOWED)

    def integer(self, value: float) -> int:
        """A loop counts its hits with `int`. A model has no other use for it than a shape."""
        if running.is_in_module():
            self.shape()
        self.unfollowed()
        return int(value)

    def shape(self) -> NoReturn:
        self._refuse(SHAPE)

    def end_step(self) -> None:
        self._last = None

    def notes(self) -> Iterator[str]:
        for text, lines in self._lines.items():
            if lines:
                more = len(lines) - _MOST_LINES
                rest = f" and {more} more" if more > 0 else ""
                yield text.format(", ".join([*lines][:_MOST_LINES]) + rest)
        if self._has_read:
            yield _PRINTED

    def _note(self, text: str) -> str:
        line = self._sources.of(sys._getframe(1)) or "an unknown line"
        self._lines[text][line] = None
        return line


class Placeholder(float):
    """Also an integer is a float, because Python would use an `int` as an index unasked."""

    reads: Reads

    def __new__(cls, value: float, reads: Reads) -> "Placeholder":
        made = super().__new__(cls, value)
        made.reads = reads
        return made

    @property
    def plain(self) -> float:
        return float.__float__(self)

    def __bool__(self) -> bool:
        return self.reads.branch(bool(self.plain))

    def __int__(self) -> int:
        return self.reads.integer(self.plain)

    def __hash__(self) -> int:
        return hash(self.plain)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self.plain), (self.plain,)


class WholePlaceholder(Placeholder):
    @property
    def plain(self) -> int:
        return int(float.__float__(self))

    def __index__(self) -> int:
        self.reads.shape()

    def __repr__(self) -> str:
        return repr(self.plain)

    def __format__(self, form: str) -> str:
        return format(self.plain, form)


def _calculation(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    def calculate(own: Placeholder, *others: Any) -> Any:
        if not all(isinstance(other, int | float | None) for other in others):
            return NotImplemented
        given = [n.plain if isinstance(n, Placeholder) else n for n in (own, *others)]
        try:
            result = function(*(given[::-1] if is_reflected else given))
        except ZeroDivisionError:
            if not isinstance(own if is_reflected else others[0], Placeholder):
                raise
            result = 1.0
        if isinstance(result, bool):
            return own.reads.branch(result)
        if isinstance(result, int | float):
            return (WholePlaceholder if isinstance(result, int) else Placeholder)(result, own.reads)
        return result

    return calculate


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(Placeholder, f"__{_name}__", _calculation(getattr(operator, _name)))
    setattr(Placeholder, f"__r{_name}__", _calculation(getattr(operator, _name), True))
for _name in ("neg", "pos", "abs", "lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Placeholder, f"__{_name}__", _calculation(getattr(operator, _name)))
for _function in (round, math.floor, math.ceil, math.trunc):
    setattr(Placeholder, f"__{_function.__name__}__", _calculation(_function))
