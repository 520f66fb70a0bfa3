"""The `checkpoint` strategy of a job.

Planning needs the profiler to itself, and a job's ledger must see all that happens to the model
that it measures. So the plan is made and checked on a model of its own, and then loaded.
"""

import gc
from collections.abc import Iterator
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from gradcost.engine.job import Bench, Verdict
from gradcost.engine.models import Workload, build_workload
from gradcost.engine.ops import estimating
from gradcost.engine.out_of_memory import room_on, unless_out_of_memory
from gradcost.engine.techniques.checkpoint.check import check_step
from gradcost.engine.techniques.checkpoint.dry_run import DryRun
from gradcost.engine.techniques.checkpoint.plan import CheckpointPlan, Follower, Instructions
from gradcost.engine.techniques.checkpoint.planning import budget_error, has_lazy_layers, plan_step
from gradcost.engine.training.loop import Measurement
from gradcost.engine.training.slices import Slice, first_axis, slices_of
from gradcost.engine.training.step import Step
from gradcost.engine.verify.compare import NO_ROOM_TO_CHECK
from gradcost.errors import SpecError
from gradcost.profile import Check, CheckpointSummary, Memory
from gradcost.spec import Spec
from gradcost.spec.strategies import Checkpoint, budget_bytes

_MOST_ATTEMPTS = 3
# The share of the memory limit that a check plans to use. The rest is for gaps and libraries.
_USABLE = 0.7


class PlannedStep(Step):
    def __init__(
        self, workload: Workload, spec: Spec, device: torch.device, instructions: Instructions
    ) -> None:
        super().__init__(workload, spec, device)
        self._planned = Follower(instructions, self.workload.model)

    def loss(self, piece: Slice) -> Tensor:
        with self._planned():
            return super().loss(piece)


def run_checkpoint(bench: Bench) -> tuple[Measurement, Verdict]:
    strategy = bench.request.spec.strategy
    assert isinstance(strategy, Checkpoint)
    return _attempt(bench, strategy, strategy, _MOST_ATTEMPTS)


def _attempt(
    bench: Bench, asked: Checkpoint, strategy: Checkpoint, attempts: int
) -> tuple[Measurement, Verdict]:
    instructions, planned, check = _plan_and_check(bench, strategy)
    gc.collect()
    measured = bench.measure(partial(PlannedStep, instructions=instructions))
    summary = _as_measured(planned, asked, measured.memory)
    error = budget_error(summary)
    is_hopeless = budget_error(planned) or measured.memory.peak_phase == "optimizer"
    if error is None or is_hopeless or attempts == 1:
        strategy_field = summary.model_dump()
        return measured, Verdict(
            check=check, strategy=strategy_field, notes=summary.notes, error=error
        )
    # A GPU's cache hands out other blocks than in planning, or the model's steps differ.
    del measured
    share = (summary.step_budget_bytes or 0) / summary.measured_peak_bytes
    tighter = Checkpoint(step_budget=max(1, int(planned.measured_peak_bytes * share**2)))
    return _attempt(bench, asked, tighter, attempts - 1)


def _as_measured(
    planned: CheckpointSummary, asked: Checkpoint, memory: Memory
) -> CheckpointSummary:
    """Planning ends with backward. The job's step goes on to the optimizer, which may need more."""
    plain_bytes, notes = planned.plain_peak_bytes, planned.notes
    if memory.peak_phase == "optimizer":
        plain_bytes = plain_bytes and max(plain_bytes, memory.step_peak_bytes)
        notes = [
            *notes,
            "The peak is in the optimizer, which no plan changes. A fused one needs less.",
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
    bench: Bench, strategy: Checkpoint
) -> tuple[Instructions, CheckpointSummary, Check]:
    bench.progress("planning checkpoints")
    step = Step(build_workload(bench.request), bench.request.spec, bench.device.torch)
    model = step.workload.model
    if has_lazy_layers(model):
        with torch.no_grad():
            step.loss(step.slices[0])
    # Each later slice starts with the gradients there, and none is larger than the second.
    losses = [partial(step.loss, piece) for piece in step.slices[:2]]
    dry_run = DryRun(model, losses, bench.device.torch)
    plan = plan_step(dry_run, strategy)
    if estimating.is_on():
        return plan.instructions, plan.summary, NO_ROOM_TO_CHECK
    bench.progress("checking the plan against plain autograd")
    return plan.instructions, plan.summary, _check(bench, step, plan, dry_run)


def _check(bench: Bench, step: Step, plan: CheckpointPlan, dry_run: DryRun) -> Check:
    model = step.workload.model
    # The weights and buffers, and the gradients of both sides.
    fixed_bytes = 3 * sum(
        tensor.nbytes
        for tensor in chain(model.parameters(), model.buffers())
        if tensor.layout is torch.strided
    )
    room_bytes = _USABLE * room_on(bench.device.torch, bench.request) - fixed_bytes
    plain_bytes = plan.summary.plain_peak_bytes or 0
    for parts, pieces in _batches(step, bench.request.spec, plain_bytes, room_bytes):
        losses = [partial(step.loss, piece) for piece in pieces]
        attempt = partial(check_step, step.workload, losses, lambda: plan, dry_run.state)
        if (check := unless_out_of_memory(attempt)) is None:
            continue
        if parts == 1:
            return check
        size, whole = first_axis(pieces[0].workload), first_axis(step.workload)
        note = (
            f"{check.note} The plain step does not fit beside the check's copies, so this is on a "
            f"smaller batch: {size} of the {whole} samples."
        )
        return check.model_copy(update={"note": note})
    note = (
        "The plain step does not fit, nor on a smaller batch, so there is nothing to compare with."
    )
    return Check(passed=None, max_error=None, note=note)


def _batches(
    step: Step, spec: Spec, plain_bytes: int, room_bytes: float
) -> Iterator[tuple[int, list[Slice]]]:
    """The step's own slices, and then one of half the size each time, after how much smaller.

    Those that the plain step's peak rules out are skipped, except for the smallest.
    """
    parts, pieces = 1, step.slices
    while True:
        may_fit = plain_bytes / parts <= room_bytes
        if may_fit:
            yield parts, pieces
        try:
            smaller = slices_of(step.workload, 2 * parts * spec.accumulate, spec.batch_size)[-1:]
        except SpecError:
            break
        parts, pieces = 2 * parts, smaller
    if not may_fit:
        yield parts, pieces
