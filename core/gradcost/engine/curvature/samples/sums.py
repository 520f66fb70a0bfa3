"""What is kept of one parameter's per-sample gradients, which pass by a tile at a time."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from gradcost.engine.curvature.blocks.base import Subject

_LONG_ROW = 2**14


class Place(NamedTuple):
    """Where per-sample gradients come from."""

    # The first sample's index in the whole batch.
    start: int
    # Of the loss Hessian's root.
    column: int = 0
    # What each sample's square is multiplied by.
    weights: Tensor | None = None

    def within(self, part: slice) -> "Place":
        weights = None if self.weights is None else self.weights[part]
        return Place(self.start + part.start, self.column, weights)

    def samples(self, count: int) -> slice:
        return slice(self.start, self.start + count)


class Outer(NamedTuple):
    """Each sample's gradient of a weight [out, in] is the outer product of these rows."""

    slopes: Tensor
    inputs: Tensor
    # The weight is [in, out].
    is_flipped: bool

    def sides(self) -> tuple[Tensor, Tensor]:
        return (self.inputs, self.slopes) if self.is_flipped else (self.slopes, self.inputs)


class Sum(ABC):
    def __init__(self, subject: Subject, samples: int, columns: int, tile: int) -> None:
        self._subject, self._samples, self._tile = subject, samples, tile
        self._shape = self.result_shape(subject.shape, samples, columns)
        self._held: Tensor | None = None

    @staticmethod
    def result_shape(shape: torch.Size, samples: int, columns: int) -> tuple[int, ...]:
        """For a parameter of this shape."""
        return shape

    @abstractmethod
    def add(self, rows: Tensor, at: Place) -> None: ...

    @abstractmethod
    def add_outer(self, outer: Outer, at: Place) -> None: ...

    def end_slice(self) -> None:  # noqa: B027
        """The passes over these samples are done."""

    def result(self) -> Tensor:
        held, self._held = self._total(), None
        return held.contiguous()

    def _total(self, like: Tensor | None = None) -> Tensor:
        """`like` gives it the strides in which the tiles come."""
        if self._held is None:
            self._held = (
                self._subject.zeros(*self._shape) if like is None else torch.zeros_like(like)
            )
        return self._held


class Total(Sum):
    def add(self, rows: Tensor, at: Place) -> None:
        self._total().add_(rows[0] if len(rows) == 1 else rows.sum(0))

    def add_outer(self, outer: Outer, at: Place) -> None:
        left, right = outer.sides()
        self._total().addmm_(left.T, right)


class Stack(Sum):
    @staticmethod
    def result_shape(shape: torch.Size, samples: int, columns: int) -> tuple[int, ...]:
        return samples, *shape

    def add(self, rows: Tensor, at: Place) -> None:
        self._into(at, len(rows)).copy_(rows)

    def add_outer(self, outer: Outer, at: Place) -> None:
        left, right = outer.sides()
        if self._held is None and len(left) == self._samples:
            _, _, dtype, device = self._subject
            self._held = torch.empty(self._shape, dtype=dtype, device=device)
        torch.mul(left[:, :, None], right[:, None], out=self._into(at, len(left)))

    def _into(self, at: Place, count: int) -> Tensor:
        return self._total()[at.samples(count)]


class StackByColumn(Stack):
    def __init__(self, subject: Subject, samples: int, columns: int, tile: int) -> None:
        super().__init__(subject, samples, columns, tile)
        # A column of zeros gets no pass.
        self._unwritten = set(range(columns))

    def result(self) -> Tensor:
        held = super().result()
        for column in self._unwritten:
            held[column] = 0
        return held

    @staticmethod
    def result_shape(shape: torch.Size, samples: int, columns: int) -> tuple[int, ...]:
        return columns, samples, *shape

    def _into(self, at: Place, count: int) -> Tensor:
        self._unwritten.discard(at.column)
        return self._total()[at.column, at.samples(count)]


class Norms(Sum):
    @staticmethod
    def result_shape(shape: torch.Size, samples: int, columns: int) -> tuple[int, ...]:
        return (samples,)

    def add(self, rows: Tensor, at: Place) -> None:
        self._total()[at.samples(len(rows))] = (
            rows[..., None].square().sum(list(range(1, rows.dim() + 1)))
        )

    def add_outer(self, outer: Outer, at: Place) -> None:
        left, right = (torch.linalg.vector_norm(side, dim=1) for side in outer.sides())
        self._total()[at.samples(len(left))] = left.mul_(right).square_()


class Squares(Sum):
    """Of outer products, only the slopes change from pass to pass. Their squares are summed."""

    _waiting: tuple[Outer, Place] | None = None

    def add(self, rows: Tensor, at: Place) -> None:
        if goes_by_rows(rows) and at.weights is None:
            for row in rows:
                self._total(row).addcmul_(row, row)
        else:
            self.add_squares(_weighted(rows.square(), at), at)

    def add_outer(self, outer: Outer, at: Place) -> None:
        self.add_squared_slopes(outer._replace(slopes=_weighted(outer.slopes.square(), at)), at)

    def add_squares(self, squares: Tensor, at: Place) -> None:
        self._total(squares[0]).add_(squares.sum(0))

    def add_squared_slopes(self, outer: Outer, at: Place) -> None:
        if self._waiting is None:
            self._waiting = outer._replace(slopes=outer.slopes.clone()), at
        else:
            self._waiting[0].slopes.add_(outer.slopes)

    def end_slice(self) -> None:
        if self._waiting is not None:
            (outer, at), self._waiting = self._waiting, None
            self._add_products(*outer._replace(inputs=outer.inputs.square()).sides(), at)

    def _add_products(self, left: Tensor, right: Tensor, at: Place) -> None:
        if self._held is None:
            self._held = left.T @ right
        else:
            self._held.addmm_(left.T, right)


class SquaresBySample(Squares):
    @staticmethod
    def result_shape(shape: torch.Size, samples: int, columns: int) -> tuple[int, ...]:
        return samples, *shape

    def add(self, rows: Tensor, at: Place) -> None:
        other = rows if at.weights is None else _weighted(rows.clone(), at)
        self._total()[at.samples(len(rows))].addcmul_(rows, other)

    def add_squares(self, squares: Tensor, at: Place) -> None:
        self._total()[at.samples(len(squares))].add_(squares)

    def _add_products(self, left: Tensor, right: Tensor, at: Place) -> None:
        if self._held is None and len(left) == self._samples:
            self._held = (left[:, :, None] * right[:, None]).contiguous()
        else:
            self._total()[at.samples(len(left))].addcmul_(left[:, :, None], right[:, None])


def goes_by_rows(rows: Tensor) -> bool:
    """On a CPU, summing a few long rows along their first axis is slower than a loop over them."""
    return len(rows) <= 2 or (rows.is_cpu and rows.numel() >= _LONG_ROW * len(rows))


def _weighted(rows: Tensor, at: Place) -> Tensor:
    return rows if at.weights is None else rows.mul_(at.weights.view(-1, *[1] * (rows.dim() - 1)))


def parts(count: int, entries_each: int, tile: int) -> Iterator[slice]:
    step = max(1, tile // max(1, entries_each))
    return (slice(start, start + step) for start in range(0, count, step))
