"""Sort out the work of autograd's own threads, on which every CUDA backward pass runs.

torch files such a thread's first node under the call that was waiting for it, and then everything
else that the thread ever does under that same call, even after it has returned. Read in tree order,
a second backward pass would come before its forward. So these events are taken out of the tree,
and merged back in by time.
"""

import threading
from collections.abc import Iterator

import torch
from torch.autograd.profiler import profile

from gradcost.engine.measure.recorder import private
from gradcost.engine.measure.recorder.private import Event


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def has_foreign_threads() -> bool:
    """Whether a tensor may have been freed where no profiler looks."""
    return is_distributed() or threading.active_count() > 1


def on_same_thread(parent: Event) -> Iterator[Event]:
    thread = parent.start_tid
    return (event for event in private.on_host(parent.children) if event.start_tid == thread)


def on_other_threads(root: Event, strays: list[Event]) -> list[Event]:
    """The outermost events of the other threads, in order of starting."""
    found, unvisited = list(strays), [root, *strays]
    while unvisited:
        parent = unvisited.pop()
        children = list(private.on_host(parent.children))
        found += [child for child in children if child.start_tid != parent.start_tid]
        unvisited += children
    return sorted(found, key=lambda event: event.start_time_ns)


def forward_threads(profiler: profile) -> dict[int, int]:
    """By a backward node's correlation id, the thread that ran its forward op."""
    events = private.flat_events(profiler)
    return {e.correlation_id(): e.fwd_thread_id() for e in events if e.fwd_thread_id()}
