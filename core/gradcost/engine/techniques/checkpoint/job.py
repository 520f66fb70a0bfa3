"""The `checkpoint` strategy of a job.

Planning needs the profiler to itself, and a job's ledger must see all that happens to the model
that it measures. So the plan is made and checked on a model of its own, and then loaded.
"""

import gc
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain

import torch

from gradcost.engine.compiling.check import check_compiled
from gradcost.engine.models.workload import initialise_lazy_layers
from gradcost.engine.ops import estimating
from gradcost.engine.out_of_memory import room_to_check, unless_out_of_memory
from gradcost.engine.slicing.batch import Batch
from gradcost.engine.techniques.checkpoint.blocks import without_cache
from gradcost.engine.techniques.checkpoint.check import check_step
from gradcost.engine.techniques.checkpoint.dry_run import DryRun
from gradcost.engine.techniques.checkpoint.plan import CheckpointPlan, Follower, Instructions
from gradcost.engine.techniques.checkpoint.planning import budget_error, plan_step
from gradcost.engine.training.job import Job, Measure, Outcome, Part
from gradcost.engine.training.step import Slice, Step
from gradcost.engine.verify.compare import NO_ROOM_TO_CHECK
from gradcost.profile import Check, CheckpointSummary, Memory
from gradcost.spec.techniques.budget import budget_bytes
from gradcost.spec.techniques.checkpoint import Checkpoint
from gradcost.spec.techniques.precision import Precision

_MOST_ATTEMPTS = 3


class CheckpointPart(Part[Checkpoint]):
    _follower: Follower | None = None

    def prepare(self, step: Step) -> None:
        self._follower = self.plan and Follower(self.plan, step.workload.model)

    def around_forward(self) -> AbstractContextManager[object]:
        return self._follower() if self._follower else nullcontext()

    def run(self, job: Job, proceed: Measure) -> Outcome:
        return self._attempt(job, proceed, self.section, _MOST_ATTEMPTS)

    def _attempt(self, job: Job, proceed: Measure, aim: Checkpoint, attempts: int) -> Outcome:
        instructions, planned, check = _plan_and_check(job, aim)
        outcome = proceed(job.planned(self.section, instructions))
        memory = outcome.figures.memory
        is_after = memory.peak_phase == "optimizer" and not job.spec.optimizer.in_backward
        summary = _as_measured(planned, self.section, memory, is_after)
        error = budget_error(summary)
        if error is None or budget_error(planned) or is_after or attempts == 1:
            notes = summary.notes + outcome.notes
            return replace(outcome.with_check(check), summary=summary, notes=notes, error=error)
        # A GPU's cache hands out other blocks than in planning, or the model's steps differ.
        del outcome
        share = (summary.step_budget_bytes or 0) / summary.measured_peak_bytes
        tighter = Checkpoint(step_budget=max(1, int(planned.measured_peak_bytes * share**2)))
        return self._attempt(job, proceed, tighter, attempts - 1)


def _as_measured(
    planned: CheckpointSummary, asked: Checkpoint, memory: Memory, is_after_backward: bool
) -> CheckpointSummary:
    """Planning ends with backward. The job's step goes on to the optimizer, which may need more."""
    plain_bytes, notes = planned.plain_peak_bytes, planned.notes
    if is_after_backward:
        plain_bytes = plain_bytes and max(plain_bytes, memory.step_peak_bytes)
        notes = [
            *notes,
            "The peak is in the optimizer, which no checkpoint plan changes. A fused optimizer "
            "needs less memory.",
        ]
    budget = asked.step_budget and budget_bytes(asked.step_budget, plain_bytes or 0)
    return planned.model_copy(
        update={
            "plain_peak_bytes": plain_bytes,
            "step_budget_bytes": budget,
            "measured_peak_bytes": memory.step_peak_bytes,
            "notes": notes,
        }
    )


def _plan_and_check(
    job: Job, strategy: Checkpoint
) -> tuple[Instructions, CheckpointSummary, Check]:
    job.progress("planning checkpoints")
    gc.collect()
    step = job.step()
    model = step.workload.model
    with step.around_forward():
        initialise_lazy_layers(step.slices[0].workload)
    # Each later slice starts with the gradients there, and none is larger than the second.
    losses = [partial(step.loss, piece) for piece in step.slices[:2]]
    dry_run = DryRun(
        model, losses, job.device.torch, frees_gradients=job.spec.optimizer.in_backward
    )
    plan = plan_step(dry_run, strategy)
    if estimating.is_on():
        return plan.instructions, plan.summary, NO_ROOM_TO_CHECK
    job.progress("checking the plan against plain autograd")
    return plan.instructions, plan.summary, _check(job, step, plan, dry_run)


def _check(job: Job, step: Step, plan: CheckpointPlan, dry_run: DryRun) -> Check:
    model = step.workload.model
    # The weights and buffers, and the gradients of both sides.
    fixed_bytes = 3 * sum(
        tensor.nbytes
        for tensor in chain(model.parameters(), model.buffers())
        if tensor.layout is torch.strided
    )
    room_bytes = room_to_check(job.device.torch, job.request) - fixed_bytes
    plain_bytes = plan.summary.plain_peak_bytes or 0
    unplanned = partial(without_cache, [*map(model.get_submodule, plan.instructions.switches)])
    autocast = Precision.of(job.spec.precision).autocast
    for parts, pieces in _batches(step, plain_bytes, room_bytes):
        losses = [partial(step.loss, piece) for piece in pieces]
        attempt = (
            partial(check_compiled, step.workload, losses, step.device, autocast, lambda: plan)
            if plan.instructions.shares
            else partial(check_step, step.workload, losses, lambda: plan, dry_run.state, unplanned)
        )
        if (check := unless_out_of_memory(attempt)) is None:
            continue
        if parts == 1:
            return check
        size, whole = Batch(pieces[0].workload).size, Batch(step.workload).size
        note = (
            f"{check.note} The plain step does not fit in memory beside the copies that the check "
            f"keeps, so this is on a smaller batch: {size} of the {whole} samples."
        )
        return check.model_copy(update={"note": note})
    note = (
        "The plain step does not fit, nor on a smaller batch, so there is nothing to compare with."
    )
    return Check(passed=None, max_error=None, note=note)


def _batches(step: Step, plain_bytes: int, room_bytes: float) -> Iterator[tuple[int, list[Slice]]]:
    """The step's own slices, and then one of half the size each time, after how much smaller.

    Those that the plain step's peak rules out are skipped, except for the smallest.
    """
    parts, pieces = 1, step.slices
    while True:
        may_fit = plain_bytes / parts <= room_bytes
        if may_fit:
            yield parts, pieces
        if (batch := Batch(pieces[0].workload)).size < 2:
            break
        parts, pieces = 2 * parts, [Slice(batch.take(range(batch.size // 2)))]
    if not may_fit:
        yield parts, pieces
