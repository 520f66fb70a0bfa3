"""The unsharded model's side: the weights of the ranks' losses, and the gradients to expect."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import inf
from pathlib import Path

import torch
from torch.autograd.graph import get_gradient_edge

from gradcost.engine.measure.recorder.devices import device_for
from gradcost.engine.out_of_memory import can_check_now, unless_out_of_memory
from gradcost.engine.ranks.join import fingerprint
from gradcost.engine.slicing.batch import Batch
from gradcost.engine.slicing.check import Finding, check_slices, finding_of
from gradcost.engine.slicing.weights import Weights, weigh
from gradcost.engine.techniques.data_parallel.shares import (
    Shares,
    by_rank,
    initialise_alike,
    rows_of,
    usage_of,
)
from gradcost.engine.training.job import Job
from gradcost.engine.training.step import Slice, Step
from gradcost.engine.verify.compare import (
    GRADIENT,
    Difference,
    difference,
    plain,
    save,
    tolerance_of,
    worst_of,
)
from gradcost.engine.verify.determinism import deterministic
from gradcost.engine.verify.generators import RandomState, unseen_by_torch
from gradcost.engine.verify.state import undisturbed
from gradcost.profile import Check
from gradcost.spec import Spec

_TOO_LARGE = "The unsharded model's step does not fit, so there is nothing to compare with."
_OTHER_DRAWS = (
    "The model draws from Python's or NumPy's random numbers, so no two runs can be compared."
)


@dataclass(frozen=True, kw_only=True)
class Reference:
    shares: Shares
    finding: Finding
    # Of all that is computed.
    dtypes: frozenset[torch.dtype]
    # Why there is none.
    obstacle: str | None = None
    is_of_whole_batch: bool = False

    def verdict(self, found: list[Difference]) -> Check:
        if self.obstacle or not any(each.error or each.size for each in found):
            empty = "The unsharded model's gradients are all NaN or zero, so they prove nothing."
            return Check(passed=None, max_error=None, note=self.obstacle or empty)
        # Under FSDP's mixed precision even the norms round, which they do not under autocast.
        is_half = any(dtype.itemsize == 2 for dtype in self.dtypes)
        share, worst = worst_of(found, floor=1) if is_half else worst_of(found)
        max_error = max(found, key=lambda each: each.error).finite_error
        if share > tolerance_of(self.dtypes):
            note = f"The ranks differ from the unsharded model in {worst.words}."
            return Check(passed=False, max_error=max_error, note=note)
        batch = "the whole batch" if self.is_of_whole_batch else "the same shares of the batch"
        note = f"Every rank's gradients are the unsharded model's on {batch}, with dropout off."
        return Check(passed=True, max_error=max_error, note=note)


def write_reference(job: Job, file: Path) -> Reference:
    bare = job.up_to("lora")
    found = unless_out_of_memory(partial(_reference, bare, job.spec, file))
    gc.collect()
    return found or _reference(replace(bare, device=device_for("cpu")), job.spec, None)


def _reference(job: Job, whole: Spec, file: Path | None) -> Reference:
    """`job` lacks the techniques of `whole` that slice, recompute or shard."""
    step = job.step()
    initialise_alike(step, whole)
    batch, rows = Batch(step.workload), rows_of(step, whole)
    slices = [own for share in rows for own in share]
    with step.around_forward():
        weights = weigh(batch, slices, step.device, "data_parallel")
    values = by_rank(weights.values, rows)
    shares = Shares(rows, values, usage_of(step, slices), fingerprint(step.workload))
    dtypes = weights.dtypes | {p.dtype for p in step.workload.model.parameters()}
    found = Reference(shares=shares, finding=finding_of(weights), dtypes=dtypes)
    written = file and unless_out_of_memory(partial(_written, step, slices, weights, found, file))
    return written or replace(found, obstacle=_TOO_LARGE)


def _written(
    step: Step, slices: list[range], weights: Weights, found: Reference, file: Path
) -> Reference:
    batch, device, finding = Batch(step.workload), step.device, Finding(None, [])
    if slices[1:]:
        finding = check_slices(batch, slices, weights, device, step.around_forward)
    fits = can_check_now(weights.whole_bytes, device)
    is_whole = not slices[1:] or bool(finding.adds_up and fits)
    pieces = [Slice(*own) for own in zip(batch.pieces(slices), weights.values, strict=True)]
    has_drawn = differentiate(step, [Slice(step.workload)] if is_whole else pieces)
    named = step.workload.model.named_parameters()
    save({name: plain(p.grad) for name, p in named if p.grad is not None}, file)
    obstacle = _OTHER_DRAWS if has_drawn else None
    return replace(found, finding=finding, obstacle=obstacle, is_of_whole_batch=is_whole)


def differentiate(step: Step, pieces: Sequence[Slice]) -> bool:
    """With dropout off. True if it drew numbers from a generator other than torch's."""
    model = step.workload.model
    with undisturbed(model, step.device):
        before = RandomState(unseen_by_torch(model))
        for piece in pieces:
            with deterministic(model, step.device):
                loss = step.loss(piece)
                # Given a tensor, autograd would leave the mode before a checkpoint runs again.
                torch.autograd.backward([get_gradient_edge(loss)], [torch.ones_like(loss)])
        return before.has_moved()


def differences(step: Step, file: Path) -> list[Difference]:
    """On every rank at once, since it gathers each gradient. One that is missing counts as zero."""
    from safetensors import safe_open

    found = []
    with safe_open(file, "pt") as reference:
        known = set(reference.keys())
        for name, parameter in step.workload.model.named_parameters():
            actual = None if parameter.grad is None else plain(gathered(parameter.grad))
            expected = reference.get_tensor(name) if name in known else None
            if (like := actual if expected is None else expected) is not None:
                pair = (torch.zeros_like(like) if t is None else t for t in (expected, actual))
                found.append(difference(f"{GRADIENT} of {name}", *pair))
    return found or [Difference(GRADIENT, inf, 0.0)] * bool(known)


def gathered(tensor: torch.Tensor) -> torch.Tensor:
    return getattr(tensor, "full_tensor", lambda: tensor)()
