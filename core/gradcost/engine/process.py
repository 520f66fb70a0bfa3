"""The life of an engine process: read the request, run it, leave the result in the folder."""

import faulthandler
import gzip
import json
import sys
import traceback
from pathlib import Path

from gradcost import wire
from gradcost.engine.exhaustion import cap_memory, is_out_of_memory, limit_on, start_threads
from gradcost.engine.measure import Progress
from gradcost.engine.models import import_libraries
from gradcost.engine.recorder.sources import is_users
from gradcost.engine.run import device_of, run
from gradcost.errors import GradcostError
from gradcost.job import Failure
from gradcost.printable import printable
from gradcost.report.trace import trace_document
from gradcost.units import format_bytes

_MAX_MESSAGE = 4000
_MAX_TRACEBACK = 20_000
_RUNNING_THE_MODEL = {
    ("engine", "step.py"),
    ("checkpoint", "rehearsal.py"),
    ("models", "__init__.py"),
    ("models", "workload.py"),
}


def main(folder: Path, progress: Progress) -> None:
    faulthandler.enable()
    request = wire.Request.model_validate_json((folder / wire.REQUEST_FILE).read_bytes())
    try:
        _run(request, folder, progress)
    except BaseException as error:  # The user's code may well call sys.exit.
        # The frames hold the model, and after running out of memory nothing else may fit.
        traceback.clear_frames(error.__traceback__)
        failure = _failure(error, request)
        print(failure.traceback or "", end="", file=sys.stderr)
        (folder / wire.FAILURE_FILE).write_text(failure.model_dump_json(), encoding="utf-8")


def _run(request: wire.Request, folder: Path, progress: Progress) -> None:
    spec = request.spec
    import_libraries(spec)
    if not spec.needs_code and (hub := sys.modules.get("huggingface_hub.constants")):
        # Whatever a config says, a library model downloads nothing.
        vars(hub)["HF_HUB_OFFLINE"] = True
    device = device_of(spec).torch
    start_threads(spec.threads)
    cap_memory(device, limit_on(device, request))
    result = run(request, progress)
    progress("writing the profile")
    trace = json.dumps(trace_document(result.profile, result.calls), allow_nan=False)
    (folder / wire.TRACE_FILE).write_bytes(gzip.compress(trace.encode(), compresslevel=3))
    (folder / wire.PROFILE_FILE).write_text(result.profile.model_dump_json(), encoding="utf-8")
    if result.failure is not None:
        (folder / wire.VERDICT_FILE).write_text(result.failure.model_dump_json(), encoding="utf-8")


def _failure(error: BaseException, request: wire.Request) -> Failure:
    if isinstance(error, GradcostError):
        return Failure.of(error)
    summary = traceback.TracebackException.from_exception(error)
    users = [frame for frame in summary.stack if is_users(frame.filename)]
    where = f" (at {Path(users[-1].filename).name}:{users[-1].lineno})" if users else ""
    message = f"{type(error).__name__}: {str(error)[:_MAX_MESSAGE]}{where}"
    if is_out_of_memory(error):
        kind, message = "out_of_memory", f"{_way_out(request)} {message}"
    else:
        kind = "model_error" if users or _came_from_model(summary) else "internal_error"
    if users:
        # Between the user's frames lie the recorder's hooks and torch's module plumbing.
        summary.stack[:] = users + summary.stack[summary.stack.index(users[-1]) + 1 :][-1:]
    text = "".join(summary.format())[-_MAX_TRACEBACK:]
    return Failure(kind=kind, message=printable(message), traceback=printable(text))


def _came_from_model(summary: traceback.TracebackException) -> bool:
    """The model is at fault if the error came from building it or from running its step."""
    places = {Path(frame.filename).parts[-2:] for frame in summary.stack}
    return bool(places & _RUNNING_THE_MODEL)


def _way_out(request: wire.Request) -> str:
    limit = limit_on(device_of(request.spec).torch, request)
    room = f"the {format_bytes(limit)} that it may use" if limit else "the device's memory"
    ways = "a smaller batch or model, or a lower precision"
    if request.spec.strategy.kind == "quantities":
        ways += ", or a step_budget that fits"
    elif request.spec.backward and request.spec.strategy.kind != "hbp":
        ways += ", or checkpoint to a step_budget that fits"
    return f"The job does not fit in {room}. Use {ways}."
