"""The `with` block that users measure with."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Self

import torch
from torch import nn
from torch.autograd.profiler import profile

from gradcost.engine.measure.collector import collector_paused
from gradcost.engine.measure.recorder import private
from gradcost.engine.measure.recorder.analysis import Analysis, Explained, analyse
from gradcost.engine.measure.recorder.calls import Call
from gradcost.engine.measure.recorder.changes import Changes
from gradcost.engine.measure.recorder.devices import Device, device_for
from gradcost.engine.measure.recorder.hooks import Hooks
from gradcost.engine.measure.recorder.ledger import Ledger
from gradcost.engine.measure.recorder.lines import BeforeCall
from gradcost.engine.measure.recorder.marks import Marks
from gradcost.engine.measure.recorder.owners import Owners
from gradcost.engine.measure.recorder.running import Running, alone, announced
from gradcost.engine.measure.recorder.sources import Sources
from gradcost.errors import RecordingError
from gradcost.profile import Category, Function, Moment, Site
from gradcost.report.text import recording_text

_ROOT = "gradcost.record"


class Recording:
    """What `record` returns. Its figures can be read once the block has ended."""

    def __init__(
        self,
        owners: Owners,
        device: Device,
        *,
        ledger: Ledger | None = None,
        sources: Sources | None = None,
        hooked: bool = True,
        pauses_collector: bool = True,
        begins_with_set_up: bool = False,
        before_call: BeforeCall | None = None,
    ) -> None:
        # None in a forked child, which has no use for figures and must not touch a GPU.
        self.moment: Explained | None = "peak"
        self._pauses_collector, self._before_call = pauses_collector, before_call
        self._begins_with_set_up = begins_with_set_up
        self._owners = owners
        self._device = device
        self._ledger = ledger
        self._sources = sources or Sources()
        self._hooked = hooked
        self._stack = ExitStack()
        self._analysis: Analysis | None = None

    @property
    def analysis(self) -> Analysis:
        if self._analysis is None:
            raise RecordingError("The recording has no figures. Read them after its `with` block.")
        return self._analysis

    @property
    def calls(self) -> list[Call]:
        """Every call, in order of starting."""
        return self.analysis.calls

    @property
    def functions(self) -> list[Function]:
        """The calls, merged by their place in the tree."""
        return self.analysis.functions

    @property
    def step_peak_bytes(self) -> int:
        """Most bytes alive at once among those that the block allocated."""
        return self.analysis.peak.step_peak_bytes

    @property
    def at_peak(self) -> dict[Category, int]:
        return self.analysis.peak.by_category

    @property
    def at_peak_sites(self) -> list[Site]:
        return self.analysis.at_peak_sites

    @property
    def timeline(self) -> list[Moment]:
        return self.analysis.peak.timeline

    @property
    def notes(self) -> list[str]:
        """What the figures leave out, where the recorder could tell."""
        return self.analysis.notes

    @property
    def total_seconds(self) -> float:
        return sum(call.seconds for call in self.calls if call.depth == 0)

    @property
    def total_used_bytes(self) -> int:
        return sum(call.used_bytes for call in self.calls if call.depth == 0)

    @property
    def total_acquired_bytes(self) -> int:
        return sum(call.acquired_bytes for call in self.calls if call.depth == 0)

    def __str__(self) -> str:
        if self._analysis is None:
            return "A recording whose block has not ended."
        return recording_text(self.at_peak, self.at_peak_sites, self.functions, self.notes)

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(alone())
            if self._pauses_collector:
                stack.enter_context(collector_paused())
            self._analysis = None
            stack.enter_context(self._watching())
            self._stack = stack.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._stack.close()
        except Exception:
            # The block's own exception matters more than the loss of its figures.
            if error is None:
                raise

    @contextmanager
    def _watching(self) -> Iterator[None]:
        device, marks = self._device, Marks()
        device.synchronize()
        counters = device.counters()
        ledger = self._ledger or Ledger()
        changes = Changes(device, ledger, counters.reserved_bytes if counters else None)
        changes.is_setting_up = self._begins_with_set_up
        hooks = Hooks(marks, self._sources, self._owners, device.torch, self._before_call)
        running = Running(
            marks, self._sources, self._owners, device.torch, hooks if self._hooked else None
        )
        with self._profiling() as profiler, private.Span(_ROOT):
            with hooks.installed() if self._hooked else nullcontext(), announced(running):
                yield
            marks.close_spans()
            marks.claim(lambda: self._owners.claims(device.torch))
        if self.moment is not None:
            with collector_paused():
                self._analysis = analyse(
                    profiler, _ROOT, device, marks, changes, hooks, self.moment
                )

    @contextmanager
    def _profiling(self) -> Iterator[profile]:
        profiler = self._device.profiler()
        profiler.__enter__()
        try:
            yield profiler
        finally:
            if self.moment is None and self._device.torch.type != "cpu":
                private.observe_ops(False)
            elif private.profiler_is_on():
                self._device.synchronize()
                profiler.__exit__(None, None, None)


def record(
    model: nn.Module | None = None, *, device: torch.device | str | None = None
) -> Recording:
    """Measure a block of code, function by function.

        with gradcost.record(model) as r:
            loss_fn(model(x), y).backward()
        print(r)

    `model` gives modules their names, and tells gradients from other tensors. The device is the
    model's. Without a model it is the current GPU if CUDA is in use, and otherwise the CPU.
    """
    if model is not None and not isinstance(model, nn.Module):
        raise TypeError(f"record() takes an nn.Module or nothing, but got {type(model).__name__}.")
    owners = Owners(model)
    return Recording(owners, device_for(_device_of(owners) if device is None else device))


def _device_of(owners: Owners) -> torch.device | str:
    devices = owners.devices()
    if len(devices) > 1:
        names = ", ".join(sorted(map(str, devices)))
        raise RecordingError(f"The model lies on {names}. Choose one with record(model, device=…).")
    if devices:
        return devices.pop()
    return "cuda" if torch.cuda.is_initialized() else "cpu"
