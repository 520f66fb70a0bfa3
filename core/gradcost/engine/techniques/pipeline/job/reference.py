"""The unsplit model's side of the check. It is written to a file, for each stage to read."""

from dataclasses import dataclass
from math import inf
from pathlib import Path

import torch
from torch import Tensor

from gradcost.engine.models import Workload
from gradcost.engine.out_of_memory import memory_capped, unless_out_of_memory
from gradcost.engine.slicing.batch import Batch
from gradcost.engine.slicing.check import Finding, check_slices
from gradcost.engine.techniques.pipeline.job import check
from gradcost.engine.techniques.pipeline.job.batch import modes_of
from gradcost.engine.techniques.pipeline.job.planning import Planner
from gradcost.engine.techniques.pipeline.runtime.losses import Losses
from gradcost.engine.techniques.pipeline.state import is_trained
from gradcost.engine.verify.compare import plain, save
from gradcost.engine.verify.determinism import deterministic
from gradcost.engine.verify.generators import RandomState, unseen_by_torch


@dataclass(frozen=True)
class Reference:
    names: list[str]
    # Of all that is computed.
    dtypes: set[torch.dtype]
    # Whether it drew from Python's or NumPy's generators, whose numbers differ in the stages.
    has_drawn: bool
    finding: Finding | None


def write_reference(planner: Planner, file: Path) -> Reference | None:
    """None if it does not fit. It uses the model up."""
    step, state, rows = planner.step, planner.programs.state, planner.part.rows
    spec, device = step.spec, step.device

    def attempt() -> Reference:
        held_bytes = sum(t.numel() * t.element_size() for t in state.read().values())
        gradient_bytes = spec.backward * sum(
            t.nbytes for t in state.read().values() if is_trained(t)
        )
        # On a CPU the cap counts from now, when the weights are already there.
        if held_bytes + gradient_bytes > (spec.memory_limit or inf):
            raise MemoryError
        with memory_capped(device, spec.memory_limit):
            state.move(state.slots, lambda tensor: tensor.to(device))
            placed = step.workload.placed(device, None)
            with deterministic(placed.model, device):
                before = RandomState(unseen_by_torch(placed.model))
                results = _results(planner, placed)
                has_drawn = before.has_moved()
        save({name: plain(tensor) for name, tensor in results.items()}, file)
        names, dtypes = list(results), {tensor.dtype for tensor in results.values()}
        del results
        inner = {form.dtype for form in planner.programs.first.forms.values()}
        dtypes |= {dtype for dtype in inner | planner.weights.dtypes if dtype.itemsize == 2}
        finding = None
        if spec.backward and rows[1:]:
            with memory_capped(device, spec.memory_limit):
                finding = check_slices(
                    Batch(placed), rows, planner.weights, device, step.around_forward
                )
        return Reference(names, dtypes, has_drawn, finding)

    return unless_out_of_memory(attempt)


def _results(planner: Planner, workload: Workload) -> dict[str, Tensor]:
    step, state, pieces = planner.step, planner.programs.state, planner.part.pieces(workload)
    losses, backward = Losses(pieces, planner.weights.values), step.spec.backward
    with torch.set_grad_enabled(backward):
        for index, piece in enumerate(pieces):
            with modes_of(step):
                last = losses.finish(index, piece.run()) if backward else piece.run()
            if backward:
                last.backward()
                losses.collect(index, last.detach())
        ends = check.end_results(workload, losses.total if backward else last)
    with_buffers = not planner.part.section.deferred_batch_norm
    return check.results_of(state, list(state.slots), with_buffers) | ends
