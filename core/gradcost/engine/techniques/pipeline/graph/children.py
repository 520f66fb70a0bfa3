"""The program of a Sequential that does not export: one op for each child, run as it is."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from gradcost.engine.measure.recorder import Visit
from gradcost.engine.models.workload import tensors_in
from gradcost.engine.techniques.pipeline import private
from gradcost.engine.techniques.pipeline.graph.program import Child, Op, Program, Ref
from gradcost.engine.techniques.pipeline.nests import take_apart
from gradcost.engine.techniques.pipeline.state import State
from gradcost.engine.verify.state import undisturbed
from gradcost.system.printable import printable


def is_chain(model: nn.Module) -> bool:
    """Whether calling the model does nothing but call its children in turn."""
    hooks = private.forward_hooks(model) + private.backward_hooks(model)
    runs_children = getattr(model.forward, "__func__", None) is nn.Sequential.forward
    return runs_children and not hooks and len(private.children_of(model)) > 0


def by_children(state: State, inputs: object, export_error: str) -> Program:
    """Runs the model once, to see what passes between its children."""
    model = state.model
    (argument,) = call_arguments(inputs)
    nest, tensors = take_apart(argument)
    given = [-1 - index for index in range(len(tensors))]
    root = Visit(0, type(model).__name__, "", None)
    ops = [
        Op(
            target=Child(name, tuple(state.within(name)), None if position else nest),
            args=(Ref(position - 1),) if position else tuple(map(Ref, given)),
            visits=(root, Visit(position + 1, type(child).__name__, printable(name), None)),
        )
        for position, (name, child) in enumerate(private.children_of(model).items())
    ]
    with undisturbed(model, state.device), torch.no_grad():
        sizes, overwritten = _try(model, nest.filled([t.detach().clone() for t in tensors]))
    changing = {
        name for name, tensor in state.read().items() if not isinstance(tensor, nn.Parameter)
    }
    barred = _between_sharers(ops, changing)
    return Program(
        ops=ops,
        inputs=given,
        state={},
        constants={},
        outputs=[len(ops) - 1],
        output_nest=None,
        forms={},
        cut_points={at: sizes[at - 1] for at in range(1, len(ops)) if at not in barred},
        overwritten=frozenset(overwritten | (set(given) if -1 in overwritten else set())),
        changing_state=frozenset(changing),
        export_error=export_error,
    )


def call_arguments(inputs: object) -> tuple[object, ...]:
    """A Sequential takes one argument, so several stand for a tuple or a dict of them."""
    if type(inputs) is tuple and len(inputs) == 1:
        return inputs
    return (inputs["input"],) if isinstance(inputs, dict) and [*inputs] == ["input"] else (inputs,)


def _try(model: nn.Module, value: object) -> tuple[list[int], set[int]]:
    """The bytes of each child's output, and the values that a later child writes to."""
    sizes, overwritten = [], set()
    sharing: list[int] = []
    for position, child in enumerate(private.children_of(model).values()):
        assert child is not None
        before = take_apart(value)[1]
        versions = [private.version_of(tensor) for tensor in before]
        sharing.append(position - 1)
        value = child(value)
        if versions != [private.version_of(tensor) for tensor in before]:
            overwritten.update(sharing)
        after = tensors_in(value)
        if not _addresses(before) & _addresses(after):
            sharing = []
        sizes.append(sum(tensor.numel() * tensor.element_size() for tensor in after))
    return sizes, overwritten


def _addresses(tensors: list[Tensor]) -> set[int]:
    return {t.untyped_storage().data_ptr() for t in tensors if t.layout is torch.strided}


def _between_sharers(ops: list[Op], changing: set[str]) -> set[int]:
    """A buffer has one home, so the children that share one stay together."""
    users = defaultdict(list)
    for position, op in enumerate(ops):
        assert isinstance(op.target, Child)
        for name in changing.intersection(op.target.state):
            users[name].append(position)
    return {at for positions in users.values() for at in range(positions[0] + 1, positions[-1] + 1)}
