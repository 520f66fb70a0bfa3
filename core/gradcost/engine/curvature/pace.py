"""Tell how long a curvature pass will take, and how far it has come.

All of its time is in a few long loops, whose rounds are alike: one for each column of a matrix, or
for each slice of the batch. Counting FLOPs would miss what small ops cost, so the pass itself is
tried, with each loop cut short after a few rounds, and the rest of the loop is extrapolated.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from math import inf
from time import perf_counter
from typing import NamedTuple, TypeVar

import torch

from gradcost.errors import CurvatureError
from gradcost.units import format_duration

T = TypeVar("T")
Report = Callable[[str], object]

# A dry run follows each loop for so long. It gives up on a hopeless pass after the second time.
_SAMPLE_SECONDS = 0.1
_PATIENT_SECONDS = 3.0
# A first run can take so many times as long as a later one, since its memory is new.
_COLD = 2
# Between two reports to a job, and between two lines in a program's log.
_REPORT_SECONDS = 0.5
_LOG_SECONDS = 10.0


class Prediction(NamedTuple):
    seconds: float
    # The loop that takes longest, as "2,048 backward passes", if one was cut short.
    cause: str = ""
    # False if the dry run gave up, so that the pass takes longer still.
    is_whole: bool = True

    def __str__(self) -> str:
        words = f"{'about' if self.is_whole else 'more than'} {format_duration(self.seconds)}"
        return words + f", most of it for {self.cause}" * bool(self.cause)


class NotFiniteError(CurvatureError):
    """A block or a Newton step has an infinite entry, or one that is no number."""


class _HopelessError(Exception):
    pass


@dataclass
class _DryRun:
    allowed_seconds: float
    start: float
    skipped_seconds: float = 0.0
    # The seconds and the words of the loop of which most was skipped.
    longest: tuple[float, str] = (0.0, "")

    def seconds(self) -> float:
        """What the pass would have taken up to here."""
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return perf_counter() - self.start + self.skipped_seconds

    def give_up_if_hopeless(self) -> None:
        is_late = perf_counter() - self.start > _PATIENT_SECONDS
        if is_late and self.seconds() > _COLD * self.allowed_seconds:
            raise _HopelessError

    def sample(self, rounds: Iterable[T], expected: Callable[[], int], what: str) -> Iterator[T]:
        marks = [self.seconds()]
        for item in rounds:
            yield item
            marks.append(self.seconds())
            self.give_up_if_hopeless()
            # The first round may build what the others use.
            done, took = len(marks) - 1, marks[-1] - marks[1]
            if took > _SAMPLE_SECONDS and 1 < done < (count := expected()):
                rest = took / (done - 1) * (count - done)
                self.skipped_seconds += rest
                self.longest = max(self.longest, (rest, f"{count:,} {what}"))
                return


_dry_run: ContextVar[_DryRun | None] = ContextVar("dry_run", default=None)
_report: ContextVar[Report | None] = ContextVar("report", default=None)


def paced(rounds: Iterable[T], count: int, what: str) -> Iterator[T]:
    """The rounds of a loop that may be long. `what` names them, in the plural."""
    dry_run = _dry_run.get()
    return (
        dry_run.sample(rounds, lambda: count, what) if dry_run else _reported(rounds, count, what)
    )


def is_dry_run() -> bool:
    return _dry_run.get() is not None


def open_ended(rounds: Iterable[T], expected: Callable[[], int], what: str) -> Iterable[T]:
    """For a loop that can only guess how many rounds it will take. It reports nothing."""
    dry_run = _dry_run.get()
    return dry_run.sample(rounds, expected, what) if dry_run else rounds


@contextmanager
def untimed() -> Iterator[None]:
    """For what only a dry run does."""
    start = perf_counter()
    yield
    if dry_run := _dry_run.get():
        dry_run.start += perf_counter() - start


def predict(work: Callable[[], object], allowed_seconds: float = inf) -> Prediction:
    """Run the work with its long loops cut short. Whatever it computes is of no use."""
    start = perf_counter()
    first = _tried(work, allowed_seconds)
    # A first run also imports modules and prepares kernels, which may be all that made it slow.
    is_close = first.is_whole and first.seconds < _COLD * allowed_seconds
    is_in_doubt = is_close or perf_counter() - start < _PATIENT_SECONDS
    return (
        _tried(work, allowed_seconds) if is_in_doubt and first.seconds > allowed_seconds else first
    )


def _tried(work: Callable[[], object], allowed_seconds: float) -> Prediction:
    dry_run, is_whole = _DryRun(allowed_seconds, perf_counter()), True
    token = _dry_run.set(dry_run)
    try:
        work()
    except _HopelessError:
        is_whole = False
    except NotFiniteError:
        # A matrix that was left half filled need not be finite.
        if not dry_run.skipped_seconds:
            raise
        is_whole = False
    finally:
        _dry_run.reset(token)
    return Prediction(dry_run.seconds(), dry_run.longest[1], is_whole)


def require_time(work: Callable[[], object], limit_seconds: float, way_out: str) -> None:
    if not limit_seconds > 0:
        raise CurvatureError(f"time_limit_seconds is {limit_seconds}. Use a positive number.")
    prediction = predict(work, limit_seconds)
    if prediction.seconds > limit_seconds:
        raise CurvatureError(
            f"The call would take {prediction}, but time_limit_seconds is {limit_seconds:g}. "
            f"{way_out}"
        )


@contextmanager
def reporting_to(report: Report) -> Iterator[None]:
    token = _report.set(report)
    try:
        yield
    finally:
        _report.reset(token)


def _reported(rounds: Iterable[T], count: int, what: str) -> Iterator[T]:
    report = _report.get()
    start = perf_counter()
    due = start + (_REPORT_SECONDS if report else _PATIENT_SECONDS)
    for done, item in enumerate(rounds, 1):
        yield item
        if (now := perf_counter()) > due and done < count:
            left_seconds = (now - start) / done * (count - done)
            text = f"{done:,} of {count:,} {what}, about {format_duration(left_seconds)} left"
            if report:
                report(text)
            elif left_seconds > _LOG_SECONDS:
                logging.getLogger("gradcost").warning("gradcost: %s", text)
            due = now + (_REPORT_SECONDS if report else max(_LOG_SECONDS, left_seconds / 10))
