"""Find the fastest way to run one rung on the card.

The ways come in rows, such as "with checkpoints, in ever more slices". Along a row they get smaller
and slower, so the first that fits is its best. A guess says where that is, and each estimate
corrects the guess.
"""

from collections.abc import Iterator
from math import ceil, inf
from typing import NamedTuple

from gradcost.fit.ladder.estimates import Estimates
from gradcost.fit.ladder.sizes import devices_in
from gradcost.fit.trials import Trial
from gradcost.spec import Spec
from gradcost.spec.techniques.accumulation import MOST_SLICES
from gradcost.spec.techniques.base import Changes
from gradcost.spec.techniques.checkpoint import BLOCKS
from gradcost.spec.techniques.chunked_loss import CHUNKED
from gradcost.spec.techniques.data_parallel import on_devices, useful_kinds

_SINGLE_OPS: Changes = {"strategy": {"kind": "checkpoint", "policy": "memory"}}
# What a card must have for each byte of the peak: the margin, and gaps in the cache.
GAPS = 1.06
# Of the card's spare bytes, the share that a plan may fill.
_SPARE_SHARE = 0.6


class Way(NamedTuple):
    changes: Changes
    spec: Spec


class Ways:
    """Those of one rung. `tried` has each that was estimated."""

    def __init__(self, estimates: Estimates, changes: Changes, devices: int, may_slice: bool):
        self._estimates, self._sizes = estimates, estimates.sizes
        self._changes, self._devices, self._may_slice = changes, devices, may_slice
        self._may_chunk = estimates.sizes.has_large_logits
        self._is_thorough = False
        self.tried: list[Trial] = []
        self._rows = [*self._starts()]

    @property
    def least_bytes(self) -> int | None:
        """What the card must have for the weights, gradients and optimizer state alone."""
        least = min((self._sizes.least_bytes(way.spec) for way in self._rows), default=None)
        return None if least is None else least + self._estimates.card.context_bytes

    @property
    def best(self) -> Trial | None:
        return min(filter(self._estimates.fits, self.tried), key=lambda t: t.cost, default=None)

    @property
    def nearest(self) -> Trial | None:
        """The best, or else the smallest, or else one that failed."""
        return self.best or min(self.tried, key=lambda t: t.needed_bytes or inf, default=None)

    @property
    def is_ruled_out(self) -> bool:
        return bool(self._rows) and not any(map(self._has_room, self._rows))

    def search(self, is_thorough: bool) -> "Ways":
        """A thorough one takes no guess on trust, and plans op by op. It needs cheap estimates."""
        self._is_thorough = is_thorough and self._estimates.are_cheap
        rows = [*filter(self._has_room, self._rows)]
        if not rows and self._estimates.are_cheap and self._rows:
            smallest = min(reversed(self._rows), key=lambda way: self._sizes.least_bytes(way.spec))
            self._estimate(self._row(smallest.changes)[-1])
        for start in rows:
            if row := [way for way in self._row(start.changes) if self._may_be_faster(way.spec)]:
                self._walk(row, self._is_thorough)
        if self._is_thorough and self._may_chunk and (best := self.best):
            self._keep_the_logits(best)
        if self.best is None and rows:
            self._last_resorts(rows)
        if self._is_thorough and (best := self.best):
            self._recompute_less(best)
        return self

    def _starts(self) -> Iterator[Way]:
        """The first way of each row."""
        if (spec := self._estimates.trials.spec_of(self._changes)) is None:
            return
        devices = min(self._devices, spec.batch_size or self._devices) if self._may_slice else 1
        places = [on_devices(kind, devices) for kind in useful_kinds(spec) if devices > 1]
        timings: list[Changes] = [{}]
        if 10 * self._sizes.held(spec).gradients > self._estimates.room_bytes:
            timings.append({"optimizer": spec.optimizer.model_dump() | {"in_backward": True}})
        for place in [*places, {}]:
            for strategy in ({}, BLOCKS):
                yield from self._valid([self._changes | place | strategy | t for t in timings])

    def _row(self, start: Changes) -> list[Way]:
        (first,) = self._valid([start])
        lean = start | (CHUNKED if self._may_chunk else {})
        counts = self._counts(first.spec) if self._may_slice else []
        rest = [lean] * (lean != start) + [lean | {"accumulate": count} for count in counts]
        return [first, *self._valid(rest)]

    def _counts(self, spec: Spec) -> list[int]:
        """Unless the search is thorough, only those that halve the slice."""
        powers = [2**power for power in range(1, MOST_SLICES.bit_length())]
        if spec.batch_size is None:  # Only the factory knows its batch.
            return powers
        most = spec.batch_size // devices_in(spec)
        asked = range(2, MOST_SLICES + 1) if self._is_thorough else powers
        counts = {ceil(most / ceil(most / count)) for count in (*asked, most) if count <= most}
        return sorted(counts - {1})

    def _valid(self, many: list[Changes]) -> list[Way]:
        specs = map(self._estimates.trials.spec_of, many)
        return [Way(changes, spec) for changes, spec in zip(many, specs, strict=True) if spec]

    def _has_room(self, way: Way) -> bool:
        return self._sizes.least_bytes(way.spec) <= self._estimates.room_bytes

    def _may_be_faster(self, spec: Spec) -> bool:
        """The rows come from the cheapest on, so a later one has to make up for its cost."""
        if (best := self.best) is None:
            return True
        own = best.spec
        if spec.data_parallel != own.data_parallel:
            is_spared = spec.strategy.kind == "plain" != own.strategy.kind and spec.data_parallel
            is_alone = spec.data_parallel is None and self._is_thorough
            if is_spared or (is_alone and spec.accumulate <= own.accumulate):
                return True
        return spec.accumulate < own.accumulate and self._is_worth_larger_slices(best)

    def _is_worth_larger_slices(self, trial: Trial) -> bool:
        """They only help a card that waits, for its kernels to be launched or for other cards."""
        if self._is_thorough or trial.predicted is None:
            return True
        causes = own.seconds_by_cause if (own := trial.predicted.time.prediction) else {}
        return causes.get("kernels", 0) < 0.8 * sum(causes.values())

    def _walk(self, row: list[Way], is_exhaustive: bool) -> None:
        """Ways before `low` are too large, and the one at `high` fits."""
        low, high, scale = 0, len(row), 1.0
        while low < high:
            hopeful = (n for n in range(low, high) if self._is_hopeful(row[n].spec, scale))
            if (place := next(hopeful, None)) is None:
                if not is_exhaustive:
                    return
                place = high - 1
            if (trial := self._estimate(row[place])) is None:
                return
            if trial.predicted is None:
                # A factory's batch may have fewer samples than that.
                if row[place].spec.batch_size or row[place].spec.accumulate == 1:
                    return
                high = place
                continue
            scale = self._scale(trial)
            if not self._estimates.fits(trial):
                low = place + 1
            elif self._is_worth_larger_slices(trial):
                high = place
            else:
                return

    def _is_hopeful(self, spec: Spec, scale: float) -> bool:
        guess = self._sizes.guess_of_the_model(spec) + scale * self._sizes.guess_of_the_slice(spec)
        return GAPS * guess <= self._estimates.room_bytes

    def _scale(self, trial: Trial) -> float:
        """By how much the guess of its slice was off."""
        peak_bytes = float(trial.peak_bytes or 0)
        if not self._estimates.fits(trial):
            peak_bytes = max(peak_bytes, self._estimates.room_bytes / GAPS)
        own_bytes = peak_bytes - self._sizes.guess_of_the_model(trial.spec)
        return max(0.25, own_bytes / max(self._sizes.guess_of_the_slice(trial.spec), 1))

    def _estimate(self, way: Way) -> Trial | None:
        changes = way.changes | ({} if self._may_chunk else self._unchunked)
        trial = self._estimates.of(changes)
        if trial and trial.predicted is None and self._may_chunk and changes.get("chunked_loss"):
            # Not every model has a head that can be put off.
            whole = self._estimates.of(changes | self._unchunked)
            if whole and whole.predicted:
                self._may_chunk, trial = False, whole
        if trial and trial not in self.tried:
            self.tried.append(trial)
        return trial

    @property
    def _unchunked(self) -> Changes:
        return {"chunked_loss": self._estimates.trials.spec.chunked_loss}

    def _last_resorts(self, rows: list[Way]) -> None:
        """Only estimates may say that nothing fits. These are the smallest of all the rows."""
        ends = [self._row(way.changes)[-1] for way in rows]

        def guess(way: Way) -> float:
            sizes = self._sizes
            return sizes.guess_of_the_model(way.spec) + sizes.guess_of_the_slice(way.spec)

        for way in sorted(ends, key=guess)[: 2 if self._is_thorough else 1]:
            trial = self._estimate(way)
            has_no_blocks = trial is not None and trial.is_refused
            may_plan = "strategy" in way.changes and (has_no_blocks or self._is_thorough)
            if may_plan and not self.best:
                self._walk(self._row(way.changes | _SINGLE_OPS)[:1], is_exhaustive=True)
            if self.best:
                return

    def _keep_the_logits(self, best: Trial) -> None:
        """More slices may cost less than the chunked loss does."""
        if best.spec.chunked_loss and best.spec.strategy.kind == "plain" and self._may_slice:
            own = best.spec.model_dump(mode="json", exclude={"name", "expandable_segments"})
            counts = [count for count in self._counts(best.spec) if count > best.spec.accumulate]
            row = self._valid([own | self._unchunked | {"accumulate": count} for count in counts])
            self._walk(row, is_exhaustive=False)

    def _recompute_less(self, best: Trial) -> None:
        """A plan for the room that the policy leaves keeps more, and so is faster."""
        if best.spec.strategy.kind != "checkpoint" or best.predicted is None:
            return
        memory = best.predicted.memory
        spare_bytes = max(0, self._estimates.room_bytes / GAPS - memory.peak_bytes)
        budget_bytes = memory.step_peak_bytes + int(_SPARE_SHARE * spare_bytes)
        own = best.spec.model_dump(mode="json", exclude={"name", "expandable_segments"})
        plan = {"strategy": {"kind": "checkpoint", "step_budget": budget_bytes}}
        trial = self._estimates.of(own | plan)
        # The gain is not worth a doubt.
        if trial and self._estimates.fits(trial) and not trial.is_too_close:
            self.tried.append(trial)
