"""The one watcher that a process may have, for the code that has to give way to it."""

import os
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gradcost.engine.measure.watcher import Watcher

watcher: "Watcher | None" = None


def set_watcher(started: "Watcher | None") -> None:
    global watcher
    _hook_forks()
    watcher = started


def kept_out() -> AbstractContextManager[None]:
    """Around passes that are no part of the loop's steps, such as a planner's."""
    return nullcontext() if watcher is None else watcher.aside()


@cache
def _hook_forks() -> None:
    os.register_at_fork(after_in_child=_leave_child_alone)


def _leave_child_alone() -> None:
    """A forked process, such as a DataLoader's worker, would go on recording for nobody."""
    if (inherited := watcher) is not None:
        set_watcher(None)
        inherited.is_done = True
        with suppress(Exception):
            inherited.tracker.forsake()
            inherited.leave_off()
