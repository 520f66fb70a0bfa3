"""Hold the pipeline against the unsplit model, on the same micro-batches."""

from collections.abc import Mapping, Sequence
from math import inf, isfinite
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradcost.engine.models import Workload
from gradcost.engine.techniques.pipeline.nests import take_apart
from gradcost.engine.techniques.pipeline.state import State, Tensors, is_trained
from gradcost.profile import Check

# Of a result's largest number. The two sides add the same terms, but in another order.
_TOLERANCES = {8: 1e-10, 4: 1e-4, 2: 6e-2}
# A gradient that cancels to nothing is all rounding, so it is held against the other gradients.
_FLOOR = 1e-2


class Difference(NamedTuple):
    name: str
    error: float
    largest: float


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


def save(results: Mapping[str, Tensor], file: Path) -> None:
    from safetensors.torch import save_file

    # Each tensor is copied by itself, because safetensors refuses those that share a storage.
    save_file({key: _plain(tensor) for key, tensor in results.items()}, file)


def _plain(tensor: Tensor) -> Tensor:
    dense = tensor.detach().to_dense().to("cpu", copy=True).contiguous()
    return torch.view_as_real(dense) if dense.is_complex() else dense


def differences(results: Tensors, file: Path) -> list[Difference]:
    from safetensors import safe_open

    with safe_open(file, "pt") as reference:
        known = set(reference.keys())
        return [
            _difference(name, reference.get_tensor(name) if name in known else None, _plain(tensor))
            for name, tensor in results.items()
        ]


def _difference(name: str, expected: Tensor | None, actual: Tensor) -> Difference:
    if expected is None or expected.shape != actual.shape:
        return Difference(name, inf, 0.0)
    if not expected.is_floating_point():
        expected, actual = expected.double(), actual.double()
    differ = (expected != actual) & ~(expected.isnan() & actual.isnan())
    errors = (expected - actual).abs_().nan_to_num_(inf, inf).masked_fill_(~differ, 0)
    sizes = expected.abs().nan_to_num_(0, 0)
    return Difference(name, *(float(t.max()) if t.numel() else 0.0 for t in (errors, sizes)))


def verdict(found: Sequence[Difference], expected: Sequence[str], dtype: torch.dtype) -> Check:
    reported = {difference.name for difference in found}
    found = [*found, *(Difference(name, inf, 0.0) for name in expected if name not in reported)]
    if not any(difference.error or difference.largest for difference in found):
        note = "The unsplit model's results are all NaN, zero or empty, so they prove nothing."
        return Check(passed=None, max_error=None, note=note)
    gradients = [d for d in found if d.name.startswith("the gradient")]
    floor = _FLOOR * max((d.largest for d in gradients), default=0.0)

    def share(difference: Difference) -> float:
        return difference.error / max(difference.largest, floor, 1e-300)

    error = max((d.error for d in gradients or found), default=0.0)
    max_error = error if isfinite(error) else None
    worst = max(found, key=share, default=None)
    if worst is None or share(worst) <= _TOLERANCES[dtype.itemsize]:
        what = "The loss and the gradients are" if gradients else "The output is"
        note = f"{what} the unsplit model's on the same micro-batches, with dropout off."
        return Check(passed=True, max_error=max_error, note=note)
    amount = f", by up to {worst.error:.3g}" if isfinite(worst.error) else ""
    note = f"The pipeline differs from the unsplit model in {worst.name}{amount}."
    return Check(passed=False, max_error=max_error, note=note)
