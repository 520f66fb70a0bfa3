"""Read from a tape how a loss reduces: its terms, and what each one's sum is multiplied by.

A loss is taken to be Σ factor × (a sum over the samples). The way back from the loss leads through
additions, products and reductions, and ends at the first op that is none of those. A mean's factor
is one over its count. A factor that the samples do not change is the same in the slices and the
whole, so it does no harm to pick one up.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import inf, prod
from typing import Any, NamedTuple

from torch import Tensor

from gradcost.engine.ops.traits import arguments_of, traits_of
from gradcost.engine.slicing.tape import SAMPLES, UNKNOWN, WEIGHTS, Entry, Tape, UnknownError, Value

_MEAN = 1
_JOINING = ("cat", "stack")
_ADDING = ("add", "sub", "rsub", *_JOINING)
# They pass their first argument on, or add it up.
_LINEAR = """
_to_copy _unsafe_view alias clone expand nan_to_num nansum neg permute squeeze sum t transpose
unsqueeze view
""".split()  # noqa: SIM905
_CLASS_LOSSES = ("nll_loss_forward", "nll_loss2d_forward")
_OF_SAMPLES = SAMPLES | WEIGHTS


class Given(NamedTuple):
    values: Callable[[], Tensor]
    # To which the term is proportional: 1 for a factor, -1 for a divisor, and 0 if it is neither.
    power: int


class Term(NamedTuple):
    factor: float
    # How many numbers it adds up. None if it does not depend on the samples, as a penalty.
    size: int | None
    # What the batch alone gives it for each of those numbers, such as a mask or a label's weight.
    given: tuple[Given, ...] = ()


class Reader:
    """Reads the whole batch's tape first, and then its slices' in the same way.

    In a slice of one sample, a sample's own number could not be told from a count.
    """

    def __init__(self, splits_sums: bool) -> None:
        self._splits_sums = splits_sums
        self._of_whole: list[bool] | None = None

    def terms(self, tape: Tape, loss: Value) -> list[Term]:
        self._tape, self._singles = tape, list[bool]()
        terms = self._terms(loss)
        self._of_whole = self._singles if self._of_whole is None else self._of_whole
        return terms

    def _terms(self, top: Value) -> list[Term]:
        # A loop may add thousands of terms, one after another.
        terms, waiting = [], [top]
        while waiting:
            value = waiting.pop()
            if (operands := self._summands(value)) is None:
                terms += self._of_one(value)
            else:
                waiting += [v for v in reversed(operands) if v.depends & WEIGHTS]
        return terms

    def _summands(self, value: Value) -> list[Value] | None:
        entry = self._tape.maker_of(value)
        if entry is None or not self._splits_sums or _family(entry) not in _ADDING:
            return None
        given = entry.args[0] if _family(entry) in _JOINING else entry.args[:2]
        operands = [operand for operand in given if isinstance(operand, Value)]
        return operands if self._is_single(max(operands, key=_elements)) else None

    def _of_one(self, value: Value) -> list[Term]:
        entry = self._tape.maker_of(value)
        if (parts := self._passed_on(value, entry)) is not None:
            return [term for part in parts if part.depends & WEIGHTS for term in self._terms(part)]
        if entry is None or (value.place and _family(entry) in _CLASS_LOSSES):
            return [self._leaf(value)]
        family, given = _family(entry), arguments_of(entry.op, entry.args, entry.kwargs)
        if family in _LINEAR:
            return self._terms(entry.args[0])
        if family == "mean":
            share = _quotient(_elements(value), _elements(entry.args[0]))
            return _scaled(self._terms(entry.args[0]), share)
        if family in ("mul", "dot") or (family == "div" and not given.get("rounding_mode")):
            return self._product(value, entry.args[:2], divides=family == "div")
        if "reduction" not in given:
            return [self._leaf(value)]
        is_mean = given["reduction"] == _MEAN and _elements(value) == 1
        factor = _quotient(1, self._count(family, given)) if is_mean else 1.0
        return [Term(factor, self._leaf(entry.args[0]).size, self._given_to(family, given))]

    def _passed_on(self, value: Value, entry: Entry | None) -> list[Value] | None:
        """What a finished term was taken from: a vector of terms, or one arm of a condition."""
        if not self._splits_sums:
            return None
        if entry is None:
            cells = self._cells(value)
            return None if cells is None else [*cells.values()]
        family = _family(entry)
        if family not in ("copy", "select", "where") or not self._is_single(value):
            return None
        if family == "copy":
            return [*entry.args[1:2]]
        if family == "where":
            arms = [a for a in entry.args[1:] if isinstance(a, Value) and a.depends & WEIGHTS]
            return arms if len(arms) == 1 else None
        vector, _, index = entry.args
        if (cells := self._cells(vector)) is None:
            return [vector]
        return [cell for at, cell in cells.items() if at == index % _elements(vector)]

    def _cells(self, vector: Value) -> dict[int, Value] | None:
        """The last write to each entry of a new vector that is filled as in `losses[0] = ...`."""
        tape, cells = self._tape, {}
        if vector.entry < 0 or not _family(tape.entries[vector.entry]).endswith("zeros"):
            return None
        for at in tape.writes_before(vector):
            cell = tape.entries[at].args[0]
            if not isinstance(cell, Value) or cell.storage != vector.storage or cell.form.shape:
                return None
            view = tape.entries[cell.entry]
            while view.written:  # An op in place returns what it wrote to.
                view = tape.entries[view.args[0].entry]
            if _family(view) != "select" or view.args[0].entry != vector.entry:
                return None
            index = view.args[2] % _elements(vector)
            cells[index] = cell._replace(entry=at, place=0, depends=vector.depends, read_at=at + 1)
        return dict(sorted(cells.items())) or None

    def _product(self, value: Value, operands: Sequence[Any], divides: bool) -> list[Term]:
        main, side = operands if divides else sorted(operands, key=_rank, reverse=True)
        if not isinstance(main, Value) or _rank(side) > _rank(main):
            return [self._leaf(value)]
        size, given = None, list[Given]()
        if not isinstance(side, Value):
            factor = abs(side)
        elif (is_single := self._is_single(side)) and not side.depends & WEIGHTS:
            is_constant = side.depends == UNKNOWN
            factor = 1 if is_constant else abs(self._tape.evaluate(side).item())
        elif is_single and side.depends & SAMPLES:
            return [self._leaf(value)]
        else:
            inner = self._terms(side)
            factor = inner[0].factor if len(inner) == 1 else 1
            given = (
                [g._replace(power=-g.power) if divides else g for g in inner[0].given]
                if inner
                else []
            )
            size = max(map(_elements, (value, main))) if side.depends & SAMPLES else None
        terms = _scaled(self._terms(main), _quotient(1, factor) if divides else factor)
        return [Term(t.factor, t.size if size is None else size, (*t.given, *given)) for t in terms]

    def _leaf(self, value: Value) -> Term:
        size = _elements(value) if value.depends & SAMPLES else None
        return Term(1.0, size, self._given(value, 1))

    def _given(self, value: object, power: int) -> tuple[Given, ...]:
        is_known = isinstance(value, Value) and value.depends == SAMPLES
        return (Given(partial(self._tape.evaluate, value), power),) if is_known else ()  # type: ignore[arg-type]

    def _given_to(self, family: str, arguments: dict[str, Any]) -> tuple[Given, ...]:
        """One of torch's losses, whose weights may come from the batch's own labels."""
        weights = self._given(arguments.get("weight"), 1)
        if weights and family in _CLASS_LOSSES:
            tape, (classes,) = self._tape, weights
            weights = (Given(lambda: classes.values()[_kept(tape, arguments)], 1),)
        others = (arguments.get(name) for name in ("target", "pos_weight"))
        return *weights, *(each for other in others for each in self._given(other, 0))

    def _count(self, family: str, given: dict[str, Value]) -> float:
        """What one of torch's losses divides by."""
        if family not in _CLASS_LOSSES:
            return _elements(given["self"])
        target, weight = given["target"], given["weight"]
        try:
            kept = _kept(self._tape, given)
        except UnknownError:
            if weight is None and self._is_prediction(target):
                return _elements(target)
            raise
        if weight is None:
            return len(kept)
        return float(self._tape.evaluate(weight)[kept].cpu().double().sum())

    def _is_prediction(self, labels: Value) -> bool:
        """Such labels are classes, and none is ignored."""
        while (entry := self._tape.maker_of(labels)) and _family(entry) in (*_LINEAR, "detach"):
            labels = entry.args[0]
        return entry is not None and _family(entry) in ("argmax", "max")

    def _is_single(self, value: Value) -> bool:
        of_whole = (self._of_whole or [])[len(self._singles) :][:1]
        self._singles.append(_elements(value) == 1 and all(of_whole))
        return self._singles[-1]


def _kept(tape: Tape, arguments: dict[str, Any]) -> Tensor:
    labels = tape.evaluate(arguments["target"])
    return labels[labels != arguments["ignore_index"]]


def _scaled(terms: list[Term], factor: float) -> list[Term]:
    return [term._replace(factor=term.factor * factor) for term in terms]


def _rank(operand: object) -> tuple[bool, bool, bool]:
    """Of a product's operands, the highest is the one that the loss is made of."""
    depends = operand.depends if isinstance(operand, Value) else 0
    is_many = isinstance(operand, Value) and _elements(operand) > 1
    return depends & _OF_SAMPLES == _OF_SAMPLES, bool(depends & WEIGHTS), is_many


def _family(entry: Entry) -> str:
    return traits_of(entry.op).family.removesuffix("_")


def _elements(value: Value) -> int:
    return prod(value.form.shape)


def _quotient(dividend: float, divisor: float) -> float:
    return dividend / divisor if divisor else inf
