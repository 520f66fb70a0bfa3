"""A step's peak alone, at a cost that does not show in its time: no op is observed."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate

from gradcost.engine.measure.recorder import private
from gradcost.engine.measure.recorder.devices import Counters, Device
from gradcost.engine.measure.recorder.running import alone


class Meter:
    def __init__(self, device: Device) -> None:
        self._device = device
        # The most that was alive above the start. None if another profiler got in the way.
        self.step_peak_bytes: int | None = None
        self._end_ns: int | None = None
        self._at_end: Counters | None = None

    def mark_end(self) -> None:
        """What follows does not count. Unlike leaving the block, this works inside backward."""
        self._end_ns, self._at_end = time.time_ns(), self._device.counters()

    @contextmanager
    def running(self) -> Iterator[None]:
        if (before := self._device.counters()) is not None:
            self._device.reset_peaks()
            yield
            if not private.is_forked_off_cuda() and (
                after := self._at_end or self._device.counters()
            ):
                self.step_peak_bytes = max(0, after.allocated_peak_bytes - before.allocated_bytes)
            return
        with alone():
            private.start_allocation_log()
            try:
                yield
            finally:
                if (sizes := private.stop_allocation_log(self._end_ns)) is not None:
                    self.step_peak_bytes = max(accumulate(sizes, initial=0))
