"""The unsplit model's side of the check. It is written to a file, for each stage to read."""

from dataclasses import dataclass
from functools import partial
from math import inf
from pathlib import Path

import torch
from torch import Tensor, nn

from gradcost.engine.models import Workload
from gradcost.engine.out_of_memory import memory_capped, unless_out_of_memory
from gradcost.engine.techniques.pipeline.cutting import Programs
from gradcost.engine.techniques.pipeline.job import check
from gradcost.engine.techniques.pipeline.job.batch import (
    LossTaker,
    microbatches_of,
    modes_of,
    strategy_of,
)
from gradcost.engine.techniques.pipeline.private import BatchNorm
from gradcost.engine.techniques.pipeline.state import State, is_trained
from gradcost.engine.techniques.pipeline.weighting import Weighting
from gradcost.engine.training.additivity import Totals, against_whole
from gradcost.engine.verify.compare import plain, save
from gradcost.engine.verify.determinism import deterministic
from gradcost.engine.verify.generators import RandomState, unseen_by_torch
from gradcost.engine.verify.state import undisturbed
from gradcost.spec import Spec

_OWN_STATISTICS = "Batch norm normalises each micro-batch by its own statistics, not the batch's."


@dataclass(frozen=True)
class Reference:
    names: list[str]
    # The coarsest in which anything is computed.
    dtype: torch.dtype
    notes: list[str]
    # Whether it drew from Python's or NumPy's generators, whose numbers differ in the stages.
    has_drawn: bool
    totals: Totals | None


def write_reference(
    workload: Workload,
    programs: Programs,
    weighting: Weighting,
    spec: Spec,
    device: torch.device,
    file: Path,
) -> Reference | None:
    """None if it does not fit. It uses the model up."""

    def attempt() -> Reference:
        state = programs.state
        held_bytes = sum(t.numel() * t.element_size() for t in state.read().values())
        gradient_bytes = spec.backward * sum(
            t.nbytes for t in state.read().values() if is_trained(t)
        )
        # On a CPU the cap counts from now, when the weights are already there.
        if held_bytes + gradient_bytes > (spec.memory_limit or inf):
            raise MemoryError
        with memory_capped(device, spec.memory_limit):
            state.move(state.slots, lambda tensor: tensor.to(device))
            placed = workload.placed(device, None)
            with deterministic(workload.model, device):
                before = RandomState(unseen_by_torch(workload.model))
                results = _results(placed, state, weighting, spec, device)
                has_drawn = before.has_moved()
        save({name: plain(tensor) for name, tensor in results.items()}, file)
        dtype = _coarsest_dtype(results, programs, spec)
        notes = [_OWN_STATISTICS] * _has_batch_statistics(workload.model)
        totals = None
        if spec.backward and dtype.itemsize > 2 and not notes:
            with undisturbed(state.model, device), torch.no_grad():
                totals = unless_out_of_memory(partial(against_whole, placed, results["the loss"]))
        return Reference(list(results), dtype, notes, has_drawn, totals)

    return unless_out_of_memory(attempt)


def _results(
    workload: Workload, state: State, weighting: Weighting, spec: Spec, device: torch.device
) -> dict[str, Tensor]:
    pieces = microbatches_of(workload, spec)
    losses = LossTaker(pieces, weighting, device)()
    with torch.set_grad_enabled(spec.backward):
        for index, piece in enumerate(pieces):
            with modes_of(spec).entered(device):
                last = piece.forward()
                last = losses.finish(index, last) if spec.backward else last
            if spec.backward:
                last.backward()
                losses.collect(index, last.detach())
        ends = check.end_results(workload, losses.total if spec.backward else last)
    with_buffers = not strategy_of(spec).deferred_batch_norm
    return check.results_of(state, list(state.slots), with_buffers) | ends


def _coarsest_dtype(results: dict[str, Tensor], programs: Programs, spec: Spec) -> torch.dtype:
    dtypes = {tensor.dtype for tensor in results.values() if tensor.is_floating_point()}
    inner = (form.dtype for form in programs.first.forms.values())
    dtypes |= {dtype for dtype in inner if dtype.is_floating_point and dtype.itemsize == 2}
    dtypes.add(modes_of(spec).dtype or torch.float64)
    return min(dtypes, key=lambda dtype: dtype.itemsize)


def _has_batch_statistics(model: nn.Module) -> bool:
    return any(isinstance(module, BatchNorm) and module.training for module in model.modules())
