"""Watch a script's loop, send its profile to the engine process, and hold the script there."""

import atexit
import os
import resource
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import torch

from gradcost import wire
from gradcost.engine.measure.profile import profile_of
from gradcost.engine.measure.recorder import private
from gradcost.engine.measure.recorder.calls import Call
from gradcost.engine.measure.recorder.threads import is_distributed
from gradcost.engine.measure.watched import failure_text, watched_figures
from gradcost.engine.measure.watcher import Watcher
from gradcost.engine.out_of_memory import cap_memory, limit_on
from gradcost.engine.script.emulation.heap import release_free_pages
from gradcost.engine.script.emulation.session import Emulation
from gradcost.engine.script.emulation.watcher import EmulatedWatcher
from gradcost.engine.script.exchange import Report
from gradcost.errors import EstimateError, GradcostError, RecordingError
from gradcost.profile import Profile
from gradcost.report.trace import gzipped_trace
from gradcost.schema.job import Failure

_REPORT_SECONDS = 0.5
_IDLE = (
    "An optimizer ({}) made no update in the watched steps. They may belong to an earlier stage "
    "of the script, so watch more with --steps."
)
_WAY_OUT = "Use a smaller batch or model, a lower precision, or gradient checkpointing."
_STOPPED = "The figures are those of the first {} steps, and leave out what follows. {}"


class ScriptWatcher(Watcher):
    def __init__(self, folder: Path, request: wire.Request) -> None:
        super().__init__(request.spec.steps)
        self._folder, self._request = folder, request
        self._report, self._reported = Report(pid=os.getpid()), 0.0
        self._data_limits = resource.getrlimit(resource.RLIMIT_DATA)

    def start(self) -> None:
        super().start()
        atexit.register(self.end)
        # A GPU's driver maps far more than it uses. Counting GPUs does not start CUDA.
        # An estimate's script is told of one, and its untouched tensors would count to a cap.
        if not torch.cuda.device_count():
            self.on_device()

    def on_device(self) -> None:
        device = self.tracker.device.torch
        cap_memory(device, limit_on(device, self._request))

    def on_step(self) -> None:
        if self.is_done:
            self._send_result(None, is_held=True)
            self._hold()
        if self.tracker.history.steps == 1 or time.monotonic() > self._reported + _REPORT_SECONDS:
            self._reported = time.monotonic()
            self._send()

    def on_error(self, error: RecordingError) -> None:
        self._send(failure=Failure.of(error), is_held=True)
        self._hold()

    def end(self) -> None:
        """The script has ended by itself."""
        if self.is_done or os.getpid() != self._report.pid:
            return
        error = getattr(sys, "last_value", None)
        resource.setrlimit(resource.RLIMIT_DATA, self._data_limits)
        try:
            self.stop(error)
        except RecordingError as own:
            self._send(failure=Failure.of(own))
        else:
            if self.tracker.history.steps or self.ran_out or self.saw_other_thread:
                self._send_result(error, is_held=False)

    def _send_result(self, error: BaseException | None, is_held: bool) -> None:
        resource.setrlimit(resource.RLIMIT_DATA, self._data_limits)
        device = self.tracker.device
        try:
            profile, calls = self._profile(error, is_held)
        except GradcostError as own:
            self._send(failure=Failure.of(own), is_held=is_held)
            return
        self._report.trace_file(self._folder).write_bytes(gzipped_trace(profile, calls))
        failure, gpu = None, None
        if self.ran_out:
            failure = Failure(kind="out_of_memory", message=f"{failure_text(profile)} {_WAY_OUT}")
        if device.torch.type == "cuda":
            gpu = str(torch.cuda.get_device_properties(device.torch).uuid)
        self._send(profile=profile, failure=failure, gpu=gpu, is_held=is_held)

    def _profile(self, error: BaseException | None, is_held: bool) -> tuple[Profile, list[Call]]:
        request, figures = self._request, watched_figures(self, error)
        idle = self.owners.idle_optimizers() if is_held else []
        figures.notes.extend(_IDLE.format(name) for name in idle[:1])
        profile = profile_of(figures, request.spec, self.tracker.device, request.checkout)
        return profile, figures.calls

    def _send(self, **changes: object) -> None:
        # The group may be gone by the time that the script ends.
        if is_distributed():
            local_ranks = os.environ.get("LOCAL_WORLD_SIZE") or torch.distributed.get_world_size()
            changes |= {"rank": torch.distributed.get_rank(), "local_ranks": int(local_ranks)}
        elif self._report.rank is None and os.environ.get("RANK", "").isdecimal():
            changes |= {"rank": int(os.environ["RANK"])}
        changes |= {"steps": self.tracker.history.steps}
        self._report = self._report.model_copy(update=changes)
        self._report.send(self._folder)

    def _hold(self) -> NoReturn:
        """An exception would run the script's `finally` blocks, in which trainers save their model.

        Exiting would raise one in the other ranks, and let a launcher start this one again.
        """
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        while self._folder.exists():
            with suppress(BaseException):
                time.sleep(1)
        os._exit(1)


class EstimatingWatcher(ScriptWatcher, EmulatedWatcher):
    def __init__(self, folder: Path, request: wire.Request, emulation: Emulation) -> None:
        super().__init__(folder, request)
        self._refusal: list[str] = []
        self.use(emulation)

    def on_step(self) -> None:
        EmulatedWatcher.on_step(self)
        ScriptWatcher.on_step(self)
        release_free_pages()

    def end(self) -> None:
        error = self._emulation.kernels.explained(getattr(sys, "last_value", None))
        if error is not None and os.getpid() == self._report.pid:
            self.refuse(error)
        with private.without_torch_function():
            super().end()

    def refuse(self, error: EstimateError) -> NoReturn:
        """What a script does after some whole steps, such as generating text, loses no profile."""
        with private.without_torch_function():
            if self.tracker.history.largest is None:
                self._send(failure=Failure.of(error), is_held=True)
            else:
                self._refusal = [_STOPPED.format(self.tracker.history.steps, error)]
                self._send_result(None, is_held=True)
        self._hold()

    def _profile(self, error: BaseException | None, is_held: bool) -> tuple[Profile, list[Call]]:
        profile, calls = super()._profile(error, is_held)
        profile = profile.model_copy(update={"notes": self._refusal + profile.notes})
        return self.estimate(profile, calls), []
