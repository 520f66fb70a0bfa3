"""Run a few samples, together and apart, to see whether they affect each other.

No list of ops gives that away: a contrastive loss is a product, and a recurrent layer that runs
along the wrong axis looks like any other. A few samples fit where the batch may not, and they show
more, because their statistics differ most.
"""

import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from math import isfinite
from weakref import WeakKeyDictionary

import torch
from torch import nn

from gradcost.engine.ops.forms import leaves
from gradcost.engine.out_of_memory import is_out_of_memory
from gradcost.engine.slicing.batch import Rows
from gradcost.engine.slicing.last_gradient import LastGradient
from gradcost.engine.slicing.reading import Following, Reading
from gradcost.engine.slicing.tolerances import LEAST_NORM, tolerances_of
from gradcost.engine.verify.determinism import NoDropout
from gradcost.engine.verify.state import undisturbed

_MOST_TRIES = 8

# By model, and by the ops that its loss was seen to run. A training loop asks in every step.
_answers: WeakKeyDictionary[nn.Module, dict[int, bool]] = WeakKeyDictionary()


def adds_up(following: Following, slices: Sequence[Rows], reading: Reading) -> bool | None:
    """None if the samples have no labels, or their loss is not finite."""
    known = _answers.setdefault(following.batch.whole.model, {})
    if (key := _outline(reading)) not in known:
        tries = (_tried(following, halves) for halves in _halves(slices, reading.weights))
        with warnings.catch_warnings():
            # A reentrant checkpoint says so of any pass that builds no graph.
            warnings.filterwarnings("ignore", "None of the inputs have requires_grad")
            # What does not look like a sum, such as that of the largest few, may be one by luck.
            answers = [*islice((a for a in tries if a is not None), 1 + 3 * abs(reading.growth))]
        known |= {key: all(answers)} if answers else {}
    return known.get(key)


def _tried(following: Following, halves: tuple[list[int], list[int]]) -> bool | None:
    first, second = halves
    weights, *_, tape = following.read(halves)
    if not any(weights):
        return None
    allowed = tolerances_of(tape.dtypes, following.device)
    agree = allowed.losses_agree
    whole, has_drawn = _loss(following, first + second)
    losses = [w and w * _loss(following, rows)[0] for w, rows in zip(weights, halves, strict=True)]
    if not isfinite(whole + sum(losses)):
        return None
    gap = partial(_gradient_gap, following, LastGradient(following.device))
    if agree(whole, sum(losses)):
        error = gap([first + second, *halves], [-1, *weights])
        if error <= allowed.same_shape:
            return all(losses) or None
        if error > allowed.any_shape and not has_drawn:
            return False
    elif not agree(whole, _loss(following, first + second)[0]):
        raise RuntimeError("the loss differs from one call to the next")
    elif not has_drawn:
        return False
    # Batches of one shape get the same noise and the same rounding. There, it must not matter who
    # is whose neighbour.
    groups = [first + second, second + first, first + first, second + second]
    weights = following.read(groups).weights
    losses = [w and w * _loss(following, rows)[0] for w, rows in zip(weights, groups, strict=True)]
    signed = [*weights[:2], *(-weight for weight in weights[2:])]
    return agree(sum(losses[:2]), sum(losses[2:])) and gap(groups, signed) <= allowed.same_shape


def _gradient_gap(
    following: Following, last: LastGradient, groups: Sequence[Rows], weights: Sequence[float]
) -> float:
    """How far the weighted gradients are from adding up to nothing, as a share of their size."""
    terms = []
    for rows, weight in zip(groups, weights, strict=True):
        if weight:
            if (gradient := last.of(following.batch.take(rows))) is None:
                return 0
            terms.append(weight * gradient)
    size = sum(float(term.norm()) for term in terms) / 2
    return float(torch.stack(terms).sum(0).norm()) / max(size, LEAST_NORM)


def _loss(following: Following, rows: Rows, with_gradients: bool = False) -> tuple[float, bool]:
    """And whether it drew random numbers."""
    piece = following.batch.take(rows)
    try:
        with undisturbed(piece.modules(), following.device) as before, NoDropout():
            with torch.set_grad_enabled(with_gradients):
                loss = piece.loss_of(piece.run())
            return float(loss.detach()), before.has_moved()
    except RuntimeError as error:
        if with_gradients or is_out_of_memory(error):
            raise
    # Its forward pass may take gradients itself.
    return _loss(following, rows, with_gradients=True)


def _halves(
    slices: Sequence[Rows], weights: Sequence[float]
) -> Iterator[tuple[list[int], list[int]]]:
    """From the two ends of the batch, which is often sorted. None is smaller than a slice."""
    half = min(2, *map(len, slices))
    counted = [own for own, weight in zip(slices, weights, strict=True) if weight]
    rows = [row for own in counted for row in own]
    for start in range(0, len(rows) // 2 - half + 1, half)[:_MOST_TRIES]:
        yield rows[start : start + half], rows[::-1][start : start + half]
    # Few samples may have a label.
    yield [*counted[0]], [*(counted[-1] if counted[1:] else slices[counted[0] is slices[0]])]


def _outline(reading: Reading) -> int:
    """Of the ops and their axes, but not of the sizes, which change with a sequence's length."""
    entries = reading.tape.entries
    plain = ([a for a in e.args if type(a) in (int, list)] for e in entries)
    axes = (tuple(n for n in leaves(own, int) if abs(n) < 4) for own in plain)
    return hash((*(entry.op for entry in entries), *axes, reading.tape.zero_factors))
