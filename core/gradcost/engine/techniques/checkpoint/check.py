"""Hold a planned step against the plain one: the loss, gradients, buffers and random state."""

import random
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from math import isfinite
from typing import NamedTuple

import torch
from torch import Tensor

from gradcost.engine.models import Workload
from gradcost.engine.techniques.checkpoint.dry_run import Around, Loss
from gradcost.engine.verify.state import State
from gradcost.profile import Check

Results = dict[str, Tensor | None]

_SAME = "The loss, gradients, buffers and random state are bit-identical to the plain step's."
# Two plain runs are a small sample of a step's noise, so the planned one may have this much more.
_NOISE_MARGIN = 8
# Noise beyond this share of a result is no rounding, and leaves nothing to compare with.
_MOST_NOISE = 0.05


class Difference(NamedTuple):
    # As a share of the largest number among the results of its kind, and as it is.
    share: float
    error: float
    name: str


def check_step(workload: Workload, losses: Sequence[Loss], planned: Around, state: State) -> Check:
    rewind = state.saved()

    def results(around: Around) -> Results:
        rewind()
        return _results(workload, losses, around, state)

    plain = results(nullcontext)
    found = _difference(plain, results(planned))
    if found is None:
        return Check(passed=True, max_error=0.0, note=_SAME)
    error = found.error if isfinite(found.error) else None
    noise = _difference(plain, results(nullcontext))
    if noise is not None and noise.share > _MOST_NOISE:
        note = (
            f"Two plain steps from the same state differ, in {noise.name}, so there is nothing to "
            "compare with. The model keeps a state or a generator outside its modules."
        )
        return Check(passed=None, max_error=None, note=note)
    # A GPU's kernels may add in another order each time, also when two runs happen to agree.
    rounding = _epsilon(plain) if state.device.type == "cuda" else 0.0
    if found.share <= _NOISE_MARGIN * max(noise.share if noise else 0.0, rounding):
        note = (
            "The results agree to within rounding, by which plain steps on this device differ too."
        )
        return Check(passed=True, max_error=error, note=note)
    amount = "" if error is None else f", by up to {error:.3g}"
    note = f"The planned step differs from the plain step in {found.name}{amount}."
    return Check(passed=False, max_error=error, note=note)


def _results(workload: Workload, losses: Sequence[Loss], around: Around, state: State) -> Results:
    results: Results = {}
    leaves = dict(_leaves(workload))
    try:
        for index, compute_loss in enumerate(losses):
            with around():
                loss = compute_loss()
            loss.backward()
            results[f"the loss {index}" if index else "the loss"] = loss.detach().cpu()
        for name, leaf in leaves.items():
            results[f"the gradient of {name}"] = None if leaf.grad is None else leaf.grad.cpu()
    finally:
        for leaf in leaves.values():
            leaf.grad = None
    for name, buffer in workload.model.named_buffers():
        results[f"the buffer {name}"] = buffer.detach().to("cpu", copy=True)
    for index, generator in enumerate(state.generators):
        results[f"the random state of generator {index}"] = generator.get_state()
    results["the random state of Python"] = torch.tensor(random.getstate()[1], device="cpu")
    return results


def _leaves(workload: Workload) -> Iterator[tuple[str, Tensor]]:
    yield from workload.model.named_parameters()
    if isinstance(workload.loss, torch.nn.Module):
        yield from workload.loss.named_parameters("loss")
    for index, tensor in enumerate(workload.tensors()):
        if tensor.is_leaf and tensor.requires_grad:
            yield f"input {index}", tensor


def _difference(expected: Results, actual: Results) -> Difference | None:
    """The largest, or None if every bit is the same."""
    errors = {name: _error(expected.get(name), actual.get(name)) for name in expected | actual}
    errors = {name: error for name, error in errors.items() if error}
    if not errors:
        return None
    # A gradient that cancels to nothing is all rounding, so it is held against the other gradients.
    scales: dict[str, float] = {}
    for name, tensor in expected.items():
        if tensor is not None and tensor.numel() and _is_inexact(tensor):
            size = _dense(tensor).abs().nan_to_num(0, 0).max().item()
            scales[_kind(name)] = max(scales.get(_kind(name), 0.0), size)
    return max(
        Difference(error / (scales.get(_kind(name)) or 1e-300), error, name)
        for name, error in errors.items()
    )


def _error(expected: Tensor | None, actual: Tensor | None) -> float:
    if expected is None or actual is None or expected.shape != actual.shape:
        return 0.0 if expected is actual else float("inf")
    expected, actual = _dense(expected), _dense(actual)
    if torch.equal(expected, actual):
        return 0.0
    if not _is_inexact(expected):
        return float("inf")
    differ = (expected != actual) & ~(expected.isnan() & actual.isnan())
    errors = (expected[differ] - actual[differ]).abs().double()
    return errors.nan_to_num(torch.inf, torch.inf).max().item() if len(errors) else 0.0


def _epsilon(results: Results) -> float:
    kinds = {t.dtype for t in results.values() if t is not None and _is_inexact(t)}
    return max((torch.finfo(kind).eps for kind in kinds), default=0.0)


def _kind(name: str) -> str:
    return name.split()[1]


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _dense(tensor: Tensor) -> Tensor:
    return tensor if tensor.layout is torch.strided else tensor.to_dense()
