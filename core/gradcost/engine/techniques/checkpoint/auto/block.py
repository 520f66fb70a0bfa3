"""The `with` block: tell which calls train, give each its plan, and say when none will do."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain
from typing import Any, Self
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gradcost.engine.measure.recorder.private import in_compiled, in_node, uncompiled
from gradcost.engine.measure.recorder.sources import warn_at_users_line
from gradcost.engine.models.workload import has_lazy_layers
from gradcost.engine.techniques.checkpoint.auto import audit, messages
from gradcost.engine.techniques.checkpoint.auto.call import (
    Call,
    Load,
    NoLossError,
    own_loss,
    results_in,
)
from gradcost.engine.techniques.checkpoint.auto.entry import intercepted, is_lightning
from gradcost.engine.techniques.checkpoint.auto.fitting import Fit, Fits
from gradcost.engine.techniques.checkpoint.plan import CheckpointPlan
from gradcost.engine.techniques.checkpoint.planning import LAZY_LAYERS, strategy_of
from gradcost.engine.techniques.checkpoint.runtime.private import backward_pass
from gradcost.errors import BudgetWarning, CheckpointError, RecordingError
from gradcost.spec.techniques.checkpoint import Checkpoint, Policy
from gradcost.units import format_bytes

# A loop over time steps would be planned again at each of them, so it waits for the next step.
_MOST_PASSES_MIDWAY = 4

# The block whose model is running.
_inside = threading.local()


class _Waiting:
    """A forward pass that backward has not reached. Only its graph holds this."""

    def __init__(self, on_backward: Callable[["_Waiting"], None]) -> None:
        self._on_backward = on_backward
        # The latest backward pass that reached it.
        self.reached_by: int | None = None

    def __call__(self, _: object) -> None:
        self._on_backward(self)


class AutoCheckpoint:
    """What `auto_checkpoint` returns."""

    def __init__(self, model: nn.Module, strategy: Checkpoint, accumulates: bool) -> None:
        self._model, self._accumulates = model, accumulates
        self._fits = Fits(strategy)
        self._fit: Fit | None = None
        self._audit: audit.Audit | None = None
        self._waiting: WeakSet[_Waiting] = WeakSet()
        self._passes_per_step = 1
        # The latest backward pass, and how many forward passes it has reached.
        self._reached = (-1, 0)
        self._has_been_called = self._has_audited = False
        # Whether a graph has outlived a backward pass, and whether that is still to be said.
        self._keeps_graphs = self._owes_warning = False
        # Training passes so far, and their number at each optimizer's last step.
        self._passes = 0
        self._next_audit = 1
        self._updates: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
        self._said: set[str] = set()
        self._stack = ExitStack()

    @property
    def plan(self) -> CheckpointPlan | None:
        """The plan that the latest training pass followed. None before the first."""
        return None if self._fit is None else self._fit.plan

    @property
    def plannings(self) -> int:
        """How often it has planned."""
        return self._fits.plannings

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(intercepted(self._model, self._handle))
            stack.enter_context(register_optimizer_step_pre_hook(uncompiled(self._end_audit)))
            stack.enter_context(register_optimizer_step_post_hook(uncompiled(self._on_update)))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._stack.close()
        if error is not None and self._audit is not None:
            self._audit.stop()
            self._audit = None
        self._end_audit()
        has_trained = not self._has_been_called or _has_gradients(self._model.parameters())
        if error is None and not self._passes and has_trained:
            self._warn(messages.BYPASSED)

    def __str__(self) -> str:
        return str(
            self.plan
            or (
                "No training pass has been planned yet. Run one step inside the `with` block first."
            )
        )

    def _handle(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        outer = getattr(_inside, "block", None)
        if outer is self or in_node():
            return function(*args, **kwargs)
        self._has_been_called = True
        if not self._waiting or (self._audit and self._audit.has_backward):
            self._end_audit()
        if not self._trains():
            return function(*args, **kwargs)
        if outer is not None:
            raise CheckpointError(messages.NESTED)
        _inside.block = self
        try:
            return self._train(Call(self._model, function, args, kwargs, not self._waiting))
        finally:
            _inside.block = None

    def _trains(self) -> bool:
        return (
            torch.is_grad_enabled()
            and any(module.training for module in self._model.modules())
            and any(parameter.requires_grad for parameter in self._model.parameters())
        )

    def _train(self, call: Call) -> Any:
        args, kwargs = call.arguments
        load = call.load(max(self._passes_per_step, len(self._waiting) + 1), self._accumulates)
        try:
            fit = self._fits.known(load) or self._fitted(call, load)
        except NoLossError:
            return call.function(*args, **kwargs)
        self._fit = fit
        self._passes += 1
        # The loop may change its ways, so steps go on being measured, ever more rarely.
        if self._passes >= self._next_audit and call.is_first:
            fit.is_audited, self._next_audit = False, 2 * self._passes
        is_within = self._fits.is_within(fit)
        if not is_within:
            self._warn(
                self._sized(messages.OUT_OF_REACH, fit.peak_bytes + self._fits.outside_bytes)
            )
        obstacle = self._begin_audit(fit) if is_within and call.is_first else None
        with fit.plan:
            output = call.function(*args, **kwargs)
        if obstacle and not self._has_audited and own_loss(output) is None:
            self._warn(messages.LOSS_UNKNOWN.format(obstacle))
        if is_within and self._fits.budget_bytes is not None and fit.load.covers(load):
            more_bytes = (call.graph_bytes(output) - fit.graph_bytes) * load.passes
            if not self._fits.is_within(fit, more_bytes):
                self._warn(messages.GREW_BY_VALUES)
        waiting = _Waiting(self._on_backward)
        self._waiting.add(waiting)
        for node in {tensor.grad_fn for tensor in results_in(output) if tensor.grad_fn}:
            node.register_prehook(waiting)
        return output

    def _fitted(self, call: Call, load: Load) -> Fit:
        latest = self._fit
        if has_lazy_layers(self._model):
            raise CheckpointError(LAZY_LAYERS)
        if any(
            isinstance(item, Iterator) for item in (*call.arguments[0], *call.arguments[1].values())
        ):
            raise CheckpointError(messages.ITERATOR)
        if latest is not None and len(self._waiting) >= _MOST_PASSES_MIDWAY:
            self._warn(messages.SEVERAL_PASSES)
            return latest
        if in_compiled():
            self._warn(messages.UNCOMPILED, UserWarning)
        if self._audit is not None and self._audit.stop():
            self._audit = None
        try:
            fit = self._fits.add(call, load, latest)
        except RecordingError as error:
            if latest is None:
                raise RecordingError(f"{messages.NO_PROFILER} {error}") from None
            self._warn(messages.NOT_PLANNED_AGAIN)
            return latest
        if latest and not call.is_first and fit.plan.instructions is not latest.plan.instructions:
            self._warn(messages.SEVERAL_PASSES)
        return fit

    def _on_backward(self, waiting: _Waiting) -> None:
        is_again = waiting.reached_by not in (None, backward_pass())
        waiting.reached_by = backward_pass()
        if (is_again or torch.is_grad_enabled()) and not self._keeps_graphs and self._fit:
            self._keeps_graphs = True
            if self._audit is None and self._fits.budget_bytes is not None:
                self._fit.is_audited, self._owes_warning = False, True
        if waiting in self._waiting:
            self._waiting.remove(waiting)
            # Only those count that one backward pass reaches, and not a graph that is merely kept.
            number = backward_pass()
            self._reached = (number, 1 + (self._reached[1] if self._reached[0] == number else 0))
            self._passes_per_step = max(self._passes_per_step, self._reached[1])
            if self._audit is not None:
                self._audit.on_backward()

    def _begin_audit(self, fit: Fit) -> str | None:
        """Gives what is in the way. Of Lightning's step, planning sees all."""
        if fit.is_audited or self._fits.budget_bytes is None or is_lightning(self._model):
            return None
        if (obstacle := audit.obstacle()) is None:
            self._audit = audit.Audit(self._model)
        return obstacle

    def _end_audit(self, *_: object) -> None:
        if self._owes_warning:
            self._owes_warning = False
            self._warn(messages.GRAPH_KEPT)
        if self._audit is None or not self._audit.stop():
            return
        peak_bytes, fit, self._audit = self._audit.peak_bytes, self._fit, None
        if peak_bytes is None or fit is None:
            return
        fit.is_audited = self._has_audited = True
        more_bytes = peak_bytes - fit.peak_bytes - self._fits.outside_bytes
        # Or else the next plan, which fills the budget, would be over it by that much.
        if more_bytes > 0:
            is_over = self._fits.is_within(fit) and not self._fits.is_within(fit, more_bytes)
            self._fits.leave_room(more_bytes)
            if is_over:
                self._warn(self._sized(messages.WENT_OVER, peak_bytes))

    def _on_update(self, optimizer: Optimizer, *_: object) -> None:
        if self._updates.get(optimizer, 0) == self._passes and messages.BYPASSED not in self._said:
            own = set(map(id, self._model.parameters()))
            updated = chain.from_iterable(group["params"] for group in optimizer.param_groups)
            if _has_gradients(parameter for parameter in updated if id(parameter) in own):
                self._warn(messages.BYPASSED)
        self._updates[optimizer] = self._passes

    def _sized(self, message: str, peak_bytes: int) -> str:
        sizes = (peak_bytes, self._fits.budget_bytes or 0)
        return message.format(*(f"{size:,} bytes ({format_bytes(size)})" for size in sizes))

    def _warn(self, message: str, category: type[Warning] = BudgetWarning) -> None:
        if message not in self._said:
            warn_at_users_line(message, category)
            self._said.add(message)


def _has_gradients(parameters: Iterator[nn.Parameter]) -> bool:
    return any(parameter.grad is not None for parameter in parameters if parameter.is_leaf)


def auto_checkpoint(
    model: nn.Module,
    *,
    step_budget: int | str | None = None,
    policy: Policy | None = None,
    keep: Sequence[str] | None = None,
    accumulate: int = 1,
) -> AutoCheckpoint:
    """Plan on the first training batch, and follow the plan in every training forward pass.

        with gradcost.auto_checkpoint(model, step_budget="20GB") as auto:
            trainer.train()
        print(auto.plan)

    The keywords are those of `plan_checkpoints`. A share such as "50%" is of the first batch's
    plain step. A larger batch is planned again. Raises `BudgetError` if the first batch cannot meet
    the budget, and gives a `BudgetWarning` if a later one may not.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"auto_checkpoint() takes an nn.Module, but got {type(model).__name__}. "
            "For a trainer, pass its model."
        )
    strategy = strategy_of(step_budget, policy, keep, accumulate)
    # The wrapper has to see each pass once, and so stays outside those of planning.
    if isinstance(model, nn.parallel.DistributedDataParallel):
        model = model.module
    return AutoCheckpoint(model, strategy, accumulate > 1)
