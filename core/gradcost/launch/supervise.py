"""See one spec through: fetch its config, start an engine, hold it to its limits."""

import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gradcost import wire
from gradcost.errors import JobFailedError
from gradcost.launch import memory
from gradcost.launch.clock import Clock
from gradcost.launch.engine import EngineProcess
from gradcost.launch.gpu_sharing import GpuSharing
from gradcost.launch.hub import fetch_config
from gradcost.launch.server import ForkServer
from gradcost.profile import Profile
from gradcost.schema.checkout import Checkout
from gradcost.schema.job import Failure
from gradcost.spec import HfModel, Spec
from gradcost.system.children import describe_exit
from gradcost.units import format_bytes

_TICK_SECONDS = 0.2
_IMPORT_SECONDS = 600


@dataclass(frozen=True, kw_only=True)
class Launch:
    spec: Spec
    # Called a few times a second with the progress. It stops the run by raising.
    tick: Callable[[str], object]
    output: Callable[[bytes], object]
    time_limit_seconds: float | None = None
    memory_limit_bytes: int | None = None
    roots: list[Path] = field(default_factory=list)
    checkout: Checkout | None = None
    tensors_file: Path | None = None
    # Shared with every launch that is made from this one.
    clock: Clock = field(default_factory=Clock)

    def check_time(self) -> None:
        self.clock.check(self.spec.time_limit_seconds, self.time_limit_seconds)


@dataclass(frozen=True)
class Outcome:
    profile: Profile
    gzipped_trace: bytes
    # A failed check or a missed budget fails the job, which keeps its profile.
    failure: Failure | None = None


def supervise(server: ForkServer, launch: Launch) -> Outcome:
    """Raises a `GradcostError` whose kind says why, if the run gives no profile."""
    launch.check_time()
    spec = launch.spec
    limits = [launch.memory_limit_bytes or memory.default_limit_bytes()]
    # On Linux the engine holds itself to the spec's limit, on whichever device it chooses.
    if spec.memory_limit and sys.platform != "linux":
        limits.append(spec.memory_limit)
    request = wire.Request(
        spec=spec,
        hub_config=_hub_config(launch),
        roots=launch.roots,
        checkout=launch.checkout,
        tensors_file=launch.tensors_file,
        time_limit_seconds=launch.time_limit_seconds,
        host_limit_bytes=min(limits),
    )
    with (
        GpuSharing(may_use_gpu=spec.device != "cpu" and not server.hides_gpus) as sharing,
        EngineProcess(server, request, launch.output) as engine,
    ):
        sharing.watch(lambda: engine.pid)
        _watch(engine, launch, min(limits))
        return _outcome(engine, sharing)


def _hub_config(launch: Launch) -> dict[str, Any] | None:
    model = launch.spec.model
    if not isinstance(model, HfModel) or model.id is None:
        return None
    future: Future[dict[str, Any]] = Future()

    def fetch(model_id: str) -> None:
        try:
            future.set_result(fetch_config(model_id))
        except BaseException as error:
            future.set_exception(error)

    # On a thread, so that a slow Hub stops neither the heartbeat nor a cancel.
    threading.Thread(target=fetch, args=[model.id], daemon=True).start()
    while wait([future], _TICK_SECONDS).not_done:
        launch.tick("fetching the config")
        launch.check_time()
    return future.result()


def _watch(engine: EngineProcess, launch: Launch, limit_bytes: int) -> None:
    with launch.clock.importing():
        _await_imports(engine, launch)
    checked = time.monotonic()
    baseline_bytes = memory.resident_bytes(engine.pid) if engine.pid else 0
    while not engine.ended:
        launch.tick(engine.progress or "running")
        launch.check_time()
        if engine.pid and time.monotonic() > checked + _TICK_SECONDS / 2:
            checked = time.monotonic()
            _check_memory(memory.resident_bytes(engine.pid) - baseline_bytes, limit_bytes)
        engine.poll(_TICK_SECONDS)


def _await_imports(engine: EngineProcess, launch: Launch) -> None:
    """The first progress comes after them. They do not count against the memory limit."""
    deadline = time.monotonic() + _IMPORT_SECONDS
    while not engine.ended and not (engine.progress and engine.pid):
        launch.tick("starting the engine")
        launch.check_time()
        if time.monotonic() > deadline:
            raise JobFailedError(
                f"torch did not load within {_IMPORT_SECONDS} s. Check that `python -c 'import "
                "torch'` works on the machine that runs the job.",
                "timeout",
            )
        engine.poll(_TICK_SECONDS)


def _check_memory(grown_bytes: int, limit_bytes: int) -> None:
    # The margin covers library code that is paged in, and lets the engine's own cap strike first.
    if grown_bytes > limit_bytes + 256 * 2**20:
        raise JobFailedError(
            f"The job took {format_bytes(grown_bytes)} of host memory, and may use "
            f"{format_bytes(limit_bytes)}. Use a smaller model or batch, or raise "
            "GRADCOST_MEMORY_LIMIT where the job runs.",
            "out_of_memory",
        )


def _outcome(engine: EngineProcess, sharing: GpuSharing) -> Outcome:
    folder, status = engine.folder, engine.exit_status
    if status == 0 and (folder / wire.FAILURE_FILE).exists():
        raise Failure.model_validate_json((folder / wire.FAILURE_FILE).read_bytes()).as_error()
    if status == 0 and (folder / wire.PROFILE_FILE).exists():
        profile = Profile.model_validate_json((folder / wire.PROFILE_FILE).read_bytes())
        if (gpus := folder / wire.GPUS_FILE).exists():
            notes = [*profile.notes, *sharing.notes(gpus.read_text().split())]
            profile = profile.model_copy(update={"notes": notes})
        verdict = folder / wire.VERDICT_FILE
        failed = Failure.model_validate_json(verdict.read_bytes()) if verdict.exists() else None
        return Outcome(profile, (folder / wire.TRACE_FILE).read_bytes(), failed)
    doing = engine.progress or "starting"
    raise JobFailedError(
        f"The process that measures the job {describe_exit(status)} while {doing}. The job's log "
        "has its last output.",
        "crash",
    )
