"""Find how much of each change in memory counts, because chance does not explain it."""

import re
from collections import Counter
from math import sqrt
from statistics import fmean, variance

from gradcost.delta import samples
from gradcost.delta.samples import ENOUGH_STEPS, Samples, changes_of
from gradcost.delta.values import LEAKS, Figure
from gradcost.profile import Memory, Site

# The host's figure differs by a few percent between like runs.
_HOST_RATIO = 1.25
# Less is given as 0, so a leak of this size can come and go between like runs.
_LEAST_HOST_BYTES = 1000
# For a leak that may be of random size, and has no figure for each step.
_RANDOM_RATIO = 2
_STANDARD_ERRORS = 3.2
# What a step leaves behind can vary far more than a small leak does.
_SURE_RATIO = 10


def gated_peak_bytes(memory: Memory) -> int:
    """A GPU's blocks depend on its cache's history. The bytes that were asked for do not."""
    return memory.requested_peak_bytes or memory.peak_bytes


def spread_bytes(old: Memory, new: Memory) -> int | None:
    """How far apart the peaks of one side's steps are, or None unless they differ by chance."""
    before, after = _peaks(old), _peaks(new)
    # Most steps are alike under a leak in random steps too, but its sum is luck.
    leaks_at_random = old.leak_bytes_per_step and new.leak_bytes_per_step and _leak_error(old, new)
    is_regular = _is_regular(old) and _is_regular(new) and not leaks_at_random
    if is_regular or samples.move_together(before, after):
        return None
    return max(samples.spread_of(before), samples.spread_of(after))


def counted_bytes(old: Memory, new: Memory) -> dict[Figure, int]:
    """A leak that either side has no figure for is left out."""
    is_random = spread_bytes(old, new) is not None
    counted: dict[Figure, int] = {
        "peak_bytes": _random_peak(old, new) if is_random else _regular_peak(old, new)
    }
    for figure in LEAKS:
        if getattr(old, figure) is not None and getattr(new, figure) is not None:
            counted[figure] = _counted_leak(figure, old, new, is_random)
    return counted


def _peaks(memory: Memory) -> Samples:
    return memory.peak_samples_bytes or [memory.peak_bytes]


def _residents(memory: Memory) -> Samples:
    """Without those from before the warm-up had ended."""
    return memory.resident_samples_bytes[-max(len(_peaks(memory)), 2) :]


def _later_residents(memory: Memory) -> Samples:
    residents = _residents(memory)
    return residents[len(residents) // 2 :]


def _is_regular(memory: Memory) -> bool:
    peaks = _peaks(memory)
    if len(peaks) >= ENOUGH_STEPS:
        return samples.has_pattern(peaks)
    leak, garbage = memory.leak_bytes_per_step, memory.garbage_bytes_per_step or 0
    return set(changes_of(peaks)[-1:]) <= {0, leak, leak + garbage}


def _peak_change(old: Memory, new: Memory) -> int:
    if old.requested_peak_bytes and new.requested_peak_bytes:
        return new.requested_peak_bytes - old.requested_peak_bytes
    return new.peak_bytes - old.peak_bytes


def _regular_peak(old: Memory, new: Memory) -> int:
    """A side that was watched for longer may have met a step that the other would have too."""
    before, after, change = _peaks(old), _peaks(new), _peak_change(old, new)
    count = min(len(before), len(after))
    if len(before) == len(after) or count < ENOUGH_STEPS:
        return change
    return change if (max(after[:count]) - max(before[:count])) * change > 0 else 0


def _random_peak(old: Memory, new: Memory) -> int:
    before, after, change = _peaks(old), _peaks(new), _peak_change(old, new)
    # A step begins with what the last one left in the script's variables.
    noise_bytes = max(samples.spread_of(_later_residents(side) or [0]) for side in (old, new))
    if _piles_up(old, new):
        before, after, noise_bytes = _own_peaks(old), _own_peaks(new), 0
    lasting = _lasting_change(old, new)
    for sign, high, low in ((1, after, before), (-1, before, after)):
        if samples.is_above(high, low, noise_bytes):
            return sign * max(sign * change, sign * lasting, 0)
    return lasting


def _piles_up(*sides: Memory) -> bool:
    """Late optimizer state and leaks carry one step's luck into all the later steps."""
    only_grow = all(
        len(_residents(side)) == len(_peaks(side)) >= ENOUGH_STEPS
        and min(changes_of(_residents(side))) >= 0
        for side in sides
    )
    return only_grow and any(_settled_bytes(side) is None for side in sides)


def _own_peaks(memory: Memory) -> Samples:
    return [peak - held for peak, held in zip(_peaks(memory), _residents(memory), strict=True)]


def _lasting_change(old: Memory, new: Memory) -> int:
    """The change in what every step holds, whatever its luck."""
    had, has = _optimizer_state(old), _optimizer_state(new)
    before, after = (_settled_bytes(memory) for memory in (old, new))
    if before is not None and after is not None and had.keys() == has.keys():
        return after - before
    # A layer that has been skipped so far has no state yet.
    modules = had.keys() & has.keys() if had and has else had.keys() | has.keys()
    weights = new.at_peak.get("parameters", 0) - old.at_peak.get("parameters", 0)
    return weights + sum(has[module] - had[module] for module in modules)


def _optimizer_state(memory: Memory) -> Counter[str | None]:
    state: Counter[str | None] = Counter()
    for site in memory.at_peak_sites:
        if site.category == "optimizer":
            state[site.module] += site.bytes
    return state


def _settled_bytes(memory: Memory) -> int | None:
    later = _later_residents(memory)
    return later[0] if len(set(later)) == 1 and 2 * len(later) >= ENOUGH_STEPS else None


def _counted_leak(figure: Figure, old: Memory, new: Memory, is_random: bool) -> int:
    before: int = getattr(old, figure)
    after: int = getattr(new, figure)
    less, more = sorted((before, after))
    ratio = _RANDOM_RATIO if is_random and less else 1
    if figure == "host_leak_bytes_per_step":
        is_clear = more > max(less, _LEAST_HOST_BYTES) * max(ratio, _HOST_RATIO)
        return after - before if is_clear else 0
    if figure == "garbage_bytes_per_step":
        is_clear = more > ratio * less
    else:
        is_far = more - less > _STANDARD_ERRORS * _leak_error(old, new)
        is_clear = is_far or more > _SURE_RATIO * less
    had, has = (getattr(memory, LEAKS[figure]) or [] for memory in (old, new))
    return after - before if is_clear else _added_bytes(had, has) - _added_bytes(has, had)


def _leak_error(old: Memory, new: Memory) -> float:
    """The standard error of the difference between the two sides' growth in a step."""
    sides = [_residents(memory) for memory in (old, new) if memory.peak_samples_bytes]
    if len(sides) == 2 and samples.move_together(*sides):
        return 0
    growths = [changes_of(side) for side in sides if not samples.has_pattern(side, share=1)]
    # If only one side varies, the other may look even by luck.
    squares = [variance(growth) / len(growth) for growth in growths if len(growth) > 1]
    return sqrt(2 * fmean(squares)) if squares else 0


def _added_bytes(had: list[Site], has: list[Site]) -> int:
    """Of a further leak, with a line and a holder of its own. A rename adds neither."""

    def holder(site: Site) -> str:
        return re.sub(r"\d+", "", site.holder or "")

    known = set(map(holder, had))
    has_more_lines = len({site.source for site in has}) > len({site.source for site in had})
    if not (has_more_lines and len(set(map(holder, has))) > len(known)):
        return 0
    return sum(site.bytes for site in has if holder(site) not in known)
