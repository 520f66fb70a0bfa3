"""Weigh the micro-batches' losses, so that they add up to the whole batch's.

A mean over tokens is divided by another count in each micro-batch, and a sum by none. All the
counts are needed before the first backward pass, so they are worked out from the batch.
"""

from collections.abc import Sequence
from typing import Any

import torch

from gradcost.engine.models import Workload
from gradcost.engine.ops import estimating
from gradcost.engine.techniques.pipeline.cutting import Programs
from gradcost.engine.techniques.pipeline.nests import take_apart
from gradcost.engine.techniques.pipeline.weighting.in_loss import LossTrial
from gradcost.engine.techniques.pipeline.weighting.in_model import (
    Microbatch,
    growth_of,
    weights_in_model,
)
from gradcost.engine.techniques.pipeline.weighting.shares import Weights, agreed, by_samples
from gradcost.engine.training.slices import first_axis


class Weighting:
    def __init__(self, programs: Programs, example: object) -> None:
        """Make it while the model has all its weights."""
        self._programs = programs
        workload = Workload(model=programs.state.model, inputs=example)
        self._growth = (
            {} if estimating.is_on() else growth_of(programs.first, programs.state, workload)
        )

    def weights(self, pieces: Sequence[Workload], output: Any, device: torch.device) -> Weights:
        """`output` is the model's on the first micro-batch."""
        if len(pieces) == 1:
            return Weights([1.0])
        if estimating.is_on():  # They are found from values, and change no byte.
            return Weights(by_samples([first_axis(piece) for piece in pieces]))
        terms: list[Weights] = []
        if pieces[0].loss is None:
            loss = pieces[0].loss_of(output)
            singles = [i for i, tensor in enumerate(take_apart(output)[1]) if tensor is loss][:1]
        else:
            trial = LossTrial(pieces, [first_axis(piece) for piece in pieces], output)
            terms += filter(None, [trial.weights()])
            singles = trial.singles
        terms += [self._in_model(pieces, single, device) for single in singles]
        return agreed(terms or [Weights([1.0] * len(pieces))])

    def _in_model(self, pieces: Sequence[Workload], output: int, device: torch.device) -> Weights:
        programs, sizes = self._programs, [first_axis(piece) for piece in pieces]
        if programs.first.export_error:
            return Weights(by_samples(sizes), "a child that does not export computes it")
        signatures = programs.signatures([piece.inputs for piece in pieces], device)
        microbatches = [
            Microbatch(programs.variants[signature].program, take_apart(piece.inputs)[1], size)
            for signature, piece, size in zip(signatures, pieces, sizes, strict=True)
        ]
        return weights_in_model(
            microbatches, output, programs.state, device, self._growth.get(output)
        )


def warning_of(weights: Weights) -> str:
    return (
        f"The micro-batches' losses may not add up to the whole batch's, because {weights.doubt}."
    )
