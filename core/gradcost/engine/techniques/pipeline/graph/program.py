"""A model's forward pass as a flat list of ops.

Values are numbered. Op `i` makes value `i`, and what exists before the first op has a negative
number. A cut at `i` falls just before op `i`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradcost.engine.measure.recorder import Visit
from gradcost.engine.ops.forms import leaves
from gradcost.engine.techniques.pipeline.modes import Modes
from gradcost.engine.techniques.pipeline.nests import Nest

Values = dict[int, Any]


@dataclass(frozen=True, slots=True)
class Ref:
    value: int


@dataclass(frozen=True, slots=True)
class OwnDevice:
    """Stands for the device on which the model was exported."""


@dataclass(frozen=True)
class Child:
    """Call a child of a Sequential. Its argument is an earlier value, or else the model's input."""

    name: str
    state: tuple[str, ...]
    inputs: Nest | None = None


@dataclass(frozen=True)
class Assign:
    """Give a buffer or an attribute another tensor."""

    name: str


class Form(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True, kw_only=True)
class Op:
    target: Callable[..., Any] | Child | Assign
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    # The modules that were running, outermost first, and the user's line.
    visits: tuple[Visit, ...] = ()
    source: str | None = None
    modes: Modes = field(default_factory=Modes)

    @cached_property
    def reads(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys(refs_in((self.args, tuple(self.kwargs.values())))))

    @property
    def module(self) -> str | None:
        return next((visit.path for visit in self.visits[::-1] if visit.path is not None), None)


@dataclass(frozen=True, kw_only=True, eq=False)
class Program:
    ops: list[Op]
    # A value for each tensor of the model's input.
    inputs: list[int]
    state: dict[int, str]
    constants: dict[int, Tensor]
    # Without a nest, the one output value is the model's whole output.
    outputs: list[int]
    output_nest: Nest | None
    # Of each value that is a dense tensor whose shape does not depend on data.
    forms: dict[int, Form]
    # Where a cut can fall, and the bytes that cross it.
    cut_points: dict[int, int]
    # The values whose memory a later op writes to, and the state of which that is so.
    overwritten: frozenset[int]
    changing_state: frozenset[str]
    # Why the ops are a Sequential's children, if they are.
    export_error: str | None = None
    notes: tuple[str, ...] = ()

    def state_of(self, op: Op) -> list[str]:
        if isinstance(op.target, Child):
            return list(op.target.state)
        assigned = [op.target.name] if isinstance(op.target, Assign) else []
        return [self.state[value] for value in op.reads if value in self.state] + assigned

    def output(self, values: Values) -> Any:
        outputs = [values[value] for value in self.outputs]
        return outputs[0] if self.output_nest is None else self.output_nest.filled(outputs)


def refs_in(argument: Any) -> list[int]:
    return [ref.value for ref in leaves(argument, Ref)]


def resolved(argument: Any, values: Mapping[int, Any], device: torch.device) -> Any:
    kind = type(argument)
    if kind is Ref:
        return values[argument.value]
    if kind is list or kind is tuple:
        return kind([resolved(item, values, device) for item in argument])
    return device if kind is OwnDevice else argument


def last_uses(ops: list[Op], outputs: list[int]) -> dict[int, int]:
    """The model's output is read after the last op."""
    last = {value: position for position, op in enumerate(ops) for value in op.reads}
    return last | dict.fromkeys(outputs, len(ops))
