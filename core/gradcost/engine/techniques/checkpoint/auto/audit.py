"""Measure one of the loop's own steps, which has what planning cannot see, such as its loss.

torch's profiler cannot be stopped from inside backward. So the end of backward is only noted, and
the measurement is read when the loop next comes by: at its optimizer, or at the model.
"""

import os
import sys
import threading
from contextlib import ExitStack
from functools import cache

from torch import nn

from gradcost.engine.measure import current
from gradcost.engine.measure.recorder import running
from gradcost.engine.measure.recorder.devices import device_for
from gradcost.engine.measure.recorder.meter import Meter
from gradcost.engine.measure.recorder.private import dense_parts, in_node, optimizer_depth
from gradcost.engine.techniques.checkpoint.plan import device_of
from gradcost.engine.techniques.checkpoint.runtime import private


def obstacle() -> str | None:
    """Why no step can be measured from here."""
    if current.watcher is not None and not current.watcher.is_done:
        return "gradcost is watching the loop, and its profile has the real peak"
    if running.is_taken():
        return "a profiler is running"
    return "it runs inside the optimizer's step" if optimizer_depth(sys._getframe()) else None


class Audit:
    """It begins when it is made, and gives way to any other use of the profiler."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._meter = model, Meter(device_for(device_of(model)))
        self._gradient_bytes: int | None = None
        self._thread = threading.get_ident()
        _hook_forks()
        self._stack = ExitStack()
        self._stack.enter_context(self._meter.running())
        running.before_taking.append(self.stop)
        self._stack.callback(running.before_taking.remove, self.stop)

    @property
    def has_backward(self) -> bool:
        return self._gradient_bytes is not None

    @property
    def peak_bytes(self) -> int | None:
        """With the gradients of earlier passes, as a plan counts them."""
        if self._gradient_bytes is None or self._meter.step_peak_bytes is None:
            return None
        return self._meter.step_peak_bytes + self._gradient_bytes

    def on_backward(self) -> None:
        if self._gradient_bytes is None:
            gradients = (p.grad for p in self._model.parameters() if p.is_leaf)
            parts = (part for grad in gradients if grad is not None for part in dense_parts(grad))
            self._gradient_bytes = sum(part.nbytes for part in parts)
        private.after_backward(self._meter.mark_end)

    def stop(self) -> bool:
        """False where it cannot be stopped."""
        can_stop = threading.get_ident() == self._thread and not in_node()
        if can_stop:
            self._stack.close()
        return can_stop


@cache
def _hook_forks() -> None:
    """A forked process, such as a DataLoader's worker, would go on measuring for nobody."""

    def stop_all() -> None:
        for give_up in list(running.before_taking):
            if isinstance(getattr(give_up, "__self__", None), Audit):
                give_up()

    os.register_at_fork(before=stop_all)
