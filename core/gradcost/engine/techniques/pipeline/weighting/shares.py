"""What a loss is divided by in each micro-batch, and the weights that follow."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from gradcost.engine.training.slices import label_count
from gradcost.errors import SpecError


class Divisor(NamedTuple):
    value: float
    # torch's own means give a zero gradient over nothing. A division gives NaN.
    may_be_zero: bool = True


class Weights(NamedTuple):
    values: list[float]
    # Why they may not give the whole batch's loss.
    doubt: str | None = None


MIXED = "its terms are divided by different counts, or it mixes samples"


def shares(divisors: Sequence[Divisor]) -> list[float]:
    total = sum(divisor.value for divisor in divisors)
    for index, divisor in enumerate(divisors):
        if not (divisor.value or (divisor.may_be_zero and total)):
            raise SpecError(
                f"microbatches: micro-batch {index} of {len(divisors)} has only ignored labels, so "
                "its mean loss is undefined. Use fewer."
            )
    return [divisor.value / total for divisor in divisors]


def by_samples(sizes: Sequence[int]) -> list[float]:
    return shares([Divisor(size or 1) for size in sizes])


def agreed(terms: Sequence[Weights]) -> Weights:
    """Where the terms of a loss ask for different weights, the first has its way."""
    first = terms[0].values
    differ = any(
        abs(a - b) > 1e-4 * max(first)
        for term in terms
        for a, b in zip(term.values, first, strict=True)
    )
    doubts = (term.doubt for term in terms if term.doubt)
    return Weights(first, next(doubts, MIXED if differ else None))


def kept_labels(target: Tensor, ignore_index: int, weight: Tensor | None) -> Divisor:
    return Divisor(label_count(target, ignore_index, weight))
