"""Cut a batch into slices whose weighted losses add up to the whole batch's loss."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gradcost.engine.models.workload import IGNORED_LABEL, Workload
from gradcost.errors import SpecError


class Slice(NamedTuple):
    workload: Workload
    weight: float


def slices_of(workload: Workload, count: int, batch_size: int | None) -> list[Slice]:
    if count == 1:
        return [Slice(workload, 1.0)]
    return weighted(pieces_of(workload, count, batch_size, "accumulate"))


def weighted(parts: Sequence[Workload]) -> list[Slice]:
    if sums_loss(parts[0]):
        return [Slice(piece, 1.0) for piece in parts]
    terms = [_terms(piece) for piece in parts]
    if not all(terms):
        raise SpecError(
            f"accumulate: slice {terms.index(0)} of {len(parts)} has only ignored labels, "
            "so its mean loss is undefined. Use fewer slices."
        )
    return [Slice(piece, term / sum(terms)) for piece, term in zip(parts, terms, strict=True)]


def sums_loss(workload: Workload) -> bool:
    return getattr(workload.loss, "reduction", "mean") == "sum"


def pieces_of(workload: Workload, count: int, batch_size: int | None, field: str) -> list[Workload]:
    """Errors name `field`."""
    if count == 1:
        return [workload]
    size = first_axis(workload)
    if not size or batch_size not in (None, size):
        found = f"the first input has {size} rows" if size else "the model has no inputs"
        raise SpecError(f"{field}: needs the batch on the inputs' first axis, but {found}.")
    if count > size:
        raise SpecError(f"{field}: is {count}, but the batch has {size} samples. Use fewer.")
    bounds = (at * (size // count) + min(at, size % count) for at in range(count + 1))
    return [rows_of(workload, start, stop) for start, stop in pairwise(bounds)]


def rows_of(workload: Workload, start: int, stop: int) -> Workload:
    """Every tensor whose first axis is as long as the batch is cut."""
    size = first_axis(workload)
    return workload.with_tensors(lambda t: t[start:stop] if t.shape[:1] == (size,) else t)


def first_axis(workload: Workload) -> int:
    return next((len(tensor) for tensor in workload.tensors() if tensor.dim()), 0)


def label_count(target: Tensor, ignore_index: int, weight: Tensor | None) -> float:
    """What a mean cross-entropy divides by."""
    kept = target[target != ignore_index]
    return float(len(kept) if weight is None else weight.to(kept.device)[kept].sum())


def _terms(piece: Workload) -> float:
    """What the slice's mean loss was divided by, up to a factor that all slices share."""
    loss, target = piece.loss, piece.target
    if loss is not None and _is_classes(target):
        weight = loss.weight if isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss) else None
        return label_count(target, getattr(loss, "ignore_index", IGNORED_LABEL), weight)
    labels = piece.inputs.get("labels") if isinstance(piece.inputs, Mapping) else None
    if loss is None and isinstance(labels, Tensor) and _is_classes(labels):
        # A causal language model predicts every label but the first.
        causal = any(word in type(piece.model).__name__ for word in ("CausalLM", "LMHead"))
        return float(((labels[..., 1:] if causal else labels) != IGNORED_LABEL).sum())
    return first_axis(piece)


def _is_classes(target: object) -> bool:
    return isinstance(target, Tensor) and target.dtype == torch.int64
