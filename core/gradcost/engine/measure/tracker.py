"""Be told when each step begins and ends, and give a profile. It can be anyone's loop.

    with Tracker(device) as tracker:
        model, optimizer = build()
        tracker.watch(Owners(model, optimizers=[optimizer]))
        for kind in ("warm-up", "recorded", "timed"):
            tracker.begin_step(kind)
            train_step()
            tracker.end_step()
            optimizer.zero_grad()
    tracker.profile(spec)

A CPU free is reported only if a profiler saw both the allocation and the free. So all that can
touch a tensor runs inside a recording, from before the model is built, and all share one ledger.
"""

import gc
import time
from collections import Counter
from contextlib import ExitStack
from typing import Any, Literal, Self

import torch

from gradcost.engine.measure.collector import collector_paused, older_objects_ignored
from gradcost.engine.measure.figures import Figures, TrackedStep, figures_of
from gradcost.engine.measure.profile import profile_of
from gradcost.engine.measure.recorder.devices import Device
from gradcost.engine.measure.recorder.ledger import Block, Ledger, Origin, bytes_by_origin
from gradcost.engine.measure.recorder.live_tensors import live_storages
from gradcost.engine.measure.recorder.owners import Owners
from gradcost.engine.measure.recorder.recording import Recording
from gradcost.engine.measure.recorder.registrations import Registrations
from gradcost.engine.measure.recorder.sources import Sources
from gradcost.errors import RecordingError
from gradcost.profile import Profile
from gradcost.spec import Spec

# The last recorded step is the profile's. A bare one has no hooks, and confirms its peak. A timed
# one has no profiler either, so the ledger ends with the first of those.
StepKind = Literal["warm-up", "recorded", "bare", "timed"]


class Tracker:
    def __init__(self, device: Device, boundary: str | None = None) -> None:
        """Frames from the file `boundary` outwards are no source of the model's."""
        self._device, self._sources, self._ledger = device, Sources(boundary), Ledger()
        self._owners, self._registrations = Owners(), Registrations(self._sources)
        # What lasts from the start to the end, to the first timed step, and to the next call.
        self._whole, self._untimed, self._current = ExitStack(), ExitStack(), ExitStack()
        self._steps: dict[StepKind, TrackedStep] = {}
        self._resident_samples_bytes: list[int] = []
        self._samples_seconds: list[float] = []
        self._before: Counter[Origin] = Counter()
        self._growth: Counter[Origin] = Counter()
        self._kind: StepKind | None = None
        self._is_settled, self._unheld_bytes, self._start = False, 0, 0.0

    def __enter__(self) -> Self:
        """Build the model inside the block, so that its bytes have their lines."""
        with ExitStack() as whole:
            whole.enter_context(older_objects_ignored())
            whole.enter_context(self._untimed).enter_context(collector_paused())
            whole.enter_context(self._current)
            self._record(Owners(), hooked=True)
            self._current.enter_context(self._registrations.watched())
            self._whole = whole.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        if error[0] is None and self._kind is None:
            self.settle()
        self._whole.__exit__(*error)

    def watch(self, owners: Owners) -> None:
        """Say what was built."""
        # Empty, except in an estimate for a GPU, whose libraries keep memory of their own.
        self._workspace = torch.empty(self._device.workspace_bytes, dtype=torch.uint8, device="cpu")
        self._current.close()
        self._registrations.name_sources(self._ledger)
        self._owners = owners
        self._record(Owners(), hooked=False)

    def begin_step(self, kind: StepKind = "recorded") -> None:
        if self._kind is not None or (self._samples_seconds and kind != "timed"):
            raise RecordingError(
                "A step begins after the last has ended, and timed ones come last."
            )
        self.settle()
        self._kind = kind
        if kind == "timed":
            self._untimed.close()
            self._device.synchronize()
            self._start = time.perf_counter()
        else:
            self._device.reset_peaks()
            self._recording = self._record(self._owners, hooked=kind != "bare")

    def end_step(self) -> None:
        kind, self._kind = self._kind, None
        if kind is None:
            raise RecordingError("No step has begun, so none can end.")
        if kind == "timed":
            self._device.synchronize()
            self._samples_seconds.append(time.perf_counter() - self._start)
            return
        self._current.close()
        # Its growth is known once the loop has cleared the gradients.
        self._growth, self._is_settled = Counter(), False
        self._steps[kind] = TrackedStep(
            analysis=self._recording.analysis,
            counters=self._device.counters(),
            resident_bytes=self._before.total(),
            unheld_bytes=self._unheld_bytes,
            growth=self._growth,
        )
        self._record(Owners(), hooked=False)

    def settle(self) -> int:
        """Count what is resident, and give its growth. Keep all tensors until the next step."""
        if not self._is_settled:
            gc.collect()
            self._current.close()
            self._count_resident()
            before, self._before = self._before, bytes_by_origin(self._ledger.blocks())
            self._growth.update(self._before)
            self._growth.subtract(before)
            self._resident_samples_bytes.append(self._before.total())
            self._is_settled = True
        return self._growth.total()

    def figures(self) -> Figures:
        if (recorded := self._steps.get("recorded")) is None:
            raise RecordingError("No step was recorded, so there are no figures.")
        bare = self._steps.get("bare", recorded)
        return figures_of(recorded, bare, self._resident_samples_bytes, self._samples_seconds)

    def profile(self, spec: Spec) -> Profile:
        return profile_of(self.figures(), spec, self._device)

    def _count_resident(self) -> None:
        device, ledger = self._device.torch, self._ledger
        sizes = {s.address: s.bytes for s in live_storages() if s.device == device}
        claims = self._owners.claims(device)
        ledger.settle(claims, sizes)
        self._unheld_bytes = sum(
            ledger.live[at].bytes for at in ledger.live.keys() - sizes - claims.keys()
        )
        if counters := self._device.counters():
            # Blocks from before the job, or from a thread that the profiler did not follow.
            unknown_bytes = counters.allocated_bytes - ledger.total_bytes()
            ledger.adopted += [Block(unknown_bytes, "other")] if unknown_bytes > 0 else []

    def _record(self, owners: Owners, hooked: bool) -> Recording:
        return self._current.enter_context(
            Recording(
                owners, self._device, ledger=self._ledger, sources=self._sources, hooked=hooked
            )
        )
