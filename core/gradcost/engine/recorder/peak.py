"""Explain the peak of a recording: when it came, what was alive, and the way there."""

from dataclasses import dataclass
from itertools import accumulate

from gradcost.engine.recorder.changes import Change
from gradcost.engine.recorder.ledger import Block
from gradcost.profile import CATEGORIES, Category, Moment, Phase

MAX_MOMENTS = 512


@dataclass(frozen=True, kw_only=True)
class Peak:
    step_peak_bytes: int
    phase: Phase
    alive: list[Block]
    by_category: dict[Category, int]
    timeline: list[Moment]


def find_peak(resident: list[Block], log: list[Change]) -> Peak:
    # Item i is the growth after the first i changes.
    growth = list(accumulate((change.bytes for change in log), initial=0))
    top = growth.index(max(growth))
    freed = {change.block for change in log[:top] if change.bytes < 0}
    made = [change.block for change in log[:top] if change.bytes > 0]
    alive = [block for block in resident + made if block not in freed]
    return Peak(
        step_peak_bytes=growth[top],
        phase=log[max(top - 1, 0)].phase if log else "forward",
        alive=alive,
        by_category=_by_category(alive),
        timeline=_timeline(resident, log, _kept_moments(growth)),
    )


def _by_category(blocks: list[Block]) -> dict[Category, int]:
    totals = dict.fromkeys(CATEGORIES, 0)
    for block in blocks:
        totals[block.category] += block.bytes
    return totals


def _kept_moments(growth: list[int]) -> list[int]:
    """The two ends, and the highest point of each stretch between. One of those is the peak."""
    width = -(-len(growth) // (MAX_MOMENTS - 2))
    starts = range(0, len(growth), width)
    highest = (growth.index(max(growth[start : start + width]), start) for start in starts)
    return sorted({0, len(growth) - 1, *highest})


def _timeline(resident: list[Block], log: list[Change], kept: list[int]) -> list[Moment]:
    totals = _by_category(resident)
    moments = []
    done = 0
    for count in kept:
        for change in log[done:count]:
            totals[change.block.category] += change.bytes
        done = count
        moments.append(
            Moment(
                seconds=log[count - 1].time_ns / 1e9 if count else 0.0,
                phase=log[max(count - 1, 0)].phase if log else "forward",
                live_bytes=sum(totals.values()),
                by_category=totals,
            )
        )
    return moments
