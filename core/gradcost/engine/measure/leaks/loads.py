"""Tell a value that grows because the batches do from one that results are concatenated to."""

from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

from gradcost.engine.measure.leaks import trend

# How much faster than the batches a concatenation has to grow.
_OUTGROWING = 1.5


class Load(NamedTuple):
    """Of a recorded step."""

    # What it allocated and freed again.
    work_bytes: int
    # What its first model was called with.
    input_bytes: int


# By step. None where that was not recorded.
Loads = Mapping[int, Load | None]


def swells(sizes: trend.Levels, loads: Loads, is_concatenated: bool, first_counts: bool) -> bool:
    """For a value that each step replaces."""
    if max(sizes) <= 2 or any(later < earlier for earlier, later in pairwise(sizes.values())):
        return False
    if not trend.keeps_growing(sizes, first_counts):
        return False
    known = [(step, load) for step, load in loads.items() if step > 1 and load and step in sizes]
    grown = [(a, b) for a, b in pairwise(known) if sizes[b[0]] > sizes[a[0]]]
    if 3 * sum(before == after for (_, before), (_, after) in grown) >= len(grown):
        return True
    if len({load.input_bytes for _, load in known}) == 1:
        return is_concatenated
    # A table for the longest sequence so far grows only when a longer one comes.
    risen = set(trend.rises(sizes))
    is_longest = [
        all(load.input_bytes > other.input_bytes for _, other in known[:index])
        for index, (step, load) in enumerate(known)
        if step in risen
    ]
    if 2 * sum(is_longest) < len(is_longest):
        return True
    (first, early), (last, late) = known[0], known[-1]
    return (
        is_concatenated
        and sizes[last] * early.input_bytes > _OUTGROWING * sizes[first] * late.input_bytes
    )
