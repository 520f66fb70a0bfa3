"""How much a peak has to move to count, for the bot's gate and for a history alike."""

from collections.abc import Mapping

from gradcost.delta.values import LEAKS, Figure

PERCENT = 1.0
FLOOR_BYTES = 64 * 1024


def direction_of(base_bytes: int, head_bytes: int, percent: float, floor_bytes: int) -> int:
    """1 if the peak grew by more than both, -1 if it shrank so, and otherwise 0."""
    change = head_bytes - base_bytes
    is_large = abs(change) > floor_bytes and abs(change) * 100 > percent * base_bytes
    return is_large * (1 if change > 0 else -1)


def directions_of(
    base_bytes: int, counted_bytes: Mapping[Figure, int], percent: float, floor_bytes: int
) -> tuple[int, int]:
    """The peak's and the leaks'. One kind of leak that shrinks does not make up for another."""
    peak = direction_of(base_bytes, base_bytes + counted_bytes["peak_bytes"], percent, floor_bytes)
    leaks = [counted_bytes.get(figure, 0) for figure in LEAKS]
    return peak, 1 if max(leaks) > 0 else -(min(leaks) < 0)
