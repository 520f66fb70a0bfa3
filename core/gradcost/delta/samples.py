"""Tell whether the peaks of two runs' steps differ by more than chance.

Under random depth or random lengths, the largest of twenty steps is luck. Its spread cannot be
guessed from the spread of the steps either, because lengths have long tails. So these tests go by
the order of the steps, which has the same odds under every distribution.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import sqrt
from statistics import correlation, fmean, median_low, pvariance

Samples = Sequence[int]

# Fewer steps show no pattern, and no order that chance could not give.
ENOUGH_STEPS = 8
# In standard deviations. Chance goes further about once in 200 times.
_LEAST_SCORE = 2.8
_LEAST_CORRELATION = 0.9
_REGULAR_SHARE = 0.75
# How far a long tail can carry a single step, and all the steps of a very short run.
_LONE_SPREADS = 12


def changes_of(samples: Samples, lag: int = 1) -> list[int]:
    return [after - before for before, after in zip(samples, samples[lag:], strict=False)]


def spread_of(samples: Samples) -> int:
    return max(samples) - min(samples)


def has_pattern(samples: Samples, share: float = _REGULAR_SHARE) -> bool:
    """Whether that share of the steps is equal, or equally far above the step a period earlier."""
    # A long run is regular in its beginning too, and each period costs a pass over all of it.
    samples = samples[:200]
    if samples.count(median_low(samples)) >= share * len(samples):
        return True
    for lag in range(1, len(samples) // 2 + 1):
        changes = changes_of(samples, lag)
        if changes.count(median_low(changes)) >= share * len(changes):
            return True
    return False


def move_together(old: Samples, new: Samples) -> bool:
    """Whether both rise and fall in the same steps, as they do with one seed or one schedule."""
    count = min(len(old), len(new))
    before, after = (changes_of(samples[:count]) for samples in (old, new))
    if count < ENOUGH_STEPS or len(set(before)) < 2 or len(set(after)) < 2:
        return False
    return correlation(_ranks(before), _ranks(after)) >= _LEAST_CORRELATION


def is_above(high: Samples, low: Samples, noise_bytes: int) -> bool:
    """Any step, even a fixed evaluation, may be off by `noise_bytes`."""
    return (
        outranks(high, low)
        or _is_far_above(high, low)
        or _has_higher_spikes(high, low, noise_bytes)
    )


def _ranks(values: Samples) -> list[int]:
    ordered = sorted(values)
    return [bisect_left(ordered, value) + bisect_right(ordered, value) for value in values]


def outranks(high: Samples, low: Samples) -> bool:
    """Savage's rank test, in which the largest steps weigh the most."""
    ordered = sorted([*high, *low])
    count = len(ordered)
    sums = [0.0, *accumulate(accumulate(1 / left for left in range(count, 0, -1)))]

    def score(value: int) -> float:
        first, end = bisect_left(ordered, value), bisect_right(ordered, value)
        return (sums[end] - sums[first]) / (end - first)

    variance = pvariance(list(map(score, ordered))) * len(low) / len(high) / (count - 1)
    return fmean(map(score, high)) - 1 > _LEAST_SCORE * sqrt(variance) > 0


def _is_far_above(high: Samples, low: Samples) -> bool:
    """For a side with too few steps to be outranked."""
    spreads = 1 if max(len(high), len(low)) >= ENOUGH_STEPS else _LONE_SPREADS
    return min(high) - max(low) > spreads * max(spread_of(high), spread_of(low))


def _has_higher_spikes(high: Samples, low: Samples, noise_bytes: int) -> bool:
    """An evaluation among random steps is too rare to move the ranks."""
    spikes, rise = _spikes(high), max(high) - max(low)
    if not spikes or rise <= noise_bytes:
        return False
    if spikes == _spikes(low):
        # The evaluation's own size may be random too.
        spreads = (spread_of([side[step] for step in spikes]) for side in (high, low))
        return rise > _LONE_SPREADS * (max(spreads) - noise_bytes)
    others = [value for step, value in enumerate(high) if step not in spikes]
    if not _top_repeats(high):
        return rise > _LONE_SPREADS * max(spread_of(others), spread_of(low))
    return rise > spread_of(others) or bool(_spikes(low) and _top_repeats(low))


def _spikes(samples: Samples) -> list[int]:
    """The few steps that are further above the others than those are apart."""
    if len(samples) >= ENOUGH_STEPS:
        ordered = sorted(samples)
        for below, above in pairwise(ordered[len(ordered) * 2 // 3 - 1 :]):
            if above - below > below - ordered[0]:
                return [step for step, value in enumerate(samples) if value >= above]
    return []


def _top_repeats(samples: Samples) -> bool:
    second, first = sorted(samples)[-2:]
    return (first - second) * 100 <= first
