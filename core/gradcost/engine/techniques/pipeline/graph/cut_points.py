"""Find where a program can be cut.

Only dense tensors of known shape can cross a cut, and each arrives as a copy. So no cut may part
an op that writes in place from a later op that reads the same memory under another name.
"""

import operator
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import accumulate, pairwise
from math import prod
from typing import Any

from torch import Tensor, nn

from gradcost.engine.ops.private import has_schema, schema_of, storage_id, tree_leaves
from gradcost.engine.ops.traits import STATISTICS, arguments_of, traits_of
from gradcost.engine.techniques.pipeline.graph.program import Assign, Form, Op, last_uses, refs_in
from gradcost.engine.techniques.pipeline.private import NormWithStatistics

# These may return their argument itself, or update it, though their schemas do not say so.
_MAY_ALIAS = ("dropout", "type_as")
_ONE_OP_LAYERS = {
    name
    for name, kind in vars(nn).items()
    if isinstance(kind, type) and issubclass(kind, nn.RNNBase | nn.RNNCellBase | NormWithStatistics)
}


class Aliases:
    """Groups the values that may share memory, and knows which ops write to each group."""

    def __init__(self, ops: list[Op], fakes: Mapping[int, Any], state: Mapping[int, str]) -> None:
        self._ops, self._state = ops, state
        self._group = {value: value for value in (*fakes, *range(len(ops)))}
        self.writes: dict[int, list[int]] = defaultdict(list)
        values = {name: value for value, name in state.items()}
        for position, op in enumerate(ops):
            for value in _aliased(op, position, fakes):
                self._group[position] = self._group[value]
            assigned = [values[op.target.name]] if isinstance(op.target, Assign) else []
            for value in (*written_by(op), *assigned):
                self.writes[self._group[value]].append(position)

    def overwritten(self) -> frozenset[int]:
        return frozenset(
            value
            for value, group in self._group.items()
            if group in self.writes and self.writes[group][-1] > value
        )

    def changing_state(self) -> frozenset[str]:
        return frozenset(name for value, name in self._state.items() if value in self.writes)

    def bonds(self, last: Mapping[int, int]) -> Iterator[tuple[int, int]]:
        """The first and the last op of each run that has to stay in one part."""
        members = defaultdict(list)
        for value, group in self._group.items():
            members[group].append(value)
        for group, writes in self.writes.items():
            ends = [
                last[value]
                for value in members[group]
                if value in last and any(value < write < last[value] for write in writes)
            ]
            if group < 0:
                # It outlives the step, so it has one home.
                ends += [*writes, *(last.get(value, value) for value in members[group])]
                uses = (position for position, op in enumerate(self._ops) if group in op.reads)
                yield min(writes[0], next(uses, writes[0])), max(ends)
            elif ends:
                yield group, max(ends)


def written_by(op: Op) -> list[int]:
    if not has_schema(op.target):
        return []
    given = arguments_of(op.target, op.args, op.kwargs)
    names = [name for _, name in traits_of(op.target).written]
    if given.get("training") or given.get("use_input_stats"):
        names += STATISTICS
    return refs_in([argument for name, argument in given.items() if name in names])


def _aliased(op: Op, position: int, fakes: Mapping[int, Any]) -> list[int]:
    schema = schema_of(op.target) if has_schema(op.target) else None
    if schema is not None and any(result.alias_info for result in schema.returns):
        given = arguments_of(op.target, op.args, op.kwargs)
        return refs_in([given[a.name] for a in schema.arguments if a.alias_info])[:1]
    if op.target is operator.getitem or any(word in str(op.target) for word in _MAY_ALIAS):
        return list(op.reads[:1])
    own = _storages(fakes.get(position))
    return [value for value in op.reads if own & _storages(fakes.get(value))][:1]


def _storages(fake: Any) -> set[int]:
    tensors = (leaf for leaf in tree_leaves(fake) if isinstance(leaf, Tensor))
    return {storage_id(tensor) for tensor in tensors if not tensor.is_sparse}


def cut_points(
    ops: list[Op], outputs: list[int], forms: Mapping[int, Form], aliases: Aliases
) -> dict[int, int]:
    """Each position at which a cut can fall, and the bytes that would cross it."""
    last = last_uses(ops, outputs)
    crossing, barred = [0] * (len(ops) + 2), [0] * (len(ops) + 2)
    bonds = [*aliases.bonds(last), *_transforms(ops), *_plain_layers(ops)]
    for value, end in last.items():
        if value >= 0 and (form := forms.get(value)):
            size = prod(form.shape) * form.dtype.itemsize
            crossing[value + 1] += size
            crossing[end + 1] -= size
        elif value >= 0:
            bonds.append((value, end))
    for first, end in bonds:
        barred[first + 1] += 1
        barred[end + 1] -= 1
    totals = enumerate(zip(accumulate(crossing), accumulate(barred), strict=True))
    return {at: size for at, (size, bars) in totals if 0 < at < len(ops) and not bars}


def _plain_layers(ops: list[Op]) -> Iterator[tuple[int, int]]:
    """Such a layer is one op, beside a few that prepare it and would make an empty stage."""
    for position, (before, after) in enumerate(pairwise(ops)):
        is_one_call = before.visits and before.visits[-1:] == after.visits[-1:]
        if is_one_call and before.visits[-1].name in _ONE_OP_LAYERS:
            yield position, position + 1


def _transforms(ops: list[Op]) -> Iterator[tuple[int, int]]:
    """`vmap` and its kin appear as calls that switch a state of the process on and off."""
    opened = []
    for position, op in enumerate(ops):
        name = "" if has_schema(op.target) else getattr(op.target, "__name__", "")
        if "increment_nesting" in name or "_enter_" in name:
            opened.append(position)
        elif opened and ("decrement_nesting" in name or "_exit_" in name):
            yield opened.pop(), position
