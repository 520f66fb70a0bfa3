"""The recording that is running, and what the code inside it can tell it."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, get_args

import torch

from gradcost.engine.measure.recorder import private
from gradcost.engine.measure.recorder.hooks import Hooks
from gradcost.engine.measure.recorder.marks import Mark, Marks
from gradcost.engine.measure.recorder.owners import Owners
from gradcost.engine.measure.recorder.sources import Sources
from gradcost.errors import RecordingError
from gradcost.profile import Phase
from gradcost.system.printable import printable


@dataclass(frozen=True)
class Running:
    marks: Marks
    sources: Sources
    owners: Owners
    device: torch.device
    # None in a recording without hooks.
    hooks: Hooks | None


# torch has one profiler for the process, so there is at most one recording.
_turn = threading.Lock()
_running: Running | None = None
# A watched loop gives the profiler up to code inside it that asks, such as a checkpoint planner.
before_taking: list[Callable[[], object]] = []


def meet_optimizer(optimizer: torch.optim.Optimizer, args: object, kwargs: object) -> Any:
    hooks = _running and _running.hooks
    return (
        hooks.meet_optimizer(optimizer, args, kwargs)
        if hooks and private.profiler_is_on()
        else None
    )


def is_in_module() -> bool:
    return _running is not None and _running.hooks is not None and _running.hooks.is_in_module


def is_taken() -> bool:
    return _turn.locked() or private.profiler_is_on()


def ask_for_profiler() -> None:
    for give_up in list(before_taking) if _turn.locked() else ():
        give_up()


@contextmanager
def alone() -> Iterator[None]:
    """Take the process's one profiler."""
    ask_for_profiler()
    if not _turn.acquire(blocking=False):
        raise RecordingError(
            "A recording is already running, and torch allows one at a time. "
            "To measure a part of it, use gradcost.scope(name)."
        )
    try:
        if private.profiler_is_on():
            raise RecordingError(
                "torch.profiler is running, and torch allows one profiler at a time. "
                "Record outside its block."
            )
        yield
    finally:
        _turn.release()


@contextmanager
def announced(running: Running) -> Iterator[None]:
    global _running
    _running = running
    try:
        yield
    finally:
        _running = None


@contextmanager
def scope(name: str, *, phase: Phase | None = None) -> Iterator[None]:
    """Make a block, or a decorated function, a named call. Outside a recording it does nothing."""
    if phase not in (None, *get_args(Phase)):
        raise ValueError(f"phase is {phase!r}. Use one of {', '.join(get_args(Phase))}.")
    running = None if torch.compiler.is_compiling() else _running
    if running is None:
        yield
        return
    source = running.sources.of(sys._getframe())
    with running.marks.lasting_span(Mark("scope", source, phase, printable(str(name)))):
        yield


def span_for_module(name: str, path: str | None, phase: Phase) -> AbstractContextManager[object]:
    """A scope for work on a module's behalf. It counts to that module, and to its line."""
    if _running is None:
        return nullcontext()
    return _running.marks.span(Mark("scope", None, phase, name, path and printable(path), True))


def claim_gradients() -> None:
    """Count what each `.grad` holds now as gradients, where no backward pass put it there."""
    if (running := _running) is not None:
        running.marks.claim(partial(running.owners.claims, running.device, gradients_only=True))


def span_for_redoing() -> Callable[[], AbstractContextManager[object]] | None:
    """Ops inside the span count as recompute, of the module and line that are running now."""
    running = _running
    if running is None or running.hooks is None:
        return None
    module, source = running.hooks.place_of(sys._getframe(1))
    return partial(_redo_span, Mark("redo", source, module=module))


class Visit(NamedTuple):
    """One call of a module."""

    number: int
    name: str
    path: str | None
    source: str | None


@contextmanager
def retracing() -> Iterator[Callable[[tuple[Visit, ...], str | None], None]]:
    """For code that runs an exported model's ops, in which no module is called.

    Before each op, tell the function the modules that were running at export, and the line.
    """
    running = _running
    if running is None or running.hooks is None:
        yield lambda visits, source: None
        return
    entered: list[tuple[Visit, private.Span]] = []

    def move(visits: tuple[Visit, ...], source: str | None) -> None:
        while entered and entered[-1][0] not in visits:
            entered.pop()[1].__exit__(None, None, None)
        for visit in visits[len(entered) :]:
            span = running.marks.span(Mark("module", visit.source, None, visit.name, visit.path))
            entered.append((visit, span))
            span.__enter__()
        running.sources.pinned = source

    try:
        yield move
    finally:
        move((), None)


def _redo_span(mark: Mark) -> AbstractContextManager[object]:
    return nullcontext() if _running is None else _running.marks.span(mark)
