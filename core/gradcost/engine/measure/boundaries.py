"""Tell which updates end a step, in a loop that may have several optimizers.

A GAN's loop updates the discriminator and then the generator, and that is one step. Which optimizer
comes last is known only when the first comes round again. Until then, each prolongs the first step.
"""

import sys
from collections import Counter

import torch

from gradcost.engine.measure.collector import instances_of
from gradcost.wire import NO_STEP

# An optimizer that updates this often while the last one does not has taken its place.
_MOST_UPDATES = 20
_PASSES_WITHOUT_STEP = 10


class Boundaries:
    """Each method gives None if the step goes on, and otherwise whether it prolongs the first."""

    def __init__(self) -> None:
        self._is_learning = True
        self._is_told = False
        self._last: int | None = None
        self._updates: Counter[int] = Counter()
        # Whether an optimizer has updated in some steps but not in all.
        self.is_uneven = False
        self._others: set[int] | None = None

    def after_update(self, optimizer: int) -> bool | None:
        if self._is_told:
            return None
        if self._is_learning and optimizer not in self._updates:
            prolongs, self._last = self._last is not None, optimizer
            self._updates[optimizer] = 0
            return prolongs
        self._is_learning = False
        self._updates[optimizer] += 1
        if optimizer != self._last and self._updates[optimizer] <= _MOST_UPDATES:
            return None
        others = self._updates.keys() - {optimizer}
        self.is_uneven |= self._others is not None and len(others) != len(self._others)
        self._last, self._others = optimizer, others
        self._updates.clear()
        return False

    def after_call(self) -> bool:
        """A loop that calls `gradcost.step` is taken at its word from then on."""
        prolongs = not self._is_told and self._is_learning and self._last is not None
        self._is_told = True
        return prolongs


def warn_if_endless(backward_passes: int) -> None:
    """After so many passes in the first step. Without an optimizer, that step would never end."""
    if backward_passes == _PASSES_WITHOUT_STEP and not instances_of(torch.optim.Optimizer):
        print(f"gradcost: the loop trains, but has no optimizer. {NO_STEP}", file=sys.stderr)
