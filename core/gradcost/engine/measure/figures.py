"""From the steps that were tracked to a profile's figures."""

import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from gradcost.engine.measure.recorder.analysis import Analysis
from gradcost.engine.measure.recorder.calls import Call
from gradcost.engine.measure.recorder.devices import Counters
from gradcost.engine.measure.recorder.ledger import Origin, largest_sites
from gradcost.engine.ops import estimating
from gradcost.profile import Function, Memory, Time


@dataclass(frozen=True, kw_only=True)
class TrackedStep:
    analysis: Analysis
    counters: Counters | None
    resident_bytes: int
    # The part of them that no tensor is known to hold.
    unheld_bytes: int
    # What the step left behind, less what it released of the step before.
    growth: Counter[Origin]


@dataclass(frozen=True, kw_only=True)
class Figures:
    """What a profile is made of, apart from the strategy's own part."""

    memory: Memory
    # In an estimate it is on the modelled clock, and does not reach the profile.
    time: Time
    calls: list[Call]
    functions: list[Function]
    notes: list[str]

    @property
    def step_seconds(self) -> float:
        assert self.time.step_seconds is not None
        return self.time.step_seconds


def figures_of(
    recorded: TrackedStep,
    bare: TrackedStep,
    resident_samples_bytes: list[int],
    samples: list[float],
) -> Figures:
    analysis = recorded.analysis
    if estimating.is_on():
        samples = [sum(call.self_cost_seconds for call in analysis.calls)]
    return Figures(
        calls=analysis.calls,
        functions=analysis.functions,
        memory=_memory(recorded, resident_samples_bytes),
        time=Time(
            step_seconds=statistics.median(samples) if samples else None,
            samples_seconds=samples,
            recorded_seconds=analysis.wall_seconds,
        ),
        notes=[*analysis.notes, *_disagreements(recorded, bare), *estimating.notes()],
    )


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
