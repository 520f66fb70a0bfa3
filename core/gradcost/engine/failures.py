"""Turn whatever ended a job into a failure that says what happened, and where."""

import traceback
from pathlib import Path

from gradcost import wire
from gradcost.engine.measure.environment import device_of
from gradcost.engine.measure.recorder.sources import is_users
from gradcost.engine.ops.faults import is_own_bug
from gradcost.engine.out_of_memory import is_out_of_memory, limit_on, requested_bytes
from gradcost.errors import GradcostError
from gradcost.schema.job import Failure
from gradcost.system.printable import cut, printable
from gradcost.units import format_bytes

_MAX_MESSAGE = 4000
_MAX_TRACEBACK = 20_000
_OWN_BUG = (
    "This error began in gradcost's own code and not in the model. Please report it with the "
    "traceback."
)
_RUNNING_THE_MODEL = {
    ("training", "step.py"),
    ("checkpoint", "dry_run.py"),
    ("graph", "part.py"),
    ("runtime", "passes.py"),
    ("models", "__init__.py"),
    ("models", "workload.py"),
}


def failure_of(error: BaseException, request: wire.Request) -> Failure:
    if isinstance(error, GradcostError):
        return Failure.of(error)
    summary = traceback.TracebackException.from_exception(error)
    users = [frame for frame in summary.stack if is_users(frame.filename)]
    where = f" (at {Path(users[-1].filename).name}:{users[-1].lineno})" if users else ""
    message = f"{type(error).__name__}: {cut(str(error), _MAX_MESSAGE)}{where}"
    if is_out_of_memory(error):
        # The allocator's own words are in the traceback.
        asked = requested_bytes(error)
        size = f" on a request for {format_bytes(asked)}" if asked else ""
        kind, message = "out_of_memory", f"{_way_out(request)} Memory ran out{size}{where}."
    elif is_own_bug(error):
        # The whole traceback, since the cause is in gradcost's frames.
        kind, message, users = "internal_error", f"{message}. {_OWN_BUG}", []
    else:
        kind = "model_error" if users or _came_from_model(summary) else "internal_error"
    message = cut(" ".join([message, *getattr(error, "__notes__", ())]), 2 * _MAX_MESSAGE)
    if users:
        # Between the user's frames lie the recorder's hooks and torch's module plumbing.
        summary.stack[:] = users + summary.stack[summary.stack.index(users[-1]) + 1 :][-1:]
    text = cut("".join(summary.format()), _MAX_TRACEBACK, keeps_end=True)
    return Failure(kind=kind, message=printable(message), traceback=printable(text))


def _came_from_model(summary: traceback.TracebackException) -> bool:
    """The model is at fault if the error came from building it or from running its step."""
    places = {Path(frame.filename).parts[-2:] for frame in summary.stack}
    return bool(places & _RUNNING_THE_MODEL)


def _way_out(request: wire.Request) -> str:
    if request.spec.estimate:
        return (
            "The estimate itself does not fit in this machine's memory. Free some memory, or use "
            "a smaller batch."
        )
    limit = limit_on(device_of(request.spec).torch, request)
    room = f"the {format_bytes(limit)} that it may use" if limit else "the device's memory"
    ways = ["a smaller batch or model", "a lower precision"]
    ways += [
        way for technique in request.spec.techniques for way in technique.remedies(request.spec)
    ]
    return f"The job does not fit in {room}. Use {', or '.join(ways)}."
