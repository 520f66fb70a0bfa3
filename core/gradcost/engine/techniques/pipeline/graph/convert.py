"""Turn an exported graph into a program.

Export wraps each `no_grad` and `autocast` block in a graph of its own. These are laid out flat,
with the modes on each op, so that a cut can fall inside one.
"""

import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from gradcost.engine.measure.recorder import Visit
from gradcost.engine.ops.private import tree_map_only
from gradcost.engine.techniques.pipeline.graph.cut_points import Aliases, cut_points
from gradcost.engine.techniques.pipeline.graph.export_guard import PLACE, NotExportableError
from gradcost.engine.techniques.pipeline.graph.program import (
    Assign,
    Form,
    Op,
    OwnDevice,
    Program,
    Ref,
)
from gradcost.engine.techniques.pipeline.modes import Modes
from gradcost.engine.techniques.pipeline.nests import Nest
from gradcost.engine.techniques.pipeline.private import ASSERT_METADATA
from gradcost.engine.techniques.pipeline.state import State

aten = torch.ops.aten

_CASTS = (aten.to.dtype, aten.to.device, aten.to.dtype_layout)


class Converter:
    def __init__(
        self, places: Sequence[tuple[tuple[Visit, ...], str | None]], device: torch.device
    ) -> None:
        self._places = places
        self._device = device
        self._ops: list[Op] = []
        # The fake result of each value.
        self._fakes: dict[int, Any] = {}
        self._state: dict[int, str] = {}
        self._inputs: list[int] = []

    def program(
        self, graph: ExportedProgram, state: State, output: Nest, assigned: list[str]
    ) -> Program:
        specs = graph.graph_signature.input_specs
        values = [-1 - index for index in range(len(specs))]
        constants = {
            value: _constant(graph.constants[spec.target])
            for value, spec in zip(values, specs, strict=True)
            if spec.target is not None
        }
        given = [value for value in values if value not in constants]
        self._state = dict(zip(given, state.slots, strict=False))
        self._inputs = given[len(self._state) :]
        results = self._inline(graph.graph_module, [Ref(value) for value in values], Modes())
        outputs = [result.value for result in results]
        count = len(outputs) - len(assigned)
        for name, value in zip(assigned, outputs[count:], strict=True):
            self._assign(name, value, state)
        ops, moved = _with_assignments_in_place(self._ops, self._state)
        fakes = {moved.get(value, value): fake for value, fake in self._fakes.items()}
        outputs = [moved.get(value, value) for value in outputs[:count]]
        forms = {value: form for value, fake in fakes.items() if (form := _form(fake))}
        aliases = Aliases(ops, fakes, self._state)
        return Program(
            ops=ops,
            inputs=self._inputs,
            state=self._state,
            constants=constants,
            outputs=outputs,
            output_nest=output,
            forms=forms,
            cut_points=cut_points(ops, outputs, forms, aliases),
            overwritten=aliases.overwritten(),
            changing_state=aliases.changing_state(),
        )

    def _assign(self, name: str, value: int, state: State) -> None:
        read = {v for op in self._ops for v in op.reads}
        is_read = any(self._state.get(v) == name for v in read)
        if is_read or name in dict(state.model.named_buffers()):
            self._ops.append(Op(target=Assign(name), args=(Ref(value),)))
        # What is made from weights alone, as by `weight_norm` or a cache, is simply made anew.
        elif self._needs_input(value):
            raise NotExportableError(
                f"it stores a result in the attribute {name}, which no other stage could read "
                "(return it instead)"
            )

    def _needs_input(self, value: int) -> bool:
        needed = {value}
        for position in reversed(range(len(self._ops))):
            needed.update(self._ops[position].reads if position in needed else ())
        return not needed.isdisjoint(self._inputs)

    def _inline(self, module: GraphModule, arguments: list[Any], modes: Modes) -> Any:
        known: dict[Node, Any] = {}
        unbound = iter(arguments)
        for node in module.graph.nodes:
            args, kwargs = self._argument((node.args, node.kwargs), known)
            if node.op == "output":
                return args[0]
            if node.op == "placeholder":
                known[node] = argument = next(unbound)
                if isinstance(argument, Ref):
                    self._fakes.setdefault(argument.value, node.meta.get("val"))
            elif node.op == "get_attr":
                known[node] = reduce(getattr, str(node.target).split("."), module)
            else:
                known[node] = self._call(node, args, kwargs, modes)
        raise AssertionError("A graph ends with its output.")

    def _call(self, node: Node, args: Any, kwargs: dict[str, Any], modes: Modes) -> Any:
        target: Any = node.target
        if target is torch.ops.higher_order.wrap_with_set_grad_enabled:
            return self._inline(args[1], args[2:], replace(modes, grad=args[0]))
        if target is torch.ops.higher_order.wrap_with_autocast:
            if args[0] == self._device.type:
                modes = replace(modes, autocast=args[2], dtype=args[1])
            return self._inline(args[4], args[5:], modes)
        if target is operator.getitem and not isinstance(args[0], Ref):
            return args[0][args[1]]
        if target is ASSERT_METADATA:
            return None
        if target in _CASTS and self._is_idle_cast(node, args[0]):
            return args[0]
        # The same where a view is possible. Real kernels may leave other strides than fake ones.
        target = aten.reshape.default if target is aten.view.default else target
        index = node.meta.get("custom", {}).get(PLACE)
        around = (self._ops[-1].visits, self._ops[-1].source) if self._ops else ((), None)
        visits, source = around if index is None else self._places[index]
        self._fakes[len(self._ops)] = node.meta.get("val")
        self._ops.append(
            Op(target=target, args=args, kwargs=kwargs, visits=visits, source=source, modes=modes)
        )
        return Ref(len(self._ops) - 1)

    def _is_idle_cast(self, node: Node, argument: Ref) -> bool:
        """Export names a weight after such a cast from then on, and it would be sent as a value."""
        before, after = self._fakes[argument.value], node.meta["val"]
        is_same = (before.dtype, before.device) == (after.dtype, after.device)
        copies = True in (*node.args[1:], node.kwargs.get("copy")) or "memory_format" in node.kwargs
        return argument.value in self._state and is_same and not copies

    def _argument(self, given: Any, known: dict[Node, Any]) -> Any:
        if isinstance(given, Node):
            return known[given]
        if isinstance(given, dict):
            return {key: self._argument(value, known) for key, value in given.items()}
        if isinstance(given, tuple | list):
            items = [self._argument(item, known) for item in given]
            return tuple(items) if isinstance(given, tuple) else items
        is_own = isinstance(given, torch.device) and given.type == self._device.type
        return OwnDevice() if is_own else given


