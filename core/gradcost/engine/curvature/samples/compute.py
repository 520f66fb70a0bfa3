"""Per-sample and curvature quantities of an unmodified model."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gradcost.engine.curvature.backprop import LossFunction, workload_of
from gradcost.engine.curvature.evaluation import evaluate
from gradcost.engine.curvature.forward import plain_arithmetic, random_state, same_forward
from gradcost.engine.curvature.pace import paced, require_time
from gradcost.engine.curvature.samples.budget import Slicing, slicing_for
from gradcost.engine.curvature.samples.gather import Gathering, Values
from gradcost.engine.curvature.samples.independence import require_independent_samples
from gradcost.engine.curvature.samples.piece import OneByOneError, Piece
from gradcost.engine.curvature.samples.results import QuantityResults
from gradcost.engine.curvature.samples.slicing import loss_weights, picked, samples_in, slices
from gradcost.engine.curvature.samples.table import KRONECKERS, TABLE
from gradcost.engine.measure.recorder import scope
from gradcost.engine.models.workload import Workload
from gradcost.engine.ops.private import BatchNorm, version_of
from gradcost.engine.verify.state import buffers_spared
from gradcost.errors import CurvatureError
from gradcost.spec.root import parse_section
from gradcost.spec.techniques.curvature import Quantities, Quantity

WAY_OUT = (
    "Use a smaller batch, or a Monte Carlo quantity (diag_ggn_mc, kfac) with few mc_samples, which "
    "takes one backward pass for each."
)
_NO_FACTORS = "It is no weight or bias that one Linear layer or ungrouped convolution alone reads."
_NO_LINK = "kfra takes its layer as a part of a larger one, such as a residual block."
_CHANGED_INPUT = (
    "The model has to run again, one sample at a time, but it changed its input in place. Have it "
    "change a clone."
)
_OTHER_MASKS = (
    "kfra takes the batch in one piece, but this model has to be taken in slices, so they would "
    "see different dropout masks. Put the model in eval mode."
)


def quantities(
    model: nn.Module,
    loss_fn: LossFunction | None,
    x: Any,
    y: Any,
    names: Sequence[Quantity] | Quantity,
    *,
    mc_samples: int = 1,
    step_budget: int | str | None = None,
    time_limit_seconds: float | None = None,
) -> QuantityResults:
    """Quantities of `loss_fn(model(x), y)` for each trainable parameter.

        q = gradcost.quantities(model, loss_fn, x, y, ["diag_ggn", "variance"])
        q["diag_ggn"]["0.weight"]

    `x` may be a tuple or a dict of arguments. `loss_fn` is None for a model that computes its own
    loss. The model, its buffers and every `.grad` stay as they were.
    """
    fields = {"names": names, "mc_samples": mc_samples, "step_budget": step_budget}
    request = parse_section(Quantities, fields)
    workload = workload_of(model, loss_fn, x, y)
    require_running_statistics(model)
    slicing = slicing_for(workload, request)
    if time_limit_seconds is not None:
        with same_forward(model):
            work = partial(compute, workload.with_tensors(Tensor.clone), request, slicing)
            require_time(work, time_limit_seconds, WAY_OUT)
    return compute(workload, request, slicing)


def require_running_statistics(model: nn.Module) -> None:
    for path, module in model.named_modules():
        if isinstance(module, BatchNorm) and (module.training or module.running_mean is None):
            raise CurvatureError(
                f"{path or 'The model'} ({type(module).__name__}) normalises by the statistics of "
                "the batch, which couples the samples, so they have no gradients of their own. Put "
                "it in eval mode (eval_mode: true), with running statistics, or use GroupNorm."
            )


def compute(
    workload: Workload, request: Quantities, slicing: Slicing, seed: int | None = None
) -> QuantityResults:
    """`seed` is for Monte Carlo columns, and is drawn from torch's generator if they need one."""
    if seed is None:
        is_sampled = any(TABLE[name].feed == "sampled" for name in request.names)
        seed = int(torch.randint(2**62, (), device="cpu")) if is_sampled else 0
    versions = list(map(version_of, workload.tensors()))
    with buffers_spared(workload.model):
        try:
            return _in_slices(workload, request, slicing, seed, "The model")
        except OneByOneError as error:
            suspect = str(error)
        if versions != list(map(version_of, workload.tensors())):
            raise CurvatureError(_CHANGED_INPUT)
        return _in_slices(workload, request, slicing._replace(size=1), seed, suspect)


def _in_slices(
    workload: Workload, request: Quantities, slicing: Slicing, seed: int, suspect: str
) -> QuantityResults:
    samples, names = samples_in(workload), request.names
    is_whole, before = slicing.size == samples, random_state(workload.model)
    if not is_whole:
        require_independent_samples(workload, slicing.size, suspect)
    parts, gathering, losses = slices(samples, slicing.size), None, []
    weighted = zip(parts, loss_weights(workload, parts), strict=True)
    for part, weight in paced(weighted, len(parts), "slices of the batch"):
        batch = workload if is_whole else picked(workload, part)
        piece = Piece(batch, len(part), names, slicing.tile)
        gathering = gathering or Gathering(piece, request, samples, seed)
        # A slice that has only ignored labels has no loss.
        losses += [piece.evaluation.loss.detach().reshape(()) * weight] if weight else []
        with plain_arithmetic(piece.network.device):
            gathering.add(piece, part.start, weight)
        if is_whole and "kfra" in names:
            gathering.factors.add_recursion(piece.evaluation)
        del piece
    assert gathering is not None
    if "kfra" in names and not is_whole:
        if before.has_moved():
            raise CurvatureError(_OTHER_MASKS)
        gathering.factors.add_recursion(evaluate(workload, cut=True))
    with scope("quantities", phase="curvature"):
        values = gathering.values()
    return QuantityResults(
        _values=values,
        loss=torch.stack(losses).sum(),
        skipped=_skipped(values, gathering),
        paths=gathering.paths,
        slice_size=slicing.size,
        backward_passes=gathering.passes,
    )


def _skipped(values: Values, gathering: Gathering) -> dict[str, str]:
    factored = [values[name] for name in KRONECKERS if name in values]
    return {
        name: _NO_LINK if gathering.factors.covers(name) else _NO_FACTORS
        for name in gathering.paths
        if not all(name in found for found in factored)
    }
