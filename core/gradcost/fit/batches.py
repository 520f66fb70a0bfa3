"""The largest batch that each strategy fits, without accumulation."""

from collections.abc import Callable, Iterator
from functools import partial

from gradcost.fit.search import Search
from gradcost.fit.trials import Trial, Trials
from gradcost.spec.techniques import SEARCH_ORDER
from gradcost.spec.techniques.base import Changes, Way

_MOST_SAMPLES = 2**24
_MOST_GROWTH = 64
# Real runs in which a prediction may turn out to be too hopeful.
_MOST_RUNS = 3


def largest_batches(trials: Trials, search: Search, runs: bool) -> Iterator[Trial]:
    budget_bytes, start = search.budget_bytes, search.spec.batch_size or 1
    for way in [way for technique in SEARCH_ORDER for way in technique.ways_to_grow(search)]:
        size = largest(partial(_peak_at, way, search.start), start, budget_bytes)
        for _ in range(_MOST_RUNS):
            trial = way(search.start | {"batch_size": max(size, 1)}, True)
            if not isinstance(trial, Trial):
                break
            if runs and trial.is_within(budget_bytes):
                trials.run(trial)
            if size <= 1 or trial.is_within(budget_bytes):
                break
            size = min(size - 1, size * budget_bytes // (trial.peak_bytes or budget_bytes))
        yield from [trial] if isinstance(trial, Trial) else []
        start = max(size, 1)


def _peak_at(way: Way, start: Changes, size: int) -> int | None:
    trial = way(start | {"batch_size": size}, False)
    return trial.peak_bytes if trial else None


def largest(peak_at: Callable[[int], int | None], start: int, budget_bytes: int) -> int:
    """The size that fits while the next does not, or 0. A peak is nearly a line in the size."""
    low, high = 0, _MOST_SAMPLES + 1
    seen: list[tuple[int, int]] = []
    size = min(start, _MOST_SAMPLES)
    while high - low > 1:
        peak = peak_at(size)
        low, high = (size, high) if peak is not None and peak <= budget_bytes else (low, size)
        seen += [] if peak is None else [(size, peak)]
        guess = 2 * size if low == size else size // 2
        # After some tries it only halves, which ends however the peak is curved.
        if 2 <= len(seen) <= 6 and peak is not None and seen[-1][1] != seen[-2][1]:
            (a, at_a), (b, at_b) = seen[-2:]
            guess = min(b + (budget_bytes - at_b) * (b - a) // (at_b - at_a), _MOST_GROWTH * size)
        elif high <= _MOST_SAMPLES:
            guess = (low + high) // 2
        size = min(max(guess, low + 1), high - 1)
    return low
