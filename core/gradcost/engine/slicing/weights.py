"""Find the weights under which the slices' losses add up to the whole batch's.

The whole batch and each slice are followed without computing them. A slice's weight is the factor
of the whole's loss over that of its own: its share of the count for a mean, and 1 for a sum. That
is right if no sample affects another, which a few samples then show by really running.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from math import isclose
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from gradcost.engine.measure.recorder.live_tensors import nodes_behind
from gradcost.engine.ops import estimating
from gradcost.engine.slicing import probe
from gradcost.engine.slicing.batch import Batch, Rows
from gradcost.engine.slicing.reading import Following, Reading, Tapes, by_samples, ways_to_follow
from gradcost.engine.slicing.tape import UnknownError
from gradcost.errors import SpecError

_BATCH_NORM = (
    "BatchNorm takes its statistics from each slice. To avoid that, use GroupNorm or eval mode"
)
MIXES = "the loss or the model mixes samples, as a contrastive or a Dice loss does"
_COUNTS = (
    "the loss adds terms that are divided by different counts. Divide them all by one count, or by "
    "counts of the whole batch that you pass in"
)
_FROM_OUTPUT = "the loss is divided by a count that depends on the model's output"
_BRANCHES = "the loss takes another way depending on the model's output"
_DRAWN = "the loss is divided by a count of random draws, which is not known beforehand"
_SHARDED = "gradcost cannot follow a sharded model"
_UNCONFIRMED = "the loss does not look like a sum or a mean over the samples"


@dataclass(frozen=True)
class Weights:
    # 0 for a slice that adds nothing, as when all its labels are ignored. Its own loss may be NaN.
    values: list[float]
    # Why they may not give the whole batch's gradients.
    doubt: str | None = None
    # Whether it is more than a doubt.
    are_wrong: bool = False
    # Of the whole batch's forward pass: its floats, and a bound on its bytes.
    dtypes: frozenset[torch.dtype] = frozenset()
    whole_bytes: int = 0

    @property
    def notes(self) -> list[str]:
        note = f"The slices' losses may not add up to the whole batch's, because {self.doubt}."
        return [note] if self.doubt else []


def weigh(
    batch: Batch,
    slices: Sequence[Rows],
    device: torch.device,
    field: str,
    known: Tapes | None = None,
) -> Weights:
    """Under the caller's autocast. It leaves the model as it was. Errors name `field`.

    A caller who knows that the loss runs the same code as before passes the same `known` again.
    """
    if len(slices) == 1:
        return Weights([1.0])
    modules, errors = [*batch.whole.modules().modules()], list[str]()
    if any(type(module).__name__.startswith(("FSDP", "FullySharded")) for module in modules):
        return Weights(by_samples(slices), _SHARDED)
    with estimating.suspended(), torch.compiler.set_stance("force_eager"), ExitStack() as stack:
        # It would talk to the other ranks, which run other passes.
        for module in (m for m in modules if isinstance(m, DistributedDataParallel)):
            stack.enter_context(patch.object(module, "forward", module.module.__call__))
        known = {} if known is None else known
        for following in ways_to_follow(batch, slices[0], device, known):
            try:
                reading = following.read(slices)
                if reading.tape.guesses and not reading.is_live:
                    raise RuntimeError(_BRANCHES)
            except UnknownError:
                # An estimate lacks the values of large tensors, and its weights change no byte.
                return Weights(by_samples(slices), None if estimating.is_on() else _FROM_OUTPUT)
            except Exception as error:  # A fault of the model's own comes up again in its step.
                errors.append(summary_of(error))
                if estimating.is_on() and following.guess:
                    break
            else:
                if not any(weight > 0 for weight in reading.weights):
                    raise SpecError(
                        f"{field}: the batch has only ignored labels, so it has no loss. Use a "
                        "batch in which some label counts."
                    )
                found, tape = _judged(following, slices, reading), reading.tape
                if tape.zero_factors:  # Such a term may count in the next step.
                    known.clear()
                return replace(found, dtypes=frozenset(tape.dtypes), whole_bytes=tape.made_bytes)
    doubt = f"gradcost cannot follow the loss on the whole batch ({errors[0]})"
    return Weights(by_samples(slices), doubt)


def weighted(loss: Tensor, weight: float) -> Tensor:
    """A slice without labels runs too, since other ranks may wait for its gradients."""
    if weight:
        return loss if weight == 1 else loss * weight
    # Its mean is 0 / 0, and a zero gradient would be divided by zero as well.
    for node in nodes_behind([loss.grad_fn]):
        if node.name().startswith(("Div", "Mul", "CompiledFunction")):
            node.register_hook(
                lambda grads, _: tuple(g if g is None else torch.zeros_like(g) for g in grads)
            )
    return loss.nan_to_num(0, 0, 0) * 0


def _judged(following: Following, slices: Sequence[Rows], reading: Reading) -> Weights:
    weights, tape = reading.weights, reading.tape
    # Where the reading is in doubt, its weights stand only if they are those of a sum or a mean.
    is_mean = isclose(sum(weights), 1, rel_tol=1e-6 if tape.has_drawn else 1e-3)
    is_sum = {*weights} == {1}
    fallback = weights if is_mean or (is_sum and reading.growth >= 0) else by_samples(slices)
    if tape.has_batch_statistics:
        return Weights(fallback, _BATCH_NORM, are_wrong=True)
    # Pairs of samples grow faster than the batch. So does a batch that is cut to its longest row.
    if reading.is_pooled or (reading.growth > 0 and not tape.guards):
        return Weights(fallback, MIXES, are_wrong=True)
    if not reading.terms_agree:
        return Weights(fallback, MIXES if reading.growth else _COUNTS, are_wrong=True)
    if tape.has_drawn and not (is_mean or is_sum):
        return Weights(fallback, _DRAWN)
    if tape.has_branched and not following.guess and _other_way_differs(following, slices, weights):
        return Weights(fallback, _BRANCHES)
    try:
        answer = None if estimating.is_on() else probe.adds_up(following, slices, reading)
    except Exception as error:
        return Weights(fallback, f"a trial on a few samples failed ({summary_of(error)})")
    if answer or (answer is None and not reading.growth):
        return Weights(weights)
    return Weights(fallback, _UNCONFIRMED if answer is None else MIXES, answer is False)


def _other_way_differs(following: Following, slices: Sequence[Rows], weights: list[float]) -> bool:
    """A way that raises, or that gives up the batch, is a guard and does not count."""
    try:
        other = replace(following, guess=1).read(slices)
    except Exception:
        return False
    pairs = zip(other.weights, weights, strict=True)
    return other.is_live and not all(isclose(*pair, rel_tol=1e-6) for pair in pairs)


def summary_of(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__
