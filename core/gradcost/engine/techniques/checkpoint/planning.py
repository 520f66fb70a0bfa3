"""From a model and a policy or a budget to a plan that has been seen to work."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from math import inf
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradcost.engine.compiling.regions import region_of
from gradcost.engine.measure.recorder.private import is_compiled
from gradcost.engine.models.workload import has_lazy_layers
from gradcost.engine.ops.estimating import kind_of
from gradcost.engine.out_of_memory import is_out_of_memory, unless_out_of_memory
from gradcost.engine.techniques.checkpoint import heap
from gradcost.engine.techniques.checkpoint.by_blocks import BlockPlanner
from gradcost.engine.techniques.checkpoint.by_ops import OpPlanner
from gradcost.engine.techniques.checkpoint.by_shares import SharePlanner
from gradcost.engine.techniques.checkpoint.dry_run import DryRun, Loss
from gradcost.engine.techniques.checkpoint.obstacles import UnsupportedError
from gradcost.engine.techniques.checkpoint.plan import CheckpointPlan, device_of
from gradcost.errors import BudgetError, CheckpointError, GradcostError, SpecError
from gradcost.profile import CheckpointSummary
from gradcost.spec.root import parse_section
from gradcost.spec.techniques.budget import budget_bytes
from gradcost.spec.techniques.checkpoint import Checkpoint, Policy
from gradcost.units import format_least_bytes

# A budget this close to the predicted plain peak is settled by running the plain step.
_NEAR_PLAIN = 0.95
# A GPU's cache hands out blocks up to 1 MiB too large, and other ones from step to step.
_AIMS = {"cpu": 1, "cuda": 0.98}
# For a policy, whole blocks are preferred to a hampered plan only if they hold this much less.
_MUCH_LOWER = 0.8

LAZY_LAYERS = "The model has lazy layers without weights. Run it once on a small batch, then plan."
_STEPS_DIFFER = (
    "The model's steps differ, and the plan is for the largest that was seen. "
    "Other steps get the same gradients, but may have another peak."
)
_CHECKPOINTS_ITSELF = (
    "The model already checkpoints parts of itself. Those parts run again under any plan, and the "
    "plain peak is measured with them on. Turn that off, as with gradient_checkpointing=False, so "
    "that the plan can choose."
)
_NO_SAVING = "The blocks are too small to save anything. Give a step_budget instead."
# By words in torch's own error.
_MEANINGS = {
    "support saved tensor hooks": (
        "The forward pass calls grad, vjp, jacrev or hessian of torch.func, which allow no "
        "checkpointing. Use torch.autograd.grad with create_graph=True instead."
    ),
    "backward through the graph a second time": (
        "The loss depends on a graph from before the step, and planning runs backward several "
        "times. Compute that tensor inside the function, or detach it."
    ),
}


class _Planned(NamedTuple):
    plan: CheckpointPlan
    budget_bytes: int | None
    plain_bytes: int | None
    # What stood in the way of planning op by op.
    reason: str


def plan_checkpoints(
    model: nn.Module,
    compute_loss: Loss,
    *,
    step_budget: int | str | None = None,
    policy: Policy | None = None,
    keep: Sequence[str] | None = None,
    accumulate: int = 1,
    optimizer_in_backward: bool = False,
) -> CheckpointPlan:
    """Choose what a training step keeps for backward and what it recomputes.

        plan = gradcost.plan_checkpoints(model, lambda: loss_fn(model(x), y), step_budget="2GiB")
        with plan:
            loss = loss_fn(model(x), y)
        loss.backward()

    Give a `step_budget`, as a size or a share such as "50%", or else a `policy`. `accumulate` says
    that gradients add up over several passes, and so are there from the start of the later ones.
    `optimizer_in_backward` says that a hook frees each gradient as soon as it is there.

    `compute_loss` is called several times, and never has to fit unplanned. Gradients, buffers,
    random generators, and the counters and lists that it reaches are left as they were. Raises
    `BudgetError` if the budget cannot be met.
    """
    if not isinstance(model, nn.Module) or not callable(compute_loss):
        raise TypeError(
            "plan_checkpoints() takes an nn.Module and a function that computes the loss, such as "
            f"lambda: loss_fn(model(x), y), but got {type(model).__name__} and "
            f"{type(compute_loss).__name__}."
        )
    strategy = strategy_of(step_budget, policy, keep, accumulate)
    if has_lazy_layers(model):
        raise CheckpointError(LAZY_LAYERS)
    if any(isinstance(module, DistributedDataParallel) for module in model.modules()):
        raise CheckpointError(
            "Planning runs other passes on each rank, which DistributedDataParallel cannot follow. "
            "Plan before you wrap the model, and use the plan around the wrapper."
        )
    losses = [compute_loss] * min(accumulate, 2)
    dry_run = DryRun(
        model, losses, device_of(model), roots=[compute_loss], frees_gradients=optimizer_in_backward
    )
    plan = plan_step(dry_run, strategy)
    if error := budget_error(plan.summary):
        raise error
    return plan


def strategy_of(
    step_budget: int | str | None,
    policy: Policy | None,
    keep: Sequence[str] | None,
    accumulate: int,
) -> Checkpoint:
    if type(accumulate) is not int or accumulate < 1:
        raise SpecError(f"accumulate: should be a count of passes, but is {accumulate!r}.")
    return parse_section(Checkpoint, {"step_budget": step_budget, "policy": policy, "keep": keep})


def plan_step(dry_run: DryRun, strategy: Checkpoint) -> CheckpointPlan:
    """If the budget cannot be met, this gives the plan with the lowest peak."""
    with _explained(), dry_run.undone():
        is_steered = any(map(region_of, dry_run.paths))
        plan, budget, plain_bytes, reason = (_compiled if is_steered else _eager)(dry_run, strategy)
    saves_nothing = strategy.policy == "blocks" and _peak(plan) >= (plain_bytes or inf)
    notes = {
        f"Some tensors are always kept, because {reason}.": reason and plan.summary.method == "ops",
        _CHECKPOINTS_ITSELF: dry_run.checkpoints_itself,
        _NO_SAVING: saves_nothing and not dry_run.checkpoints_itself,
        _STEPS_DIFFER: dry_run.steps_differ,
        heap.NOTE: dry_run.heap.is_spared,
    }
    plan.summary = plan.summary.model_copy(
        update={
            "policy": strategy.policy,
            "step_budget_bytes": budget,
            "plain_peak_bytes": plain_bytes,
            "notes": plan.summary.notes + [note for note, holds in notes.items() if holds],
        }
    )
    return plan


def _eager(dry_run: DryRun, strategy: Checkpoint) -> _Planned:
    ops, reason = _op_planner(dry_run)
    # Before any plain step, because making either finds what a step writes.
    planner = ops or BlockPlanner(dry_run, reason)
    plain_bytes = ops.plain_peak_bytes if ops else None
    if strategy.step_budget is None:
        plan, budget = _by_policy(dry_run, planner, reason, strategy), None
    else:
        ran_bytes = _plain_if_near(dry_run, strategy.step_budget, plain_bytes)
        plain_bytes = ran_bytes or plain_bytes
        budget = _budget(strategy.step_budget, plain_bytes, reason)
        if ran_bytes is None or ran_bytes > budget:
            plan = _within(dry_run, planner, reason, aim_for(budget, dry_run.state.device))
        else:
            plan = planner.plain(ran_bytes)
    return _Planned(plan, budget, plain_bytes, reason)


def _compiled(dry_run: DryRun, strategy: Checkpoint) -> _Planned:
    planner = SharePlanner(dry_run)
    if strategy.step_budget is None:
        # The plain peak would take a compilation of its own.
        return _Planned(planner.by_policy(strategy.policy or "memory"), None, None, "")
    plain_bytes = planner.plain_peak_bytes()
    budget = _budget(strategy.step_budget, plain_bytes, "the model is compiled")
    return _Planned(planner.within(aim_for(budget, dry_run.state.device)), budget, plain_bytes, "")


def aim_for(budget_bytes: int, device: torch.device) -> int:
    return int(budget_bytes * _AIMS[kind_of(device)])


def budget_error(summary: CheckpointSummary) -> BudgetError | None:
    budget, lowest = summary.step_budget_bytes, summary.measured_peak_bytes
    if budget is None or lowest <= budget:
        return None
    return BudgetError(
        f"step_budget is {budget} bytes, but the lowest step peak that can be reached is "
        f"{lowest} bytes, gradients included. Raise the budget to {format_least_bytes(lowest)}, "
        f"or use a smaller batch. {' '.join(summary.notes)}".strip(),
        lowest,
    )


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        for words, meaning in _MEANINGS.items():
            if words in str(error):
                raise CheckpointError(meaning) from error
        raise


def _op_planner(dry_run: DryRun) -> tuple[OpPlanner | None, str]:
    """The planner if there can be one, and what stands in its way if anything does."""
    if any(map(is_compiled, dry_run.paths)):
        return None, "the model is compiled"
    # A weight is only there while its own block runs, so no op can be repeated at another time.
    if dry_run.is_sharded:
        return None, "the model is sharded"
    try:
        planner = OpPlanner(dry_run)
    except UnsupportedError as error:
        return None, str(error)
    except Exception as error:
        if isinstance(error, GradcostError) or is_out_of_memory(error):
            raise
        # If the fault is the model's own, the fallback meets it again, and raises it.
        first_line = str(error).partition("\n")[0][:200]
        return None, f"following the model op by op raised {type(error).__name__} ({first_line})"
    return planner, " and ".join(sorted(planner.graph.obstacles))


def _by_policy(
    dry_run: DryRun, planner: OpPlanner | BlockPlanner, reason: str, strategy: Checkpoint
) -> CheckpointPlan:
    if strategy.policy == "blocks":
        whole = planner if isinstance(planner, BlockPlanner) else BlockPlanner(dry_run, reason)
        return whole.every_block()
    asked = strategy.policy or "memory", strategy.keep or ()
    plan = planner.by_policy(*asked)
    if isinstance(planner, OpPlanner) and reason and strategy.policy == "memory":
        # The plan in hand is sound, so a model that fails in blocks loses nothing.
        with suppress(Exception):
            blocks = BlockPlanner(dry_run, reason).by_policy(*asked)
            return blocks if _peak(blocks) < _MUCH_LOWER * _peak(plan) else plan
    return plan


def _within(
    dry_run: DryRun, planner: OpPlanner | BlockPlanner, reason: str, budget: int
) -> CheckpointPlan:
    plan = planner.within(budget)
    if isinstance(planner, OpPlanner) and reason and _peak(plan) > budget:
        with suppress(Exception):
            return min(plan, BlockPlanner(dry_run, reason).within(budget), key=_peak)
    return plan


def _plain_if_near(dry_run: DryRun, asked: int | str, predicted: int | None) -> int | None:
    if predicted is not None and budget_bytes(asked, predicted) < _NEAR_PLAIN * predicted:
        return None
    return unless_out_of_memory(lambda: dry_run.peak_bytes(nullcontext))


def _budget(asked: int | str, plain_bytes: int | None, reason: str) -> int:
    if plain_bytes is None and isinstance(asked, str):
        raise CheckpointError(
            f"step_budget is {asked} of the plain step, which does not fit and cannot be "
            f"predicted, because {reason}. Give the budget as a size."
        )
    return budget_bytes(asked, plain_bytes or 0)


def _peak(plan: CheckpointPlan) -> int:
    return plan.summary.measured_peak_bytes
