"""What a profile says about its peak beside the figure, for the terminal and the page alike."""

from collections import Counter, defaultdict
from typing import NamedTuple

from gradcost.profile import Category, Memory, Profile
from gradcost.units import format_bytes


class PeakLine(NamedTuple):
    # None for what no line of the user's allocated.
    source: str | None
    bytes: int
    # Of most of its bytes.
    category: Category


def peak_lines(memory: Memory) -> list[PeakLine]:
    """The largest first. They sum to the peak."""
    held: dict[str | None, Counter[Category]] = defaultdict(Counter)
    for site in memory.at_peak_sites:
        held[site.source][site.category] += site.bytes
    lines = (PeakLine(at, parts.total(), parts.most_common(1)[0][0]) for at, parts in held.items())
    return sorted((line for line in lines if line.bytes), key=lambda line: -line.bytes)


def varying_peaks(memory: Memory) -> str:
    samples = memory.peak_samples_bytes or []
    if memory.failed_request or not samples or {*samples} == {memory.peak_bytes}:
        return ""
    low, high = min(samples), max(samples)
    ends = [format_bytes(low), format_bytes(high)]
    if ends[0] == ends[1]:
        ends = [f"{low:,} B", f"{high:,} B"]
    spread = f"from {ends[0]} to {ends[1]}" if low < high else ends[0]
    steps = f"{len(samples)} steps" if samples[1:] else "one step"
    return f"The peaks differ: {spread} in {steps}. The largest recorded step is shown."


def failed_request_sentence(memory: Memory) -> str:
    if (request := memory.failed_request) is None:
        return ""
    asked = "" if request.bytes is None else f" asking for {format_bytes(request.bytes)} more"
    where = f" at {request.source}" if request.source else ""
    return f"Step {request.step} ran out of memory{asked}{where}."


def fullest_rank(profile: Profile) -> int | None:
    """The rank whose memory is the top level's."""
    ranks = profile.ranks or []
    same = (rank for rank in ranks if rank.memory == profile.memory)
    found = next(same, None) or max(ranks, key=lambda rank: rank.memory.peak_bytes, default=None)
    return None if found is None else found.rank
