"""Measure what each op of a program costs, one op at a time.

Each op runs forward and backward on its real inputs, and its graph is dropped at once. So a model
can be surveyed on a device that holds neither its activations nor all of its weights.
"""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.multiprocessing.reductions import StorageWeakRef

from gradcost.engine.models.workload import mapped
from gradcost.engine.ops import estimating
from gradcost.engine.techniques.pipeline.graph.cut_points import written_by
from gradcost.engine.techniques.pipeline.graph.part import parts_of, run_op
from gradcost.engine.techniques.pipeline.graph.program import Child, Op, Program, Ref, Values
from gradcost.engine.techniques.pipeline.nests import take_apart
from gradcost.engine.techniques.pipeline.state import State, Tensors, is_trained, lent, like
from gradcost.engine.verify.generators import RandomState, all_generators

# The first pass also warms up. Later ones are made while the survey has taken less than this.
_MOST_PASSES = 5
_LEAST_PASSES = 2
_ENOUGH_SECONDS = 2.0


@dataclass(frozen=True, kw_only=True)
class OpCost:
    forward_seconds: float
    backward_seconds: float
    trained_bytes: int
    frozen_bytes: int
    # What it keeps for backward, and no earlier op does.
    saved_bytes: int


def survey(program: Program, state: State, inputs: object, device: torch.device) -> list[OpCost]:
    passes: list[list[OpCost]] = []
    started = time.perf_counter()
    with RandomState(all_generators(state.model, device)):
        while len(passes) < _LEAST_PASSES or (
            len(passes) < _MOST_PASSES
            and not estimating.is_on()
            and time.perf_counter() - started < _ENOUGH_SECONDS
        ):
            passes.append(_Pass(program, state, device).run(take_apart(inputs)[1]))
    # Like ops get one time, or noise would decide between the layers of a uniform stack.
    alike: dict[Hashable, list[OpCost]] = defaultdict(list)
    kinds = [_kind(program, position) for position in range(len(program.ops))]
    for costs in passes[1:]:
        for kind, cost in zip(kinds, costs, strict=True):
            alike[kind, cost.trained_bytes, cost.backward_seconds > 0].append(cost)
    return [
        _typical(cost, alike[kind, cost.trained_bytes, cost.backward_seconds > 0])
        for kind, cost in zip(kinds, passes[-1], strict=True)
    ]


def _kind(program: Program, position: int) -> Hashable:
    def described(argument: Any) -> Any:
        if isinstance(argument, Ref):
            return program.forms.get(argument.value, argument)
        return [*map(described, argument)] if isinstance(argument, tuple | list) else argument

    op = program.ops[position]
    return repr((op.target, described(op.args), described([*op.kwargs.values()]), op.modes))


def _typical(cost: OpCost, samples: list[OpCost]) -> OpCost:
    return replace(
        cost,
        forward_seconds=statistics.median_low(sample.forward_seconds for sample in samples),
        backward_seconds=statistics.median_low(sample.backward_seconds for sample in samples),
    )


class _Pass:
    def __init__(self, program: Program, state: State, device: torch.device) -> None:
        self._program, self._state, self._device = program, state, device
        self._saved: set[StorageWeakRef] = set()
        # What a call of the autograd engine costs, which a real backward pays only once.
        leaf = torch.ones(1, device=device, requires_grad=True)
        with torch.enable_grad():
            idle = [self._backward(leaf.view(1), [leaf], []) for _ in range(5)]
        self._idle_seconds = min(idle)

    def run(self, inputs: list[Tensor]) -> list[OpCost]:
        program, device = self._program, self._device
        (whole,) = parts_of(program, [])
        given = dict(zip(program.inputs, inputs, strict=True)) | program.constants
        values = {value: like(t, t.detach().to(device, copy=True)) for value, t in given.items()}
        costs = []
        for position, op in enumerate(program.ops):
            tensors = lent(self._state.read(program.state_of(op)), device, program.changing_state)
            values |= {v: tensors[program.state[v]] for v in op.reads if v in program.state}
            values[position], cost = self._measure(op, values, tensors)
            costs.append(cost)
            for value in (*whole.frees.get(position, ()), *(program.state.keys() & op.reads)):
                values.pop(value, None)
        return costs

    def _measure(self, op: Op, values: Values, tensors: Tensors) -> tuple[Any, OpCost]:
        weights = [tensor for tensor in tensors.values() if is_trained(tensor)]
        own = {value: values[value] for value in op.reads}
        leaves = [tensor for tensor in take_apart([*own.values()])[1] if tensor.requires_grad]
        # Autograd lets nothing write to a leaf.
        for value in op.reads if isinstance(op.target, Child) else written_by(op):
            own[value] = mapped(own[value], lambda t: t.clone() if t.requires_grad else t)
        held = {StorageWeakRef(t.untyped_storage()) for t in tensors.values() if not t.is_sparse}
        saved: dict[StorageWeakRef, int] = {}

        def note(tensor: Tensor) -> Tensor:
            if tensor.layout is torch.strided:
                saved[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with op.modes.entered(self._device), saved_tensors_hooks(note, lambda tensor: tensor):
            result, forward = self._timed(
                lambda: run_op(op, own, tensors, self._state, self._device)
            )
        torch.clear_autocast_cache()
        backward = self._backward(result, leaves, weights)
        new = saved.keys() - self._saved - held
        self._saved |= new
        cost = OpCost(
            forward_seconds=forward,
            backward_seconds=backward and max(backward - self._idle_seconds, 1e-7),
            trained_bytes=sum(_bytes(tensor) for tensor in weights),
            frozen_bytes=sum(_bytes(t) for t in tensors.values() if not is_trained(t)),
            saved_bytes=sum(saved[storage] for storage in new),
        )
        return mapped(result, _as_leaf), cost

    def _backward(self, result: Any, leaves: list[Tensor], weights: list[Tensor]) -> float:
        roots = [tensor for tensor in take_apart(result)[1] if tensor.grad_fn is not None]
        wanted = list({id(tensor): tensor for tensor in weights + leaves}.values())
        if not (roots and wanted):
            return 0.0
        seeds = [torch.ones_like(root) for root in roots]
        totals = [torch.zeros_like(weight) for weight in weights]

        def differentiate() -> None:
            gradients = torch.autograd.grad(roots, wanted, seeds, allow_unused=True)
            for total, gradient in zip(totals, gradients, strict=False):
                if gradient is not None:
                    total.add_(gradient)

        with torch.autocast(self._device.type, enabled=False):
            return self._timed(differentiate)[1]

    def _timed(self, work: Callable[[], Any]) -> tuple[Any, float]:
        if self._device.type != "cuda":
            start = estimating.clock()
            return work(), estimating.clock() - start
        with torch.cuda.device(self._device):
            before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            before.record()
            result = work()
            after.record()
            after.synchronize()
        return result, before.elapsed_time(after) / 1000


def _as_leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_() if tensor.requires_grad else tensor


def _bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()
