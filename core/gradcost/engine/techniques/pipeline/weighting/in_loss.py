"""The weights for a loss function, which can be any code.

A plain cross-entropy is recognised, and its labels are counted. Any other loss is tried on pairs
of micro-batches, with a real output standing in for theirs. Its gradient on a pair, against that
on each of the two alone, shows how they are weighted.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice, product
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from gradcost.engine.models import Workload
from gradcost.engine.models.workload import IGNORED_LABEL
from gradcost.engine.techniques.pipeline.nests import take_apart
from gradcost.engine.techniques.pipeline.weighting.shares import (
    MIXED,
    Divisor,
    Weights,
    by_samples,
    kept_labels,
    shares,
)
from gradcost.engine.verify.generators import RandomState, defaults_of_torch

_TOLERANCE = 1e-3
# Of torch's class losses, by position.
_ARGUMENTS = ("input", "target", "weight", "size_average", "ignore_index", "reduce", "reduction")
_CLASS_LOSSES = (nn.CrossEntropyLoss, nn.NLLLoss)


class _ClassLossSpy(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.divisor: Divisor | None = None
        self.result: Tensor | None = None

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func not in (functional.cross_entropy, functional.nll_loss):
            return func(*args, **(kwargs or {}))
        given = dict(zip(_ARGUMENTS, args, strict=False)) | (kwargs or {})
        if given.get("reduction", "mean") != "mean" or given["target"].is_floating_point():
            raise LookupError
        self.divisor = kept_labels(
            given["target"], given.get("ignore_index", IGNORED_LABEL), given.get("weight")
        )
        self.result = given["input"].new_empty(())
        return self.result


class LossTrial:
    def __init__(self, pieces: Sequence[Workload], sizes: Sequence[int], output: Any) -> None:
        """`output` is the model's on the first micro-batch."""
        self._pieces, self._sizes = pieces, sizes
        self._nest, self._tensors = take_apart(output)
        self._has_history = [t.requires_grad or not torch.is_grad_enabled() for t in self._tensors]
        first, second = (take_apart(piece.target)[1] for piece in pieces[:2])
        self._is_cut = [a is not b for a, b in zip(first, second, strict=True)]
        # The places among the output's tensors of the single numbers that the loss uses.
        self.singles: list[int] = []

    def weights(self) -> Weights | None:
        """None if the loss only uses single numbers, which the model has reduced itself."""
        loss = self._pieces[0].loss
        is_stock = type(loss).__module__ == "torch.nn.modules.loss"
        if is_stock and loss.reduction == "sum":  # type: ignore[union-attr]
            return Weights([1.0] * len(self._sizes))
        if is_stock and not isinstance(loss, _CLASS_LOSSES):
            return Weights(by_samples(self._sizes))
        with suppress(Exception):  # The output here has no data, which most other losses need.
            return Weights(shares([self._counted(index) for index in range(len(self._sizes))]))
        for axes in self._batch_axes():
            with suppress(RuntimeError, ValueError, IndexError), self._differentiating():
                return self._by_pairs(axes)
        return Weights(by_samples(self._sizes), "it does not run on two micro-batches joined")

    @contextmanager
    def _differentiating(self) -> Iterator[None]:
        # The pass around this may be one that saves nothing, to be recomputed.
        saving = saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
        with RandomState(defaults_of_torch(self._tensors[0].device)), torch.enable_grad(), saving:
            yield

    def _counted(self, index: int) -> Divisor:
        # Labels that the loss makes up, as a contrastive one does, may mix samples.
        if all(tensor.is_floating_point() for tensor in take_apart(self._pieces[index].target)[1]):
            raise LookupError
        axes = self._batch_axes()[0]
        tensors = self._stand_ins(
            [t.detach().to("meta") for t in self._tensors], axes, self._sizes[index]
        )
        spy = _ClassLossSpy()
        with torch.no_grad(), spy:
            result = self._pieces[index].loss_of(self._nest.filled(tensors))
        if result is not spy.result or spy.divisor is None:
            raise LookupError
        return spy.divisor

    def _batch_axes(self) -> list[tuple[int | None, ...]]:
        """The likeliest first. The batch may be folded into the first axis."""
        size = self._sizes[0]

        def candidates(tensor: Tensor) -> list[int | None]:
            exact = [axis for axis, length in enumerate(tensor.shape) if length == size]
            folded = [0] if tensor.dim() and 0 not in exact and len(tensor) % size == 0 else []
            return [*exact[:2], *folded] or [None]

        return list(islice(product(*map(candidates, self._tensors)), 8))

    def _stand_ins(
        self, tensors: list[Tensor], axes: Sequence[int | None], size: int
    ) -> list[Tensor]:
        """No micro-batch is larger than the first."""
        return [
            t if axis is None else t.narrow(axis, 0, t.shape[axis] // self._sizes[0] * size)
            for t, axis in zip(tensors, axes, strict=True)
        ]

    def _gradients(self, indices: Sequence[int], axes: Sequence[int | None]) -> list[Tensor]:
        """By the output of each of these micro-batches when they are one batch, as a vector."""
        parts = [
            [
                t.detach().requires_grad_(t.is_floating_point())
                for t in self._stand_ins(self._tensors, axes, self._sizes[i])
            ]
            for i in indices
        ]
        output = [
            own[0] if axis is None else torch.cat(own, axis)
            for *own, axis in zip(*parts, axes, strict=True)
        ]
        joined = replace(
            self._pieces[0], target=_joined([self._pieces[i].target for i in indices], self._is_cut)
        )
        leaves = [
            (n, place, t)
            for n, own in enumerate(parts)
            for place, t in enumerate(own)
            if t.requires_grad
        ]
        loss = joined.loss_of(self._nest.filled(output))
        found = torch.autograd.grad(loss, [t for *_, t in leaves], allow_unused=True)
        used = [
            (n, place, g) for (n, place, _), g in zip(leaves, found, strict=True) if g is not None
        ]
        self.singles = sorted(
            {place for _, place, g in used if axes[place] is None and g.numel() == 1}
        )
        return [
            torch.cat(
                [
                    loss.new_empty(0, dtype=torch.float32),
                    *(g.flatten() for n, place, g in used if n == part and axes[place] is not None),
                ]
            )
            for part in range(len(indices))
        ]

    def _by_pairs(self, axes: Sequence[int | None]) -> Weights | None:
        # Each micro-batch's weight over the anchor's, which is the first that has a gradient.
        relative, totals = [0.0] * len(self._sizes), []
        anchor: tuple[int, Tensor] | None = None
        worst = 0.0
        for index in range(len(self._sizes)):
            (alone,) = self._gradients([index], axes)
            if not alone.numel():
                return None
            if alone.isnan().any():
                return Weights(by_samples(self._sizes), f"it is undefined on micro-batch {index}")
            if alone.any() and anchor is None:
                anchor, relative[index] = (index, alone), 1.0
            if anchor is not None and alone.any():
                pair = self._gradients([anchor[0], index], axes)
                (first, miss), (second, other) = map(_ratio, pair, (anchor[1], alone))
                relative[index], worst = second / first, max(worst, miss, other)
                totals.append(first + second)
        return self._judged(relative, totals, worst, axes)

    def _judged(
        self, relative: list[float], totals: list[float], worst: float, axes: Sequence[int | None]
    ) -> Weights:
        """On a pair, the weights of a sum add up to two, and those of a mean to one."""
        rounding = max(torch.finfo(t.dtype).eps for t in self._tensors if t.is_floating_point())
        tolerance = max(_TOLERANCE, 4 * rounding)
        expected = 2 if min(totals, default=2) > 1.5 else 1
        is_exact = max([worst, *(abs(total - expected) for total in totals)]) <= tolerance
        doubt = None if is_exact else MIXED
        if expected == 2:
            return Weights([1.0] * len(relative), doubt)
        if any(
            axis is not None and not has for axis, has in zip(axes, self._has_history, strict=True)
        ):
            doubt = doubt or "a mask or a count may come from the model's output"
        found, even = shares([*map(Divisor, relative)]), by_samples(self._sizes)
        is_even = all(abs(a / b - 1) <= 4 * rounding for a, b in zip(found, even, strict=True))
        return Weights(even if is_even else found, doubt)


def _ratio(joined: Tensor, alone: Tensor) -> tuple[float, float]:
    """And the share by which the one is no multiple of the other."""
    ratio = float((joined * alone).sum() / alone.square().sum())
    return ratio, float((joined - ratio * alone).norm() / joined.norm())


def _joined(targets: list[Any], is_cut: list[bool]) -> Any:
    nests = [take_apart(target) for target in targets]
    columns = zip(*(tensors for _, tensors in nests), is_cut, strict=True)
    return nests[0][0].filled([torch.cat(own) if cut else own[0] for *own, cut in columns])
