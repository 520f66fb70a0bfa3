"""Tell a level that keeps growing from one that warmed up, levelled off or only varies."""

from collections.abc import Mapping
from itertools import accumulate, pairwise

# A cache that fills by chance gains less and less.
_LEAST_LATE_SHARE = 0.4
# After this many rises, a longer pause than any before may still be chance.
_MANY_RISES = 4

# By the number of the step after which it was read, in order. Step 0 is the start.
Levels = Mapping[int, int]


def rises(levels: Levels) -> list[int]:
    """The steps that left the level higher than ever before, and for good."""
    values = list(levels.values())
    highest = accumulate(values, max)
    floors = list(accumulate(reversed(values), min))[::-1]
    found = zip(list(levels)[1:], highest, floors[1:], strict=False)
    return [step for step, before, after in found if after > before]


def keeps_growing(levels: Levels, first_counts: bool = False) -> bool:
    """The first step fills every variable of a loop, so by default its rise does not count."""
    steps = list(levels)
    risen = [step for step in rises(levels) if step > 1 or first_counts or steps[-1] <= 2]
    if len(risen) < 2:
        return False
    previous = {step: before for before, step in pairwise(steps)}
    pause = max(previous[later] - earlier for earlier, later in pairwise(risen))
    if steps[-1] - risen[-1] > pause * (2 if len(risen) >= _MANY_RISES else 1):
        return False
    start = max(1, previous[risen[0]])
    middle = _level_at(levels, (start + steps[-1]) / 2)
    return levels[steps[-1]] - middle >= _LEAST_LATE_SHARE * (middle - levels[start])


def per_step(levels: Levels) -> int:
    """The growth after the first step, divided by the number of those steps and rounded up."""
    last = max(levels)
    return max(0, -((levels[1] - levels[last]) // (last - 1)))


def _level_at(levels: Levels, step: float) -> float:
    for (before, low), (after, high) in pairwise(levels.items()):
        if step <= after:
            return low + (high - low) * (step - before) / (after - before)
    return levels[max(levels)]
