"""Search through Python's cycle collector, and keep it out of what is measured."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import compress, repeat
from typing import TypeVar

T = TypeVar("T")


def instances_of(kind: type[T]) -> list[T]:
    """Among a million objects. `isinstance` would read `__class__`, which wakes lazy proxies."""
    every = gc.get_objects()
    return list(compress(every, map(issubclass, map(type, every), repeat(kind))))


@contextmanager
def collector_paused() -> Iterator[None]:
    """With reference cycles, the peak would depend on when the collector happens to run."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def older_objects_ignored() -> Iterator[None]:
    """Spare each collection, and each search for tensors, the objects of all imported libraries."""
    was_frozen = gc.get_freeze_count() > 0
    gc.freeze()
    try:
        yield
    finally:
        if not was_frozen:
            gc.unfreeze()