def _constant(tensor: Any) -> Tensor:
    if type(tensor) is not Tensor:
        raise NotExportableError("it makes a tensor in a way that export does not follow")
    return tensor.cpu()


def _form(fake: Any) -> Form | None:
    if not isinstance(fake, Tensor) or fake.layout is not torch.strided:
        return None
    is_static = all(isinstance(size, int) for size in fake.shape)
    return Form(tuple(fake.shape), fake.dtype) if is_static else None


def _with_assignments_in_place(
    ops: list[Op], state: dict[int, str]
) -> tuple[list[Op], dict[int, int]]:
    """Left at the end, an assignment would tie the last part to the one that reads the buffer.

    Also gives each value's new number.
    """
    values = {name: value for value, name in state.items()}

    def place(position: int) -> tuple[int, int]:
        target = ops[position].target
        if not isinstance(target, Assign):
            return position, 0
        readers = (i for i, op in enumerate(ops) if values[target.name] in op.reads)
        return max([*readers, *ops[position].reads]), 1

    order = sorted(range(len(ops)), key=place)
    moved = {old: new for new, old in enumerate(order)}

    def renumbered(op: Op) -> Op:
        args, kwargs = tree_map_only(
            Ref, lambda ref: Ref(moved.get(ref.value, ref.value)), (op.args, op.kwargs)
        )
        return replace(op, args=args, kwargs=kwargs)

    return [renumbered(ops[old]) for old in order], moved
