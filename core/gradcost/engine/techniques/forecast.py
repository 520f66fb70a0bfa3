"""Predict how long a job's steps will take before it starts them, and say how far each has come."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from math import inf
from time import monotonic

from gradcost.engine.curvature.pace import predict, reporting_to
from gradcost.engine.training.job import Job
from gradcost.errors import CurvatureError
from gradcost.units import format_duration

# A job that takes longer says so in its output, since its progress may be shown nowhere.
_LONG_SECONDS = 60


@contextmanager
def with_progress(job: Job) -> Iterator[Job]:
    """The job that it gives adds the progress of each long loop to its own."""
    stage = ""

    def progress(text: str) -> None:
        nonlocal stage
        job.progress(stage := text)

    with reporting_to(lambda text: job.progress(f"{stage}: {text}")):
        yield replace(job, progress=progress)


def require_time(job: Job, step: Callable[[], object], way_out: str) -> None:
    """Raises if the steps alone, without the check and the recording, would pass the limit."""
    spec, start = job.spec, monotonic()
    # Beside the warm-up and the timed steps, one is recorded and one confirms the peak.
    count = job.device.warm_up_steps + 2 + spec.steps
    limit = min(spec.time_limit_seconds or inf, job.request.time_limit_seconds or inf)
    job.progress("predicting the cost")
    each = predict(step, limit / count)
    total = count * each.seconds
    words = f"A step would take {each}, and the job's {count} steps {format_duration(total)}"
    if total + monotonic() - start > limit:
        is_own = limit == spec.time_limit_seconds
        setting = "time_limit_seconds" if is_own else "the worker's GRADCOST_TIME_LIMIT_SECONDS"
        raise CurvatureError(
            f"{words}, but its limit is {limit:g} s. {way_out} Or raise {setting}."
        )
    if total > _LONG_SECONDS:
        print(f"gradcost: {words}.", file=sys.stderr, flush=True)
