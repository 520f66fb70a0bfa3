"""Hold a test to a peak and to not leaking, and say which lines are guilty."""

import gc
from collections.abc import Iterator, Mapping
from contextlib import nullcontext, suppress
from typing import Self
from weakref import ref

import torch

from gradcost.engine.measure.figures import figures_of
from gradcost.engine.measure.leaks.reach import Reach
from gradcost.engine.measure.profile import profile_of
from gradcost.engine.measure.recorder.live_tensors import live_storages
from gradcost.engine.measure.watched import LEAST_STEPS_FOR_LEAKS, OTHER_THREAD
from gradcost.engine.measure.watcher import Watcher
from gradcost.errors import RecordingError
from gradcost.report.text import leaks_text, peak_lines_text
from gradcost.spec import parse_spec
from gradcost.units import format_bytes
from gradcost.wire import NO_STEP


class HeldToLimits:
    """What other tests have left does not count. The fixtures do, and each model that runs."""

    def __init__(
        self, fixtures: Mapping[str, object], max_peak_bytes: int | None, no_leak: bool
    ) -> None:
        self.complaint = ""
        self._fixtures, self._max_peak_bytes, self._no_leak = fixtures, max_peak_bytes, no_leak

    def __enter__(self) -> Self:
        self._watcher = Watcher(None, is_exhaustive=True)
        self._watcher.tracker.ignored = _left_by_others(self._fixtures)
        self._watcher.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with suppress(RecordingError) if error else nullcontext():
            self._watcher.stop(error)
        if error is None:
            self.complaint = "\n\n".join(self._complaints())

    def _complaints(self) -> Iterator[str]:
        watcher, history = self._watcher, self._watcher.tracker.history
        if self._no_leak and history.steps < LEAST_STEPS_FOR_LEAKS:
            raise RecordingError(
                f"no_leak needs {LEAST_STEPS_FOR_LEAKS} steps or more to tell a leak from a "
                f"warm-up, and the test took {history.steps}. Run more training steps in it. "
                f"{NO_STEP}"
            )
        if watcher.saw_other_thread:
            raise RecordingError(OTHER_THREAD)
        steps = filter(None, (history.largest, history.first, watcher.rest))
        step = max(steps, key=lambda step: step.peak_bytes)
        spec = parse_spec({"model": {"kind": "script", "command": ["pytest"]}})
        profile = profile_of(
            figures_of(step, history, watcher.owners), spec, watcher.tracker.device
        )
        most = self._max_peak_bytes
        if most is not None and step.peak_bytes > most:
            yield (
                f"The peak of {format_bytes(step.peak_bytes)} ({step.peak_bytes:,} bytes) is over "
                f"max_peak, which is {format_bytes(most)} ({most:,} bytes).\n\n"
                f"{peak_lines_text(profile)}"
            )
        elif most is not None and watcher.has_missed_calls:
            raise RecordingError(
                "Not all of the test was recorded, so its peak is not known. Either it makes too "
                "many torch calls between two steps, or it uses torch.profiler itself. Call "
                "gradcost.step() more often, or turn the profiler off."
            )
        if self._no_leak and (leaks := leaks_text(profile)):
            yield f"The test leaks memory over its {history.steps} steps.\n\n{leaks}"


def _left_by_others(fixtures: Mapping[str, object]) -> dict[int, ref[torch.UntypedStorage]]:
    gc.collect()
    given = [tensor for tensor, _ in Reach(fixtures.items()).tensors.values()]
    own = {found.address for found in live_storages(given)}
    return {
        found.address: ref(found.storage) for found in live_storages() if found.address not in own
    }
