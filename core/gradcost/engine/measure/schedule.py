"""Which steps of a watched loop are recorded. The others run untouched, and are timed.

What a loop does now and then, it does in round steps, counted from 0 or from 1. So the first steps
are all recorded but for those between, and later ones are recorded more and more rarely.
"""

from gradcost.engine.measure.history import History
from gradcost.spec.root import SCRIPT_STEPS

_SPACING = 1.5
_LATER = frozenset(round(SCRIPT_STEPS * _SPACING**power) for power in range(1, 60))
# A loop whose memory is on the move is timed only from here on, so that a failure has its lines.
_LATEST_FIRST_TIMED = 13


def is_recorded(history: History, last: int | None) -> bool:
    """Of the step that comes next."""
    number = history.steps + 1
    if number > SCRIPT_STEPS or number == last:
        return number == last or number in _LATER
    if number % 5 not in (3, 4) or len(history.peaks_bytes) < 2:
        return True
    *_, before, latest = history.peaks_bytes.values()
    return before != latest and number < min(_LATEST_FIRST_TIMED, (last or SCRIPT_STEPS) - 2)


def has_census(number: int, last: int | None) -> bool:
    return number <= SCRIPT_STEPS or number == last or number in _LATER
