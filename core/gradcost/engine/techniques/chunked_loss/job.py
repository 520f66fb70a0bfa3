"""`chunked_loss` in a job: run each forward pass under it, and hold it against plain autograd."""

import gc
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial

import torch

from gradcost.engine.models.workload import initialise_lazy_layers
from gradcost.engine.ops import estimating
from gradcost.engine.out_of_memory import room_to_check, unless_out_of_memory
from gradcost.engine.slicing.batch import Batch
from gradcost.engine.techniques.chunked_loss.block import ChunkedLoss
from gradcost.engine.techniques.chunked_loss.heads import heads_of
from gradcost.engine.training.job import Job, Measure, Outcome, Part, part_in
from gradcost.engine.training.step import Slice, Step
from gradcost.engine.verify.compare import (
    NO_ROOM_TO_CHECK,
    Results,
    differences,
    gradients_of,
    plain,
    tolerance_of,
    worst_of,
)
from gradcost.engine.verify.state import undisturbed
from gradcost.profile import Check
from gradcost.spec.techniques import chunked_loss
from gradcost.spec.techniques.precision import Precision

_AGREE = "The chunked loss and its gradients agree with plain autograd's to within rounding."
# Plain autograd holds the logits, their log-softmax and two gradients, in float32.
_BYTES_A_LOGIT = 16


class ChunkedLossPart(Part[chunked_loss.ChunkedLoss]):
    is_on = True

    def prepare(self, step: Step) -> None:
        self._notes: list[str] = []
        model = step.workload.model
        self.block = ChunkedLoss(model, heads_of(model), say=self._notes.append)

    def around_forward(self) -> AbstractContextManager[object]:
        return self.block if self.is_on else nullcontext()

    def notes(self, step: Step) -> list[str]:
        return [self.block.failure] if self.block.failure else self._notes

    def run(self, job: Job, proceed: Measure) -> Outcome:
        outcome = proceed(job)
        # The ranks' own check is against the plain loss.
        if outcome.ranks:
            return outcome
        block = part_in(outcome.step, ChunkedLossPart).block
        if estimating.is_on() or not block.losses:
            return outcome
        job.progress("checking the chunked loss against plain autograd")
        needed_bytes = outcome.figures.memory.peak_bytes + _BYTES_A_LOGIT * block.most_logits
        # The measured model has been trained, and two of them may not fit.
        outcome = replace(outcome, step=None)
        del block
        gc.collect()
        share = room_to_check(job.device.torch, job.request) / needed_bytes
        step = job.up_to("chunked_loss").step()
        return outcome.with_check(_check(step, share / job.spec.accumulate))


def _check(step: Step, share: float) -> Check:
    """On that share of the batch, or on fewer samples if the plain step does not fit."""
    batch = Batch(step.workload)
    size = max(1, int(batch.size * min(share, 1)))
    while size:
        piece = step.workload if size >= batch.size else batch.take(range(size))
        if check := unless_out_of_memory(partial(_compared, step, Slice(piece))):
            smaller = f" This is on {size} of the {batch.size} samples." * (size < batch.size)
            return check.model_copy(update={"note": f"{check.note}{smaller}"})
        size //= 2
    return NO_ROOM_TO_CHECK


def _compared(step: Step, piece: Slice) -> Check:
    with step.around_forward():
        initialise_lazy_layers(piece.workload)
    expected, actual = _results(step, piece, False), _results(step, piece, True)
    share, found = worst_of(differences(expected, actual), floor=1)
    # Adapters in float32 get their gradients through a frozen model in 16 bits.
    dtypes = [t.dtype for t in (*expected.values(), *piece.workload.modules().parameters())]
    if autocast := Precision.of(step.spec.precision).autocast:
        dtypes.append(getattr(torch, autocast))
    if share <= (tolerance := tolerance_of(dtypes)):
        return Check(passed=True, max_error=found.finite_error, note=_AGREE)
    noise, noisiest = worst_of(differences(expected, _results(step, piece, False)), floor=1)
    if noise > tolerance:
        note = f"Two plain steps differ, in {noisiest.name}, so there is nothing to compare with."
        return Check(passed=None, max_error=None, note=note)
    note = f"The step with the chunked loss differs from the plain step in {found.words}."
    return Check(passed=False, max_error=found.finite_error, note=note)


def _results(step: Step, piece: Slice, is_chunked: bool) -> Results:
    part_in(step, ChunkedLossPart).is_on = is_chunked
    try:
        with undisturbed(piece.workload.modules(), step.device):
            loss = step.loss(piece)
            loss.backward()
        return {"the loss": plain(loss)} | gradients_of(piece.workload)
    finally:
        piece.workload.clear_gradients()
