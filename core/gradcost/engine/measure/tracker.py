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

A CPU free is reported only if a profiler saw both the allocation and the free. So recordings follow
each other without a break, and all share one ledger. A timed step has no profiler and leaves a gap,
after which a census of the live tensors puts the ledger right.
"""

import gc
import time
from contextlib import ExitStack
from typing import Any, Literal, Self
from weakref import ref

import torch

from gradcost.engine.measure.advice import gets_advice
from gradcost.engine.measure.collector import collector_paused, older_objects_ignored
from gradcost.engine.measure.figures import Figures, figures_of
from gradcost.engine.measure.history import History, TrackedStep
from gradcost.engine.measure.leaks.census import Census
from gradcost.engine.measure.leaks.host import objects_traced
from gradcost.engine.measure.leaks.loads import Load
from gradcost.engine.measure.leaks.roots import module_variables
from gradcost.engine.measure.profile import profile_of
from gradcost.engine.measure.recorder import private
from gradcost.engine.measure.recorder.analysis import Explained
from gradcost.engine.measure.recorder.devices import Device
from gradcost.engine.measure.recorder.ledger import Block, Ledger, bytes_by_origin
from gradcost.engine.measure.recorder.lines import BeforeCall
from gradcost.engine.measure.recorder.meter import Meter
from gradcost.engine.measure.recorder.owners import Owners
from gradcost.engine.measure.recorder.recording import Recording
from gradcost.engine.measure.recorder.registrations import Registrations
from gradcost.engine.measure.recorder.sources import Sources
from gradcost.engine.measure.recorder.threads import is_distributed
from gradcost.errors import RecordingError
from gradcost.profile import Profile
from gradcost.spec import Spec

# The largest recorded step is the profile's. A bare one has no hooks, and confirms its peak.
# A timed one has no profiler either.
StepKind = Literal["warm-up", "recorded", "bare", "timed"]


class Tracker:
    def __init__(self, device: Device, boundary: str | None = None) -> None:
        """Frames from the file `boundary` outwards are no source of the model's."""
        self.device, self.sources = device, Sources(boundary)
        self._ledger = Ledger(device.block_bytes)
        self.history = History(self.sources)
        self.registrations = Registrations(self.sources)
        # By address: what is alive, but does not count unless a model owns it.
        self.ignored: dict[int, ref[torch.UntypedStorage]] = {}
        self.owners = Owners()
        self._before_call: BeforeCall | None = None
        # What lasts from the start to the end, to the next call, and to the next census.
        self._whole, self._current, self._until_census = ExitStack(), ExitStack(), ExitStack()
        self._kind: StepKind | None = None
        self._recording: Recording | None = None
        self._resident_bytes = self._growth_bytes = self._unheld_bytes = self._first_node = 0
        self._load: Load | None = None
        self._meter: Meter | None = None
        self._is_settled = self._has_gap = self._is_clean = self._was_interrupted = False
        self._start = 0.0

    def __enter__(self) -> Self:
        """Build the model inside the block, so that its bytes have their lines."""
        with ExitStack() as whole:
            whole.enter_context(older_objects_ignored())
            whole.enter_context(self._until_census).enter_context(collector_paused())
            whole.enter_context(self._current)
            # DistributedDataParallel sends the weights to the other ranks as it is built.
            self.owners.communicates = is_distributed()
            self._record(self.owners, hooked=True)
            self._current.enter_context(self.registrations.watched())
            self._whole = whole.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        if error[0] is None and self._kind is None:
            self.settle()
        self._whole.__exit__(*error)

    def watch(self, owners: Owners) -> None:
        """Say what was built."""
        # Empty, except in an estimate for a GPU, whose libraries keep memory of their own.
        self._workspace = torch.empty(self.device.workspace_bytes, dtype=torch.uint8, device="cpu")
        self._current.close()
        self.owners = owners
        self._record(Owners(), hooked=False)

    def join(self, owners: Owners, before_call: BeforeCall) -> None:
        """In place of the `with` block, for a program that is already running."""
        self.owners, self._before_call, self._has_gap = owners, before_call, True

    @property
    def is_recording(self) -> bool:
        return self._recording is not None

    def begin_step(self, kind: StepKind = "recorded", is_metered: bool = False) -> None:
        """A timed step that is metered gives its peak too. The step before it has to be settled."""
        if self._kind is not None:
            raise RecordingError("begin_step() was called inside a step. Call end_step() first.")
        if not (kind == "timed" and self._has_gap):
            self.settle()
        self._kind, self._is_settled, self._was_interrupted = kind, False, False
        self.owners.input_bytes = 0
        self._first_node = private.next_node_number()
        if kind == "timed":
            self._has_gap, self._load = True, None
            if is_metered:
                self._meter = Meter(self.device)
                self._current.enter_context(self._meter.running())
            self.device.synchronize()
            self._start = time.perf_counter()
        else:
            self._begin_recording()

    def end_step(self, prolongs_first: bool = False) -> None:
        """With `prolongs_first`, it has turned out to be the rest of the first step."""
        kind = self._kind
        if kind is None:
            raise RecordingError("end_step() was called outside a step. Call begin_step() first.")
        if kind == "timed":
            self.device.synchronize()
            self.history.add_time(time.perf_counter() - self._start)
            if (step_peak_bytes := self.stop_meter()) is not None:
                self.history.add_peak(self.history.steps + 1, self._resident_bytes, step_peak_bytes)
        elif self.is_recording:
            self._end_recording("warm-up" if prolongs_first else kind, self._was_interrupted)
            self._record(Owners(), hooked=False)
        self._kind = None
        self.history.steps += not prolongs_first

    def stop_meter(self) -> int | None:
        meter, self._meter = self._meter, None
        self._current.close()
        return meter.step_peak_bytes if meter else None

    def interrupt(self) -> None:
        """Stop recording in the middle of a step."""
        assert self._kind is not None
        self._end_recording(self._kind, is_partial=True)
        self._count_resident(is_observed=False)
        self._until_census.close()
        self._has_gap, self._was_interrupted, self._load = True, True, None

    def resume(self) -> None:
        """Record the rest of a step that was interrupted, or that began as a timed one."""
        self.stop_meter()
        self._kind = "recorded" if self._kind == "timed" else self._kind
        self._count_resident(is_observed=False)
        self._begin_recording()

    def abandon(self, moment: Explained = "peak") -> TrackedStep | None:
        """Drop the step that has begun. It is given, if it was being recorded."""
        self._kind = None
        try:
            return self._closed(moment, is_partial=False) if self.is_recording else None
        finally:
            self._current.close()
            self._until_census.close()

    def forsake(self) -> None:
        """In a forked child: stop recording, and read nothing."""
        if self._recording is not None:
            self._recording.moment, self._recording = None, None
        self._current.close()

    def settle(self, is_thorough: bool = True) -> int:
        """Count what is resident, and give its growth. Keep all tensors until the next step.

        Without `is_thorough` it is quick, and looks for no leak.
        """
        if not self._is_settled:
            with collector_paused():
                before = self._resident_bytes
                self._current.close()
                if is_thorough:
                    self._collect_garbage()
                    self._count_resident(is_observed=True)
                else:
                    with self._unhooked():
                        gc.collect(1)
                    self._resident_bytes = self._ledger.total_bytes()
            self._until_census.close()
            self._growth_bytes, self._is_settled = self._resident_bytes - before, True
        return self._growth_bytes

    def figures(self, with_savings: bool = True) -> Figures:
        if (step := self.history.largest) is None:
            raise RecordingError("No step was recorded, so there are no figures.")
        return figures_of(step, self.history, self.owners, with_savings)

    def profile(self, spec: Spec) -> Profile:
        return profile_of(self.figures(gets_advice(spec)), spec, self.device)

    def _begin_recording(self) -> None:
        if self._kind == "recorded" and self.history.host.lacks_a_line:
            self._until_census.enter_context(objects_traced())
            self._is_clean = False
        # A script's first step has all its preparations, whose garbage must not pile up.
        if self._before_call is None or self._kind != "warm-up":
            self._until_census.enter_context(collector_paused())
        self.device.reset_peaks()
        self._recording = self._current.enter_context(
            Recording(
                self.owners,
                self.device,
                ledger=self._ledger,
                sources=self.sources,
                hooked=self._kind != "bare",
                pauses_collector=False,
                begins_with_set_up=self._before_call is not None and not self.history.steps,
                before_call=self._before_call,
            )
        )

    def _end_recording(self, kind: StepKind, is_partial: bool) -> None:
        step = self._closed("peak", is_partial)
        self.history.add(kind, step)
        new_bytes = sum(block.bytes for block in self._ledger.live.values() if block.life is None)
        used_bytes = sum(call.self_used_bytes for call in step.analysis.calls)
        self._load = None if is_partial else Load(used_bytes - new_bytes, self.owners.input_bytes)

    def _closed(self, moment: Explained, is_partial: bool) -> TrackedStep:
        recording, self._recording = self._recording, None
        assert recording is not None
        recording.moment = moment
        # Between two recordings it would free tensors unseen.
        self._until_census.enter_context(collector_paused())
        self._current.close()
        return TrackedStep(
            number=self.history.steps + 1,
            analysis=recording.analysis,
            counters=self.device.counters(),
            resident_bytes=self._resident_bytes,
            unheld_bytes=self._unheld_bytes,
            foreign_bytes=sum(
                b.bytes for at, b in self._ledger.adopted.items() if at and b.category == "other"
            ),
            is_clean=self._is_clean,
            is_partial=is_partial,
        )

    def _collect_garbage(self) -> None:
        if self._has_gap:
            gc.collect()
            return
        before = list(self._ledger.live.items())
        with self._unhooked():
            gc.collect()
        freed = (block for address, block in before if address not in self._ledger.live)
        self.history.add_garbage(bytes_by_origin(freed))

    def _count_resident(self, is_observed: bool) -> None:
        device, ledger, history = self.device.torch, self._ledger, self.history
        with collector_paused():
            roots = [*self.owners.variables(), *module_variables(self.sources.paths.values())]
            census = Census(
                device, roots, self._first_node, with_frozen=self._before_call is not None
            )
            claims = self.owners.claims(device)
            storages = {
                address: found
                for address, found in census.storages.items()
                if address in claims
                or address not in self.ignored
                or self.ignored[address]() is None
            }
            ledger.settle(claims, storages, self._has_gap)
            for block in (
                ledger.live[at] for at in ledger.live.keys() - storages.keys() - claims.keys()
            ):
                if self.owners.is_bucket(block.function, block.bytes):
                    block.category = "communication"
            self._unheld_bytes = ledger.unheld_bytes(storages.keys() | claims.keys())
            self.registrations.name_sources(ledger)
            history.tensors.name(ledger, census.holders)
            if is_observed:
                history.tensors.observe(history.steps, ledger, census.holders, self._load)
                history.host.observe(history.steps, census, ledger, self._load)
        if counters := self.device.counters():
            # Blocks that only native code holds, from before the ledger or from a gap.
            ignored = (census.storages[at].bytes for at in census.storages.keys() - storages)
            unknown_bytes = counters.allocated_bytes - ledger.total_bytes() - sum(ignored)
            ledger.adopted |= {0: Block(unknown_bytes, "other")} if unknown_bytes > 0 else {}
        self._resident_bytes = ledger.total_bytes()
        is_timed = self._has_gap and history.steps and history.steps not in history.peaks_bytes
        if is_observed and not is_timed:
            history.resident_samples_bytes.append(self._resident_bytes)
        self._is_clean, self._has_gap = not self._has_gap, False

    def _unhooked(self) -> Recording:
        return Recording(Owners(), self.device, ledger=self._ledger, hooked=False)

    def _record(self, owners: Owners, hooked: bool) -> Recording:
        return self._current.enter_context(
            Recording(owners, self.device, ledger=self._ledger, sources=self.sources, hooked=hooked)
        )
