"""What the reader of a profile has to know about its figures."""

from collections.abc import Iterator

from gradcost.engine.measure.history import NOTABLE, History, TrackedStep
from gradcost.engine.measure.leaks.tensors import Pile
from gradcost.engine.measure.recorder.threads import is_distributed
from gradcost.profile import Memory, Site
from gradcost.units import format_bytes

# Less, kept once, is not worth a reader's time.
_LEAST_PILE_BYTES = 64 * 1024


def notes_of(
    step: TrackedStep, history: History, memory: Memory, piles: list[Pile]
) -> Iterator[str]:
    # A step that ran out of memory never ended, and so is not among those that are compared.
    if step.number <= history.steps:
        yield from filter(None, [" ".join(_differences(history))])
    yield from _growth(history, memory, piles)
    # A pool's own counter vouches for such bytes.
    if step.unheld_bytes and not step.counters and not is_distributed():
        yield (
            f"{step.unheld_bytes:,} bytes of `other` belong to no tensor that Python can "
            "reach. Native code keeps them, or a Python thread freed them unseen."
        )
    counted = step.counters.allocated_peak_bytes if step.counters else step.peak_bytes
    # A script may reset the counter itself.
    if counted > step.peak_bytes and not step.analysis.failed:
        yield (
            f"The allocator's events add up to a peak of {step.peak_bytes:,} bytes, but its own "
            f"counter says {counted:,}. Some allocations were not reported, so take the counter's "
            "figure for the real peak."
        )


def _differences(history: History) -> Iterator[str]:
    peaks, bare = history.step_peaks_bytes, history.bare_number
    if bare is not None and peaks[bare - 1] != peaks[bare]:
        yield (
            f"The step peak was {peaks[bare - 1]:,} bytes, but {peaks[bare]:,} in the next step, "
            "which ran without hooks. Either the model's steps differ, or the hooks with which "
            "gradcost finds modules and lines make it take another path."
        )
    # A job's first steps may still be filling a cache.
    steady = [n for n in peaks if n != bare and (bare is None or n >= bare - 1)]
    if len({peaks[number] for number in steady}) > 1:
        low, high = (pick(history.peaks_bytes[n] for n in steady) for pick in (min, max))
        if high > NOTABLE * low:
            yield (
                f"The peaks of the steps differ, from {low:,} to {high:,} bytes. The figures are "
                "those of the largest step that was recorded, and later steps may be larger still."
            )


def _growth(history: History, memory: Memory, piles: list[Pile]) -> Iterator[str]:
    if memory.garbage_sites:
        yield (
            f"A step leaves {format_bytes(memory.garbage_bytes_per_step or 0)} of tensors in "
            f"reference cycles{_where(memory.garbage_sites[0])}. They pile up until Python's "
            "garbage collector runs, so the peak of a long run can be many times this one. Break "
            "the cycle, or call gc.collect() after each step."
        )
    for site in (memory.host_leak_sites or [])[:1]:
        yield (
            f"Host memory leaks by about {format_bytes(memory.host_leak_bytes_per_step or 0)} a "
            "step, which the peak does not include. Most of it is held by "
            f"{site.holder}{_where(site)}."
        )
    undecided = (pile for pile in piles if pile.is_undecided(history.steps))
    if (pile := next(undecided, None)) and pile.site.bytes >= _LEAST_PILE_BYTES:
        held = f" in {pile.site.holder}" if pile.site.holder else ""
        yield (
            f"{format_bytes(pile.site.bytes)} more are kept{held} than after the first step"
            f"{_where(pile.site)}. They last grew in step {pile.last_rise} of {history.steps}. "
            "Watch more steps to see whether that goes on."
        )


def _where(site: Site) -> str:
    return f", from {site.source}" if site.source else ""
