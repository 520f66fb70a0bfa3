"""What each rank takes of the batch, and what its forward pass does with the model."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from gradcost.engine.measure.recorder.live_tensors import nodes_behind
from gradcost.engine.models.workload import has_lazy_layers, initialise_lazy_layers
from gradcost.engine.slicing.batch import Batch, in_parts
from gradcost.engine.techniques.data_parallel.sharding import units_of
from gradcost.engine.training.step import Step
from gradcost.engine.verify.state import undisturbed
from gradcost.errors import SpecError
from gradcost.spec import Spec

_ONE_SAMPLE = (
    "data_parallel: leaves a rank one sample at a time, and BatchNorm cannot take statistics of "
    "that. Use a larger batch_size, fewer devices or eval_mode: true."
)


class Usage(NamedTuple):
    # The paths of the blocks that every rank calls equally often. Others would be waited for.
    units: list[str]
    # Whether some rank leaves a parameter without a gradient, and whether the ranks differ in that.
    has_unused: bool
    differs: bool


@dataclass(frozen=True)
class Shares:
    """Both lists are by rank and then by slice."""

    rows: list[list[range]]
    # Under these, the slices' losses add up to the whole batch's.
    weights: list[list[float]]
    usage: Usage
    # Of the model and the batch for which they were worked out.
    fingerprint: str


def rows_of(step: Step, spec: Spec) -> list[list[range]]:
    assert spec.data_parallel is not None
    batch, count = Batch(step.workload), spec.accumulate
    shares = batch.split(spec.data_parallel.devices, "data_parallel.devices", spec.batch_size)
    if count > len(shares[-1]) and count > 1:
        raise SpecError(
            f"accumulate: is {count}, but a rank's share of the batch has {len(shares[-1])} "
            f"samples. Use {len(shares[-1])} or fewer, or a larger batch_size."
        )
    return [in_parts(share, count) for share in shares]


def by_rank(values: list[float], rows: list[list[range]]) -> list[list[float]]:
    """Group a value for each slice as `rows` groups the slices."""
    remaining = iter(values)
    return [[next(remaining) for _ in own] for own in rows]


def initialise_alike(step: Step, spec: Spec) -> None:
    """Lazy layers draw their weights after any dropout, so every process runs the same pass."""
    if has_lazy_layers(step.workload.model):
        home = next(step.workload.model.parameters()).device
        batch, rows = Batch(step.workload.placed(torch.device("cpu"), None)), rows_of(step, spec)
        initialise_lazy_layers(batch.take(rows[0][0]) if batch.size else batch.whole)
        step.workload.placed(home, None)


def usage_of(step: Step, slices: list[range]) -> Usage:
    """From a forward pass of each slice that saves nothing, and so needs little memory."""
    model, batch = step.workload.model, Batch(step.workload)
    paths = {module: path for path, module in model.named_modules()}
    units, trained = units_of(model), {id(p) for p in model.parameters() if p.requires_grad}
    calls, used = list[Counter[nn.Module]](), list[set[int]]()
    with ExitStack() as stack:
        stack.enter_context(undisturbed(step.workload.modules(), step.device))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        for unit in units:
            stack.enter_context(unit.register_forward_pre_hook(lambda m, _: calls[-1].update([m])))
        for rows in slices:
            calls.append(Counter())
            used.append(_reached(step, batch, rows) & trained)
    steady = [unit for unit in units if calls[0][unit] and len({own[unit] for own in calls}) == 1]
    return Usage(
        units=[paths[unit] for unit in steady],
        has_unused=any(own != trained for own in used),
        differs=any(own != used[0] for own in used),
    )


def _reached(step: Step, batch: Batch, rows: range) -> set[int]:
    piece = batch.take(rows) if batch.size else batch.whole
    try:
        with step.around_forward(), torch.autograd.graph.saved_tensors_hooks(_drop, _refuse):
            loss = piece.loss_of(piece.run())
    except _NeedsSavedError:
        with step.around_forward():
            loss = piece.loss_of(piece.run())
    except ValueError as error:
        if len(rows) == 1 and "more than 1 value per channel" in str(error):
            raise SpecError(_ONE_SAMPLE) from error
        raise
    return {id(node.variable) for node in nodes_behind([loss.grad_fn]) if hasattr(node, "variable")}


class _NeedsSavedError(Exception):
    """The forward pass takes gradients itself."""


def _drop(_: torch.Tensor) -> None:
    return None


def _refuse(_: None) -> torch.Tensor:
    raise _NeedsSavedError
