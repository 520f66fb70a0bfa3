"""Find the steps of a loop that is not gradcost's, and decide which to record.

A step lasts from one update of the optimizer to the next, so it has all that the loop does: loading
data, accumulating, evaluating. The first one begins with the watch, and is the warm-up.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gradcost.engine.measure import current, schedule
from gradcost.engine.measure.boundaries import Boundaries, warn_if_endless
from gradcost.engine.measure.history import TrackedStep
from gradcost.engine.measure.leaks.roots import frame_variables
from gradcost.engine.measure.loop_owners import LoopOwners
from gradcost.engine.measure.recorder import private, running
from gradcost.engine.measure.recorder.devices import Cpu, device_for
from gradcost.engine.measure.recorder.following import Follower, following
from gradcost.engine.measure.recorder.lines import remove_retired
from gradcost.engine.measure.tracker import StepKind, Tracker
from gradcost.engine.measure.workers import workers_paused
from gradcost.engine.ops.private import import_compiler
from gradcost.engine.out_of_memory import is_out_of_memory
from gradcost.errors import RecordingError

_WATCHED_TWICE = (
    "This loop is already being watched, by `gradcost run`, the pytest marker or an outer "
    "gradcost.watch, and only one can watch at a time. Remove this gradcost.watch, or the other."
)
_PROFILER_IS_TAKEN = (
    "torch.profiler or gradcost.record is running, and torch allows only one at a time. "
    "Move gradcost.watch outside that block."
)


class Watcher(Follower):
    def __init__(
        self,
        steps: int | None,
        outermost: FrameType | None = None,
        *,
        device: torch.device | str | None = None,
        is_exhaustive: bool = False,
    ) -> None:
        """Variables are named up to the frame `outermost`.

        With `is_exhaustive` every step is recorded, and unused models do not count.
        """
        self.steps, self.is_exhaustive = steps, is_exhaustive
        self.owners = LoopOwners(partial(frame_variables, outermost), only_used=is_exhaustive)
        self.tracker = Tracker(Cpu() if device is None else device_for(device))
        self.is_done = self.saw_other_thread = False
        # What ran after the last whole step, and the error that ended it.
        self.rest: TrackedStep | None = None
        self.ran_out = self.failed_unrecorded = self.has_missed_calls = False
        self._is_device_settled = device is not None
        self.boundaries = Boundaries()
        self._evaluations = schedule.Evaluations()
        self._thread = threading.get_ident()
        self._whole, self._following, self._first_step = ExitStack(), ExitStack(), ExitStack()
        self._is_following = self._is_timed = self._may_resume = self._is_busy = False
        # Whether a step has ended where no recording can, and whether it prolongs the first.
        self._pending: bool | None = None
        self._calls, self._first_passes = schedule.RecordedCalls(), 0

    def start(self) -> None:
        if current.watcher is not None:
            raise RecordingError(_WATCHED_TWICE)
        running.ask_for_profiler()
        if running.is_taken():
            raise RecordingError(_PROFILER_IS_TAKEN)
        # So that compiled functions can be told from the start. Any optimizer imports it anyway.
        import_compiler()

        current.set_watcher(self)
        running.before_taking.append(self._give_way)
        self._whole.callback(running.before_taking.remove, self._give_way)
        self._whole.enter_context(
            register_optimizer_step_post_hook(private.uncompiled(self._on_update))
        )
        self._whole.enter_context(
            register_optimizer_step_pre_hook(private.uncompiled(running.meet_optimizer))
        )
        with self._working():
            self._begin_first_step()

    def stop(self, error: BaseException | None = None) -> None:
        """`error` is what ended the loop."""
        try:
            if not self.is_done and self._pending is not None and error is None:
                self._end_step(self._pending)
            if not self.is_done:
                self._take_rest(is_out_of_memory(error))
        finally:
            self.leave_off()
            self._whole.close()
            current.set_watcher(None)

    def leave_off(self) -> None:
        """All but the optimizer's hook, which must not go while torch is calling it."""
        self.is_done = True
        try:
            self.tracker.abandon()
        finally:
            self._first_step.close()
            self._follow(False)
            remove_retired()

    def step(self) -> None:
        if self._is_own():
            self._reach_end(self.boundaries.after_call())

    @contextmanager
    def aside(self) -> Iterator[None]:
        self._give_way()
        was_busy, self._is_busy = self._is_busy, True
        try:
            yield
        finally:
            self._is_busy = was_busy

    def on_step(self) -> None:
        """After each step, and before the next is watched."""

    def on_device(self) -> None:
        """A model has turned up on a GPU."""

    def on_error(self, error: RecordingError) -> None:
        raise error

    def before_compiled(self) -> None:
        self.enter(None)

    def enter(self, module: nn.Module | None) -> None:
        if self._is_busy or not self._is_own():
            return
        is_training = torch.is_grad_enabled()
        self._calls.total += 1
        self._calls.idle = 0 if is_training else self._calls.idle + 1
        if running.is_in_module() or private.in_node():
            self._evaluations.note_call(False, self.tracker.history)
            return
        with self._working():
            if self._pending is not None:
                self._end_step(self._pending)
            if module is not None and not (self._is_device_settled or self.is_done):
                self._move_to(next(module.parameters(), None))
            # A data set's transforms are modules too.
            has_weights = module is None or next(module.parameters(), None) is not None
            self._evaluations.note_call(is_training and has_weights, self.tracker.history)
            if self.is_done:
                return
            if self._is_timed:
                self._look_for_evaluation()
            elif self.tracker.is_recording:
                self._limit_recording()
            elif is_training and self._may_resume and not running.is_taken():
                self._may_resume = False
                self.tracker.resume()

    def _look_for_evaluation(self) -> None:
        if self._evaluations.is_training:
            self._follow(False)
        elif self._evaluations.has_begun(self.tracker.history):
            self.tracker.stop_meter()
            if not running.is_taken():
                self._is_timed = False
                self.tracker.resume()

    def _before_call(self, is_backward: bool) -> None:
        if self._is_busy:
            return
        if is_backward and not self.tracker.history.steps:
            self._first_passes += 1
            warn_if_endless(self._first_passes)
        self._calls.total += 1
        # Without gradients and outside any module, it is most likely the optimizer's.
        self._calls.idle += torch.is_grad_enabled() and not running.is_in_module()
        if self._calls.are_too_many and not (running.is_in_module() or private.in_node()):
            with self._working():
                self._limit_recording()

    def _limit_recording(self) -> None:
        if self._calls.are_too_many:
            self._interrupt(may_resume=self._calls.have_long_been_idle)

    def _interrupt(self, may_resume: bool) -> None:
        self._may_resume, self.has_missed_calls = may_resume, True
        self._calls = schedule.RecordedCalls()
        self.tracker.interrupt()

    def _give_way(self) -> None:
        if self._is_busy or not self._is_own():
            return
        with self._working():
            if self.tracker.is_recording:
                self._interrupt(may_resume=True)
            else:
                self.tracker.stop_meter()

    def _on_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        # An optimizer may wrap another.
        if self._is_own() and private.optimizer_depth(sys._getframe()) <= 1:
            with self._working():
                self.owners.add_optimizer(optimizer)
                if not (self._is_device_settled or private.in_node()):
                    self._move_to(_first_parameter(optimizer))
                is_inner = self.owners.is_inner(optimizer)
            if not (self.is_done or is_inner):
                self._reach_end(self.boundaries.after_update(id(_first_parameter(optimizer))))

    def _is_own(self) -> bool:
        """On a GPU, a step inside backward runs on one of autograd's threads."""
        is_own = threading.get_ident() == self._thread or private.in_node()
        self.saw_other_thread |= not is_own
        return is_own and not self.is_done

    def _reach_end(self, prolongs_first: bool | None) -> None:
        # While a CUDA graph is captured nothing runs, and waiting for the GPU is an error.
        is_captured = (
            self.tracker.device.torch.type == "cuda" and torch.cuda.is_current_stream_capturing()
        )
        if prolongs_first is None or is_captured:
            return
        if private.in_node() or private.in_compiled() or running.is_in_module():
            self._pending = prolongs_first and self._pending is not False
            self._follow(True)
        else:
            with self._working():
                self._end_step(prolongs_first)

    def _end_step(self, prolongs_first: bool) -> None:
        self._pending = None
        is_quick = not (
            self.tracker.is_recording
            or schedule.has_census(self.tracker.history.steps + 1, self.steps)
        )
        with nullcontext() if is_quick else workers_paused():
            self._turn(prolongs_first)

    def _turn(self, prolongs_first: bool) -> None:
        tracker, history = self.tracker, self.tracker.history
        if not history.steps:
            self.owners.find_models()
        tracker.end_step(prolongs_first and history.steps > 0)
        self._first_step.close()
        self._calls, self._may_resume = schedule.RecordedCalls(), False
        # The warm-up alone would say nothing of the loop.
        last = self.steps and max(self.steps, tracker.device.warm_up_steps + 1)
        self.is_done = history.steps == last
        if schedule.has_census(history.steps, last, self.is_exhaustive) or not (
            self._is_timed or self.is_exhaustive
        ):
            tracker.settle()
        elif self.is_exhaustive:
            tracker.settle(is_thorough=False)
        if self.is_done:
            self.leave_off()
        self.on_step()
        if not self.is_done:
            self._begin_step(last)

    def _begin_step(self, last: int | None) -> None:
        history = self.tracker.history
        if history.steps < self.tracker.device.warm_up_steps:
            kind: StepKind = "warm-up"
        else:
            is_recorded = self.is_exhaustive or schedule.is_recorded(history, last)
            kind = "recorded" if is_recorded else "timed"
        self._is_timed = kind == "timed"
        self._evaluations.begin_step()
        self._follow(not self._is_timed or self._evaluations.is_looked_for(history))
        self.tracker.begin_step(kind, schedule.is_metered(history) and not running.is_taken())

    def _begin_first_step(self) -> None:
        self._is_timed = False
        self.tracker.join(self.owners, self._before_call)
        self._first_step.enter_context(self.tracker.registrations.watched())
        self._follow(True)
        self.tracker.begin_step("warm-up")

    def _move_to(self, parameter: torch.Tensor | None) -> None:
        """The CPU is watched until a model turns up elsewhere."""
        if parameter is not None and parameter.device.type not in ("cpu", "meta"):
            self._is_device_settled = True
            old, self.tracker = self.tracker, Tracker(device_for(parameter.device))
            old.abandon()
            self._first_step.close()
            self.tracker.registrations, self.tracker.ignored = old.registrations, old.ignored
            self.boundaries = Boundaries()
            self._begin_first_step()
            self.on_device()

    def _take_rest(self, has_run_out: bool) -> None:
        self._is_busy = True
        if has_run_out and not self._is_device_settled and torch.cuda.is_initialized():
            # It did not get as far as calling a model.
            self._move_to(torch.empty(0, device="cuda"))
        if has_run_out:
            self.owners.find_models()
        if has_run_out and not self.tracker.is_recording:
            self.failed_unrecorded = True
            self.tracker.resume()
        self.rest = self.tracker.abandon("end" if has_run_out else "failure")
        self.ran_out = has_run_out or (
            self.rest is not None and self.rest.analysis.failed is not None
        )

    def _follow(self, is_wanted: bool) -> None:
        if is_wanted and not self._is_following:
            self._following.enter_context(following(self))
        elif not is_wanted:
            self._following.close()
        self._is_following = is_wanted

    @contextmanager
    def _working(self) -> Iterator[None]:
        """gradcost's own torch calls are none of the loop's."""
        was_busy, self._is_busy = self._is_busy, True
        try:
            yield
        except RecordingError as error:
            with suppress(RecordingError):
                self.leave_off()
            self.on_error(error)
        finally:
            self._is_busy = was_busy


def _first_parameter(optimizer: torch.optim.Optimizer) -> torch.Tensor | None:
    return next((p for group in optimizer.param_groups for p in group["params"]), None)
