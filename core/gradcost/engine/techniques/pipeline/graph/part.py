"""The ops between two cuts, and how to run them.

The ops are interpreted, not compiled into a module, so that each value is freed after its last
use, and a recording still sees the model's own modules and lines.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any

import torch

from gradcost.engine.measure.recorder import retracing
from gradcost.engine.techniques.pipeline.graph.program import (
    Assign,
    Child,
    Op,
    Program,
    Values,
    last_uses,
    resolved,
)
from gradcost.engine.techniques.pipeline.private import children_of
from gradcost.engine.techniques.pipeline.state import State, Tensors


@dataclass(frozen=True, kw_only=True)
class Part:
    program: Program
    index: int
    start: int
    stop: int
    # By the other part's index. A value goes from the part that makes it to each that reads it.
    receives: dict[int, list[int]]
    sends: dict[int, list[int]]
    # The model's inputs that it reads, and its state.
    inputs: list[int]
    state: list[str]
    constants: list[int]
    # After each op, the values that nothing needs any more.
    frees: dict[int, list[int]]

    @property
    def is_last(self) -> bool:
        return self.stop == len(self.program.ops)

    def run(self, values: Values, tensors: Tensors, state: State, device: torch.device) -> None:
        """`values` starts with what the part reads, and ends with what it sends or returns."""
        program = self.program
        values |= {v: tensors[name] for v, name in program.state.items() if name in tensors}
        values |= {v: program.constants[v].to(device) for v in self.constants}
        positions = range(self.start, self.stop)
        with retracing() as move:
            for modes, run in groupby(positions, lambda position: program.ops[position].modes):
                with ExitStack() as stack:
                    if (modes.grad, modes.autocast) != (None, None):
                        stack.enter_context(modes.entered(device))
                    for position in run:
                        op = program.ops[position]
                        # A child marks its own call.
                        move(op.visits[:1] if type(op.target) is Child else op.visits, op.source)
                        values[position] = run_op(op, values, tensors, state, device)
                        for value in self.frees.get(position, ()):
                            del values[value]


def run_op(op: Op, values: Values, tensors: Tensors, state: State, device: torch.device) -> Any:
    target, args = op.target, resolved(op.args, values, device)
    if isinstance(target, Child):
        return _call_child(target, args, tensors, state)
    if isinstance(target, Assign):
        tensors[target.name] = args[0]
        return None
    kwargs = {key: resolved(value, values, device) for key, value in op.kwargs.items()}
    try:
        return target(*args, **kwargs)
    except Exception as error:
        where = " at ".join(filter(None, (op.module or "the model", op.source)))
        error.add_note(f"The op is {target}, of {where}.")
        raise


def _call_child(target: Child, args: Sequence[Any], tensors: Tensors, state: State) -> Any:
    child = children_of(state.model)[target.name]
    assert child is not None
    own = {name: tensors[name] for name in target.state}
    with state.swapped(own):
        result = child(args[0] if target.inputs is None else target.inputs.filled(args))
    tensors.update(own)
    return result


def parts_of(program: Program, cuts: Sequence[int]) -> list[Part]:
    bounds = list(pairwise([0, *cuts, len(program.ops)]))
    reads = [_reads(program, start, stop) for start, stop in bounds]
    routes: dict[tuple[int, int], list[int]] = defaultdict(list)
    for index, (start, _) in enumerate(bounds):
        for value in sorted(value for value in reads[index] if 0 <= value < start):
            routes[bisect_right(cuts, value), index].append(value)
    parts = []
    for index, (start, stop) in enumerate(bounds):
        sends = {to: values for (origin, to), values in routes.items() if origin == index}
        kept = {value for values in sends.values() for value in values}
        kept.update(program.outputs if stop == len(program.ops) else ())
        names = [name for op in program.ops[start:stop] for name in program.state_of(op)]
        names += [program.state[value] for value in sorted(reads[index] & program.state.keys())]
        parts.append(
            Part(
                program=program,
                index=index,
                start=start,
                stop=stop,
                receives={origin: values for (origin, to), values in routes.items() if to == index},
                sends=sends,
                inputs=[value for value in program.inputs if value in reads[index]],
                state=list(dict.fromkeys(names)),
                constants=[value for value in program.constants if value in reads[index]],
                frees=_frees(program.ops[start:stop], start, kept),
            )
        )
    return parts


def _reads(program: Program, start: int, stop: int) -> set[int]:
    outputs = program.outputs if stop == len(program.ops) else ()
    return {value for op in program.ops[start:stop] for value in op.reads}.union(outputs)


def _frees(ops: list[Op], start: int, kept: set[int]) -> dict[int, list[int]]:
    ends = {start + offset: offset for offset in range(len(ops))} | last_uses(ops, [])
    frees = defaultdict(list)
    for value, offset in ends.items():
        if value not in kept:
            frees[start + offset].append(value)
    return dict(frees)


def routes_of(parts: Sequence[Part]) -> list[tuple[int, int]]:
    return [(part.index, reader) for part in parts for reader in part.sends]
