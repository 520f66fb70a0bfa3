"""Which steps of a watched loop are recorded. The others run untouched, and are timed.

What a loop does now and then, it does in round steps, counted from 0 or from 1. So the first steps
are all recorded but for those between, and later ones are recorded more and more rarely.
"""

from dataclasses import dataclass

import torch

from gradcost.engine.measure.history import History
from gradcost.engine.measure.recorder.threads import is_distributed
from gradcost.spec.root import SCRIPT_STEPS

# Among the first steps, the third and the fourth of every five may be timed.
_CYCLE, _TIMED = 5, (3, 4)
_SPACING = 1.5
_LATER = frozenset(round(SCRIPT_STEPS * _SPACING**power) for power in range(1, 60))
# A loop whose memory is on the move is timed only from here on, so that a failure has its lines.
_LATEST_FIRST_TIMED = 13
_MOST_DENSE = 200
_LEAST_CALLS = 500
_MOST_LATE_EVALUATIONS = 3
# The profiler keeps over a kilobyte for each event. A recording is broken off after so many calls
# in a row that train nothing, as in an evaluation, and after so many of any kind.
MOST_IDLE_CALLS = 20_000
MOST_CALLS = 100_000


def is_recorded(history: History, last: int | None) -> bool:
    """Of the step that comes next."""
    number = history.steps + 1
    if number > SCRIPT_STEPS or number == last:
        return number == last or number in _LATER
    cycle, place = divmod(number, _CYCLE)
    if place not in _TIMED or len(history.peaks_bytes) < 2:
        return True
    # What happened in a timed step may come again in just such steps.
    if history.has_missed_a_peak or history.lacks_a_line:
        return True
    *_, before, latest = history.peaks_bytes.values()
    next_chance = (cycle + 1) * _CYCLE + _TIMED[0]
    can_wait = next_chance <= _LATEST_FIRST_TIMED and next_chance < (last or SCRIPT_STEPS)
    return before != latest and can_wait


def is_metered(history: History) -> bool:
    """Of a timed step that comes next. One that was too long to record is too long for this too."""
    # What gloo's threads free can only be booked in a recording.
    return history.steps < SCRIPT_STEPS and not history.partial and not is_distributed()


def has_census(number: int, last: int | None, is_dense: bool = False) -> bool:
    if is_dense and number % 5 == 0 and number <= _MOST_DENSE:
        return True
    return number <= SCRIPT_STEPS or number == last or number in _LATER


@dataclass
class RecordedCalls:
    """How long the recording has become."""

    total: int = 0
    # The latest ones that trained nothing.
    idle: int = 0

    @property
    def have_long_been_idle(self) -> bool:
        return self.idle > MOST_IDLE_CALLS

    @property
    def are_too_many(self) -> bool:
        return self.idle > MOST_IDLE_CALLS or self.total > MOST_CALLS


class Evaluations:
    """Notice an evaluation as it begins, so that a step which was to be timed can be recorded.

    It comes before the step's first forward pass, and calls more modules without gradients than the
    loop usually does there, as for a teacher. From that pass on the step needs no hook.
    """

    def __init__(self) -> None:
        self.is_training = False
        self._calls = self._late = 0
        self._usual: int | None = None

    def begin_step(self) -> None:
        self._calls, self.is_training = 0, False

    def note_call(self, trains: bool, history: History) -> None:
        if not self.is_training:
            self.is_training = trains
            self._calls += not torch.is_grad_enabled()
            if trains and history.steps:
                self._usual = min(self._calls, self._calls if self._usual is None else self._usual)

    def is_looked_for(self, history: History) -> bool:
        """In a tiny model's later steps, looking would take a notable share of the time."""
        if self._usual is None or history.largest is None:
            return False
        is_large = len(history.largest.analysis.calls) >= _LEAST_CALLS
        return history.steps < SCRIPT_STEPS or (is_large and self._late < _MOST_LATE_EVALUATIONS)

    def has_begun(self, history: History) -> bool:
        has_begun = self._usual is not None and self._calls > self._usual
        self._late += has_begun and history.steps >= SCRIPT_STEPS
        return has_begun
