"""Run all of a job's slices, and hold their loss and gradients against the whole batch's.

Where the whole batch does not fit, another slicing stands in for it. That has another number of
slices, and gives each sample other neighbours.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from math import hypot, isfinite
from typing import NamedTuple

import torch
from torch.autograd.graph import get_gradient_edge

from gradcost.engine.out_of_memory import can_check_now, unless_out_of_memory
from gradcost.engine.slicing.batch import Batch, Rows
from gradcost.engine.slicing.tolerances import LEAST_NORM, tolerances_of
from gradcost.engine.slicing.weights import MIXES, Weights, summary_of, weigh, weighted
from gradcost.engine.verify.compare import Results, gradients_of
from gradcost.engine.verify.determinism import NoDropout
from gradcost.engine.verify.state import undisturbed

Around = Callable[[], AbstractContextManager[object]]

_UNCHECKED = "The slices' gradients were not compared with the whole batch's, because {}."


class Finding(NamedTuple):
    adds_up: bool | None
    notes: list[str]


class _Pass(NamedTuple):
    loss: float
    gradients: Results
    has_drawn: bool


def finding_of(weights: Weights) -> Finding:
    """Without running anything."""
    return Finding(False if weights.are_wrong else None, weights.notes)


def check_slices(
    batch: Batch, slices: Sequence[Rows], weights: Weights, device: torch.device, around: Around
) -> Finding:
    """With dropout off. It clears the gradients."""
    run = partial(_run, batch, device, around)
    try:
        with torch.compiler.set_stance("force_eager"):
            ours = run(slices, weights)
            for other, words in _references(batch, slices, weights, device):
                with around():
                    their_weights = weigh(batch, other, device, "batch")
                if theirs := unless_out_of_memory(partial(run, other, their_weights)):
                    return _judged(
                        ours, theirs, words, weights, device, partial(run, slices, weights)
                    )
        reason = "neither the whole batch nor larger slices fit in memory"
    except Exception as error:  # The model need not take another batch than the job's.
        reason = f"that failed: {summary_of(error)}"
    adds_up, notes = finding_of(weights)
    return Finding(adds_up, notes or [_UNCHECKED.format(reason)])


def _references(
    batch: Batch, slices: Sequence[Rows], weights: Weights, device: torch.device
) -> Iterator[tuple[list[Rows], str]]:
    if can_check_now(weights.whole_bytes, device):
        yield [range(batch.size)], "the whole batch"
    count = len(slices) + 1 if 2 * len(slices) < batch.size else batch.size // 2
    count -= count == len(slices)
    if count > 1:
        yield (
            [[*range(first, batch.size, count)] for first in range(count)],
            f"{count} other slices",
        )


def _run(
    batch: Batch, device: torch.device, around: Around, slices: Sequence[Rows], weights: Weights
) -> _Pass:
    whole, total = batch.whole, 0.0
    try:
        whole.clear_gradients()
        with undisturbed(whole.modules(), device) as before:
            for rows, weight in zip(slices, weights.values, strict=True):
                # Copies, which the model may write to.
                piece = batch.take([*rows])
                with around(), NoDropout():
                    loss = weighted(piece.loss_of(piece.run()), weight)
                # A checkpoint of the model's own runs forward again. Given a tensor, autograd
                # would leave the mode before that.
                with NoDropout():
                    torch.autograd.backward([get_gradient_edge(loss)], [torch.ones_like(loss)])
                total += float(loss.detach())
            return _Pass(total, gradients_of(whole), before.has_moved())
    finally:
        whole.clear_gradients()


def _judged(
    ours: _Pass,
    theirs: _Pass,
    words: str,
    weights: Weights,
    device: torch.device,
    again: Callable[[], _Pass],
) -> Finding:
    dtypes = weights.dtypes | {gradient.dtype for gradient in ours.gradients.values()}
    allowed, error = tolerances_of(dtypes, device), _distance(ours, theirs)
    tolerance = allowed.all_gradients
    agrees = error <= tolerance and allowed.losses_agree(ours.loss, theirs.loss)
    # In half precision a real fault can lie within the tolerance, so only less clears a doubt.
    is_clear = not weights.doubt or error <= allowed.same_shape
    if agrees and (weights.are_wrong or not is_clear):
        return finding_of(weights)
    if agrees:
        return Finding(True, [])
    if ours.has_drawn or not isfinite(theirs.loss) or _distance(again(), ours) > tolerance / 10:
        adds_up, notes = finding_of(weights)
        reason = "the loss draws random numbers, keeps a state, or is not finite"
        return Finding(adds_up, notes or [_UNCHECKED.format(reason)])
    note = (
        f"The slices' losses add up to {ours.loss:.7g}, against {theirs.loss:.7g} for {words}, and "
        f"their gradients are {error:.2%} off. So slices do not train what the whole batch does, "
        f"because {weights.doubt or MIXES}."
    )
    return Finding(False, [note])


def _distance(ours: _Pass, theirs: _Pass) -> float:
    """As a share of the norm of all gradients."""
    errors, sizes = [], []
    for name in {**ours.gradients, **theirs.gradients}:
        one, other = (own.gradients.get(name, torch.zeros(())).double() for own in (ours, theirs))
        errors.append(float((one - other).norm()))
        sizes.append(float(other.norm()))
    return hypot(*errors) / max(hypot(*sizes), LEAST_NORM)
