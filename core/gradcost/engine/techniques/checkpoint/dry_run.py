"""Run the user's step for planning's sake, as often as needed, and leave the model as it was."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from gradcost.engine.measure import current
from gradcost.engine.measure.collector import collector_paused
from gradcost.engine.measure.recorder.allocations import Allocations
from gradcost.engine.measure.recorder.live_tensors import nodes_behind
from gradcost.engine.models.workload import one_number
from gradcost.engine.techniques.checkpoint import sharded
from gradcost.engine.techniques.checkpoint.heap import Heap
from gradcost.engine.techniques.checkpoint.plan import CheckpointPlan, Follower, Instructions
from gradcost.engine.techniques.checkpoint.planner.graph import Graph
from gradcost.engine.techniques.checkpoint.probe import Probe
from gradcost.engine.techniques.checkpoint.runtime import private
from gradcost.engine.techniques.checkpoint.runtime.tape import Choices, Tape
from gradcost.engine.techniques.checkpoint.state import State
from gradcost.engine.techniques.checkpoint.surroundings import MOST_ELEMENTS, Surroundings
from gradcost.engine.techniques.checkpoint.survey import Survey
from gradcost.engine.techniques.checkpoint.timeline import Mark, add_events
from gradcost.errors import SpecError
from gradcost.profile import CheckpointSummary

Loss = Callable[[], Tensor]
Around = Callable[[], AbstractContextManager[object]]

# Forward passes in which to notice that steps differ, and in which to look for the largest.
_PROBES = 4
_MOST_PROBES = 10


class DryRun:
    """`losses` are the slices of one step. Their gradients add up.

    `finish` makes the loss from what they return, and is no part of the plan. What `roots`, the
    model and the hooks lead to is put back as well, once all runs have ended.
    """

    def __init__(
        self,
        model: nn.Module,
        losses: Sequence[Callable[[], Any]],
        device: torch.device,
        *,
        finish: Callable[[Any], Tensor] | None = None,
        roots: Sequence[object] = (),
        frees_gradients: bool = False,
    ) -> None:
        self.model = model
        self.paths = {module: path for path, module in model.named_modules()}
        self.state = State(model, device)
        self.heap = Heap(device)
        self.steps_differ = False
        # None until a survey has run.
        self.checkpoints_itself: bool | None = None
        self._losses, self._finish, self._roots = losses, finish, roots
        # As an optimizer does that steps in backward.
        self._frees_gradients = frees_gradients
        self._has_run_backward = False
        self.is_sharded = sharded.is_sharded(model)
        self._rewind = self.state.saved()
        self._leaves: dict[int, Tensor] = {}
        self._cleanup = ExitStack()

    @contextmanager
    def undone(self) -> Iterator[None]:
        with current.kept_out(), self._cleanup, torch.enable_grad():
            if self.is_sharded:
                self._cleanup.enter_context(sharded.by_itself(self.model))
            if self._roots:
                self._spare_surroundings()
            self._cleanup.callback(self._rewind)
            # Or else backward would run into the graph of the user's own last pass, and free it.
            if self.state.detach_attributes():
                self._rewind = self.state.saved()
            for parameter in self.model.parameters():
                self._set_aside(parameter)
            yield

    def forward(self, around: Around = nullcontext) -> Tensor:
        self._rewind()
        try:
            return _forward(self._losses[-1], around, self._finish)
        finally:
            self._end_pass()

    def largest_forward(self) -> Graph:
        """A dry survey of the largest of a few steps. Later runs start from its state."""
        outlines: list[object] = []
        most_bytes = 0
        while len(outlines) < (_MOST_PROBES if self.steps_differ else _PROBES):
            rewind = self.state.saved()
            probe = self._probed()
            outlines.append(probe.outline)
            # A first step also fills caches. So it is not compared, and on a tie it loses.
            self.steps_differ |= len(outlines) > 2 and outlines[-1] != outlines[-2]
            if probe.saved_bytes >= most_bytes:
                most_bytes, self._rewind = probe.saved_bytes, rewind
        self._rewind()
        return self._surveyed(None)

    def find_writes(self) -> set[str]:
        """For runs that no planner precedes, so that they can be undone. Gives the ops' names."""
        # A fault of the model's own comes up again.
        with suppress(Exception):
            return {op for _, op, _ in self._probed().outline}
        with suppress(Exception):
            self.forward(self.state.watching)
        return set()

    def full_survey(self, choices: Choices) -> Graph:
        self._rewind()
        return self._surveyed(choices)

    def warm_up(self, around: Around) -> None:
        """Without a profiler, under which compiling is slow."""
        self._rewind()
        with self._cleared():
            for loss in self._losses:
                self._differentiate(loss, around)

    def peak_bytes(self, around: Around) -> int:
        """Never of the first backward pass, which may fill caches."""
        if not self._has_run_backward:
            self._measure(around)
        return self._measure(around)

    def measured_plan(
        self, instructions: Instructions, known_bytes: int | None, **facts: Any
    ) -> CheckpointPlan:
        """`facts` are the fields of its summary that the planner knows. The others are None."""
        peak_bytes = known_bytes or self.peak_bytes(Follower(instructions, self.model))
        unknown = dict.fromkeys(CheckpointSummary.model_fields.keys() - {"kind"})
        summary = CheckpointSummary(**unknown | facts | {"measured_peak_bytes": peak_bytes})
        return CheckpointPlan(instructions, summary, self.model)

    def _spare_surroundings(self) -> None:
        surroundings = Surroundings([*self._roots, self.model, *private.global_module_hooks()])
        self._cleanup.callback(surroundings.restore)
        for tensor in filter(private.is_plain, surroundings.tensors):
            if tensor.requires_grad:
                # A reentrant checkpoint hides its leaves from the graph.
                if tensor.is_leaf:
                    self._set_aside(tensor)
            elif tensor.untyped_storage().nbytes() <= MOST_ELEMENTS * tensor.element_size():
                self.state.before_write(tensor)

    def _measure(self, around: Around) -> int:
        self._rewind()
        allocations: Allocations[None] = Allocations(self.state.device)
        with allocations.watched(), self._cleared():
            for loss in self._losses:
                self._differentiate(loss, around)
        return allocations.peak_bytes

    def _probed(self) -> Probe:
        probe = Probe(self.paths, self.state, self.heap)
        with collector_paused(), self._cleared():
            _forward(self._losses[-1], probe.running, self._finish)
            self.state.detach_attributes()
        return probe

    def _surveyed(self, choices: Choices | None) -> Graph:
        allocations: Allocations[Mark] = Allocations(self.state.device)
        survey = Survey(choices, self.paths, self.state, allocations, self.heap)
        with allocations.watched(), self._cleared():
            if choices is None:
                self._look_into(_forward(self._losses[-1], survey.running, self._finish))
            else:
                for loss in self._losses[:-1]:
                    self._differentiate(loss, Tape(choices, self.paths).running)
                self._differentiate(self._losses[-1], survey.running)
        add_events(survey.graph, allocations.events)
        return survey.graph

    def _look_into(self, loss: Tensor) -> None:
        if self.checkpoints_itself is None:
            nodes = nodes_behind([loss.grad_fn])
            self.checkpoints_itself = any(map(private.is_checkpointed, nodes))

    def _differentiate(self, compute_loss: Loss, around: Around) -> None:
        loss = _forward(compute_loss, around, self._finish)
        for node in nodes_behind([loss.grad_fn]):
            if type(node).__name__ == "AccumulateGrad":
                self._set_aside(node.variable)
        loss.backward()
        self._has_run_backward = True

    def _set_aside(self, leaf: Tensor) -> None:
        """Its gradient, and its hooks that run on a finished gradient: they may be an optimizer."""
        if id(leaf) not in self._leaves:
            self._leaves[id(leaf)] = leaf
            hooks = private.accumulation_hooks(leaf)
            self._cleanup.callback(hooks.update, dict(hooks))
            self._cleanup.callback(setattr, leaf, "grad", leaf.grad)
            hooks.clear()
            leaf.grad = None
            if self._frees_gradients and leaf.requires_grad and isinstance(leaf, nn.Parameter):
                hook = leaf.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))
                self._cleanup.callback(hook.remove)

    def _end_pass(self) -> None:
        if self.is_sharded:
            sharded.end_pass(self.model)

    @contextmanager
    def _cleared(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._end_pass()
            for leaf in self._leaves.values():
                leaf.grad = None
            # The collector is paused, so the step's cycles are all in the youngest generation.
            gc.collect(0)


def _forward(compute_loss: Loss, around: Around, finish: Callable[[Any], Tensor] | None) -> Tensor:
    with around():
        result = compute_loss()
    loss = one_number(
        result if finish is None else finish(result),
        "compute_loss: should return the loss as one number, but its result is of {}. "
        "Pass a function such as lambda: loss_fn(model(x), y), and leave out backward().",
    )
    if loss.grad_fn is None:
        raise SpecError(
            "The loss is computed from no trainable parameter, so there is no backward to plan. "
            "Unfreeze a parameter, and do not compute the loss under torch.no_grad."
        )
    return loss
