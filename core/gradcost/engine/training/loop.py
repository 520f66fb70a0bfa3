"""The order of a job's steps: warm up, record until memory is steady, confirm, then time."""

import gc
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from gradcost.engine.measure.collector import collector_paused, older_objects_ignored
from gradcost.engine.measure.recorder.calls import Call
from gradcost.engine.measure.recorder.devices import Device
from gradcost.engine.measure.recorder.ledger import largest_sites
from gradcost.engine.measure.tracker import TrackedStep, Tracker
from gradcost.engine.ops import estimating
from gradcost.engine.training.step import Step
from gradcost.profile import Function, Memory, Time

# Memory that still grows in the last of this many steps after the warm-up is a leak.
_MOST_RECORDED_STEPS = 3

Progress = Callable[[str], None]


class Timing(Time):
    """In an estimate these are on the modelled clock, and do not reach its profile."""

    step_seconds: float
    recorded_seconds: float


@dataclass(frozen=True, kw_only=True)
class Figures:
    """What a profile is made of, apart from the strategy's own part."""

    memory: Memory
    time: Timing
    calls: list[Call]
    functions: list[Function]
    notes: list[str]
    # Of the model as it was built.
    resolved: dict[str, Any]
    is_training: bool


@dataclass(frozen=True, kw_only=True)
class Measurement(Figures):
    step: Step


def measure(
    build: Callable[[], Step],
    device: Device,
    timed_steps: int,
    progress: Progress,
    first_gradients: Callable[[Step], None] | None = None,
) -> Measurement:
    with older_objects_ignored():
        with collector_paused():
            progress("building the model")
            tracker = Tracker(build, device)
            progress("warming up")
            tracker.run(before_update=first_gradients and (lambda: first_gradients(tracker.step)))
            for _ in range(device.warm_up_steps - 1):
                tracker.run()
            recorded = _record_until_steady(tracker, progress)
            bare = recorded
            if not estimating.is_on():
                progress("confirming the peak without hooks")
                bare = tracker.run(hooked=False)
        if estimating.is_on():
            samples = [sum(call.self_cost_seconds for call in recorded.analysis.calls)]
        else:
            steps = range(timed_steps)
            samples = [_timed(tracker.step, device, i, timed_steps, progress) for i in steps]
    return Measurement(
        step=tracker.step,
        calls=recorded.analysis.calls,
        functions=recorded.analysis.functions,
        resolved=tracker.step.workload.resolved,
        is_training=tracker.step.workload.model.training,
        memory=_memory(recorded, tracker.resident_samples_bytes),
        time=Timing(
            step_seconds=statistics.median(samples),
            samples_seconds=samples,
            recorded_seconds=recorded.analysis.wall_seconds,
        ),
        notes=[
            *tracker.step.notes(),
            *recorded.analysis.notes,
            *_disagreements(recorded, bare),
            *estimating.notes(),
        ],
    )


def _record_until_steady(tracker: Tracker, progress: Progress) -> TrackedStep:
    progress("recording a step")
    recorded = tracker.run()
    for _ in range(_MOST_RECORDED_STEPS - 1):
        if not tracker.step.anywhere(recorded.growth.total() > 0):
            break
        progress("memory grew: recording another step")
        recorded = tracker.run()
    return recorded


def _timed(step: Step, device: Device, index: int, count: int, progress: Progress) -> float:
    progress(f"timing step {index + 1} of {count}")
    step.clear_gradients()
    gc.collect()
    step.line_up()
    device.synchronize()
    start = time.perf_counter()
    step()
    device.synchronize()
    return time.perf_counter() - start


def _memory(recorded: TrackedStep, resident_samples_bytes: list[int]) -> Memory:
    peak, counters = recorded.analysis.peak, recorded.counters
    leak_bytes = max(0, recorded.growth.total())
    return Memory(
        peak_bytes=recorded.resident_bytes + peak.step_peak_bytes,
        resident_bytes=recorded.resident_bytes,
        step_peak_bytes=peak.step_peak_bytes,
        requested_peak_bytes=counters and counters.requested_peak_bytes,
        reserved_peak_bytes=counters and counters.reserved_peak_bytes,
        peak_phase=peak.phase,
        at_peak=peak.by_category,
        at_peak_sites=recorded.analysis.at_peak_sites,
        timeline=peak.timeline,
        leak_bytes_per_step=leak_bytes,
        leak_sites=largest_sites(recorded.growth) if leak_bytes else [],
        resident_samples_bytes=resident_samples_bytes,
    )


def _disagreements(recorded: TrackedStep, bare: TrackedStep) -> Iterator[str]:
    step_peak, bare_peak = (step.analysis.peak.step_peak_bytes for step in (recorded, bare))
    if step_peak != bare_peak:
        yield (
            f"The step peak was {step_peak:,} bytes, but {bare_peak:,} in the next step, which ran "
            "without hooks. The model's steps differ, or it takes another path when it is hooked."
        )
    if recorded.growth.total() <= 0 < bare.growth.total():
        yield (
            f"The recorded step leaked nothing, but the next one left {bare.growth.total():,} "
            "bytes behind. The model may leak in some of its steps."
        )
    # A pool's own counter vouches for such bytes.
    if recorded.unheld_bytes and not recorded.counters:
        yield (
            f"{recorded.unheld_bytes:,} bytes of `other` belong to no tensor that Python can "
            "reach. Native code keeps them, or a Python thread freed them unseen."
        )
    peak = recorded.resident_bytes + step_peak
    if recorded.counters and recorded.counters.allocated_peak_bytes != peak:
        yield (
            f"The allocator's events add up to a peak of {peak:,} bytes, but its own counter says "
            f"{recorded.counters.allocated_peak_bytes:,}. Some allocations were not reported."
        )
