"""The ops of a forward pass that was followed but not computed.

What a loss divides by comes from shapes and labels, and not from the weights. So a count can be
found later, by running only the few ops that lead to it.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from gradcost.engine.ops import private
from gradcost.engine.ops.forms import Form, frozen, leaves
from gradcost.engine.ops.traits import traits_of
from gradcost.engine.verify.generators import RandomState, defaults_of_torch

# What a tensor depends on: the samples, the weights by a path that a gradient can take, and
# anything whose values are not known.
SAMPLES, WEIGHTS, UNKNOWN = 1, 2, 4

# A count that needs a larger tensor than this counts as not known.
_MOST_BYTES = 2**29


class UnknownError(Exception):
    """A value depends on the model's weights."""


class Value(NamedTuple):
    """A tensor, as one op reads it."""

    # The entry that made it, or the negative index of a tensor from outside, and its place there.
    entry: int
    place: int
    storage: int
    form: Form
    depends: int = 0
    # The length of the tape then.
    read_at: int = 0


class Entry(NamedTuple):
    op: Any
    # With a `Value` for each tensor.
    args: list[Any]
    kwargs: dict[str, Any]
    # The storages that it writes.
    written: list[int]


class Tape:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.entries: list[Entry] = []
        # What Python has read of the samples. The tape holds for other samples that give the same.
        self.guards: list[tuple[Value, Tensor]] = []
        # How often it read what is not known.
        self.guesses = 0
        # Whether one of those was a condition.
        self.has_branched = False
        # Products of the weights' results with a Python 0, such as a term that is yet to warm up.
        self.zero_factors = 0
        self.has_batch_statistics = False
        # Whether random numbers went into a count, or into anything else that was read.
        self.has_drawn = False
        # Of all that the ops make, which bounds what a real pass would hold.
        self.made_bytes = 0
        # Of the floats that depend on the weights.
        self.dtypes: set[torch.dtype] = set()
        self._outside: list[Tensor] = []
        # By storage: what it depends on, and the entries that write it.
        self._depends: list[int] = []
        self._writes: dict[int, list[int]] = defaultdict(list)

    def new_storage(self, depends: int) -> int:
        self._depends.append(depends)
        return len(self._depends) - 1

    def add_outside(self, tensor: Tensor, depends: int) -> Value:
        self._outside.append(tensor)
        return Value(-len(self._outside), 0, self.new_storage(depends), frozen(tensor))

    def add(self, entry: Entry, depends: int) -> int:
        for storage in entry.written:
            self._depends[storage] |= depends
            self._writes[storage].append(len(self.entries))
        self.entries.append(entry)
        return len(self.entries) - 1

    def now(self, value: Value) -> Value:
        return Value(*value[:4], self._depends[value.storage], len(self.entries))

    def on(self, tensors: Sequence[Tensor]) -> Self:
        """With these in place of its first tensors from outside, which are the batch's."""
        other = copy.copy(self)
        other._outside = [*tensors, *self._outside[len(tensors) :]]
        return other

    def holds(self) -> bool:
        return all(torch.equal(self.evaluate(value), seen) for value, seen in self.guards)

    def maker_of(self, value: Value) -> Entry | None:
        """None for a tensor from outside, or one that was since written through a view."""
        return None if value.entry < 0 or self.writes_before(value) else self.entries[value.entry]

    def writes_before(self, value: Value) -> list[int]:
        """The entries that wrote to its storage between its making and its reading."""
        return [at for at in self._writes[value.storage] if value.entry < at < value.read_at]

    def evaluate(self, wanted: Value) -> Tensor:
        if wanted.depends & UNKNOWN:
            raise UnknownError
        made: dict[tuple[int, int], Tensor] = {}

        def real(value: Value) -> Tensor:
            if value[:2] not in made and value.entry < 0 and not value.depends & UNKNOWN:
                outside = self._outside[-1 - value.entry].detach()
                made[value[:2]] = outside.clone() if self._writes[value.storage] else outside
            # Of any other, an op reads only the shape.
            return made[value[:2]] if value[:2] in made else self.filled(value.form, 0)

        with private.beside_modes(), RandomState(defaults_of_torch(self.device)):
            for at in self._leading_to(wanted):
                op, args, kwargs, _ = self.entries[at]
                args, kwargs = replaced(args, kwargs, Value, real)
                self.has_drawn |= traits_of(op).is_random
                for place, tensor in enumerate(leaves(op(*args, **kwargs), Tensor)):
                    made[at, place] = tensor
            return real(wanted)

    def filled(self, form: Form, number: int) -> Tensor:
        with private.beside_modes():
            return torch.full((), number, dtype=form.dtype, device=self.device).expand(form.shape)

    def _leading_to(self, wanted: Value) -> list[int]:
        entries: set[int] = set()
        waiting = [wanted]
        while waiting:
            value = waiting.pop()
            if value.entry >= 0 and value.form.bytes > _MOST_BYTES:
                raise UnknownError
            for at in {value.entry, *self._writes[value.storage]} - entries:
                if 0 <= at < value.read_at:
                    entries.add(at)
                    op, args, kwargs, _ = self.entries[at]
                    read = [*leaves((args, *kwargs.values()), Value)]
                    waiting += read[traits_of(op).reads_only_shape :]
        return sorted(entries)


def replaced(
    args: Sequence[Any], kwargs: dict[str, Any], kind: type, change: Callable[[Any], Any]
) -> tuple[list[Any], dict[str, Any]]:
    """An op's arguments, with each of that kind changed."""
    each = partial(_changed, kind, change)
    return [*map(each, args)], {name: each(given) for name, given in kwargs.items()}


def _changed(kind: type, change: Callable[[Any], Any], given: Any) -> Any:
    """A closure that called itself would be a cycle, and hold tensors until it is collected."""
    if isinstance(given, kind):
        return change(given)
    return [_changed(kind, change, g) for g in given] if type(given) in (list, tuple) else given
