"""Hold the pipeline against the unsplit model, on the same micro-batches."""

from collections.abc import Sequence
from math import inf
from pathlib import Path
from typing import Any

import torch

from gradcost.engine.models import Workload
from gradcost.engine.techniques.pipeline.nests import take_apart
from gradcost.engine.techniques.pipeline.state import State, Tensors, is_trained
from gradcost.engine.verify.compare import (
    GRADIENT,
    Difference,
    difference,
    plain,
    tolerance_of,
    worst_of,
)
from gradcost.profile import Check


def results_of(state: State, names: Sequence[str], with_buffers: bool) -> Tensors:
    buffers = dict(state.model.named_buffers()) if with_buffers else {}
    results = {}
    for name, tensor in state.read(names).items():
        if is_trained(tensor) and tensor.grad is not None:
            results[f"the gradient of {name}"] = tensor.grad
        elif name in buffers:
            results[f"the buffer {name}"] = tensor
    return results


def end_results(piece: Workload, last: Any) -> Tensors:
    """Of the last stage: the loss, or without backward the last micro-batch's output."""
    results = {f"output {index}": tensor for index, tensor in enumerate(take_apart(last)[1])}
    if not torch.is_grad_enabled():
        return results
    own = piece.loss.named_parameters("loss") if isinstance(piece.loss, torch.nn.Module) else ()
    return {"the loss": last} | {
        f"the gradient of {n}": p.grad for n, p in own if p.grad is not None
    }


def differences(results: Tensors, file: Path) -> list[Difference]:
    from safetensors import safe_open

    with safe_open(file, "pt") as reference:
        known = set(reference.keys())
        return [
            difference(name, reference.get_tensor(name) if name in known else None, plain(tensor))
            for name, tensor in results.items()
        ]


def verdict(
    found: Sequence[Difference], expected: Sequence[str], dtypes: set[torch.dtype]
) -> Check:
    reported = {each.name for each in found}
    found = [*found, *(Difference(name, inf, 0.0) for name in expected if name not in reported)]
    if not any(each.error or each.size for each in found):
        note = "The unsplit model's results are all NaN, zero or empty, so they prove nothing."
        return Check(passed=None, max_error=None, note=note)
    gradients = [each for each in found if each.kind == GRADIENT]
    max_error = max(gradients or found, key=lambda each: each.error).finite_error
    share, worst = worst_of(found)
    if share <= tolerance_of(dtypes):
        what = "The loss and the gradients are" if gradients else "The output is"
        note = f"{what} the unsplit model's on the same micro-batches, with dropout off."
        return Check(passed=True, max_error=max_error, note=note)
    note = f"The pipeline differs from the unsplit model in {worst.words}."
    return Check(passed=False, max_error=max_error, note=note)
