"""Keep the absolute total of live bytes, from before a model is built through its steps.

A CPU free is reported only if a profiler saw both the allocation and the free. So everything
that can touch a tensor runs inside a recording, and all the recordings share one ledger.
"""

import gc
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import torch

from gradcost.engine.measure.recorder.analysis import Analysis
from gradcost.engine.measure.recorder.devices import Counters, Device
from gradcost.engine.measure.recorder.ledger import Block, Ledger, Origin, bytes_by_origin
from gradcost.engine.measure.recorder.live_tensors import live_storages
from gradcost.engine.measure.recorder.owners import Owners
from gradcost.engine.measure.recorder.recording import Recording
from gradcost.engine.measure.recorder.registrations import Registrations
from gradcost.engine.measure.recorder.sources import Sources
from gradcost.engine.training.step import Step


@dataclass(frozen=True, kw_only=True)
class TrackedStep:
    analysis: Analysis
    counters: Counters | None
    resident_bytes: int
    # The part of them that no tensor is known to hold.
    unheld_bytes: int
    # What the step left behind, less what it released of the step before.
    growth: Counter[Origin]


class Tracker:
    """Builds a step and runs it. The collector must stay paused for as long as this is used."""

    def __init__(self, build: Callable[[], Step], device: Device) -> None:
        self._device = device
        self._ledger = Ledger()
        self._sources = Sources(boundary=__file__)
        registrations = Registrations(self._sources)
        with self._recording(Owners(), hooked=True), registrations.watched():
            self.step = build()
            # Empty, except in an estimate for a GPU, whose libraries keep memory of their own.
            self._workspace = torch.empty(device.workspace_bytes, dtype=torch.uint8, device="cpu")
        registrations.name_sources(self._ledger)
        self._owners = Owners(self.step.workload.model, self.step.workload.tensors())
        for module in self.step.workload.modules():
            self._owners.add(module, prefix=None)
        if self.step.optimizer is not None:
            self._owners.optimizers.add(self.step.optimizer)
        self.resident_samples_bytes: list[int] = []
        self._settle()

    def run(
        self, hooked: bool = True, before_update: Callable[[], None] | None = None
    ) -> TrackedStep:
        before = bytes_by_origin(self._ledger.blocks())
        unheld_bytes = self._unheld_bytes
        self._device.reset_peaks()
        with self._recording(self._owners, hooked) as recording:
            self.step(before_update)
        counters = self._device.counters()
        self._settle()
        growth = bytes_by_origin(self._ledger.blocks())
        growth.subtract(before)
        return TrackedStep(
            analysis=recording.analysis,
            counters=counters,
            resident_bytes=before.total(),
            unheld_bytes=unheld_bytes,
            growth=growth,
        )

    def _settle(self) -> None:
        with self._recording(Owners(), hooked=False):
            self.step.clear_gradients()
            gc.collect()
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
        self.resident_samples_bytes.append(ledger.total_bytes())

    def _recording(self, owners: Owners, hooked: bool) -> Recording:
        return Recording(
            owners, self._device, ledger=self._ledger, sources=self._sources, hooked=hooked
        )
