"""The variance of per-sample gradients. The difference of two moments would cancel in float32."""

import torch
from torch import Tensor

from gradcost.engine.curvature.samples.sums import Outer, Place, Sum, goes_by_rows, parts

# A difference of moments that is this share of the larger has lost a digit or two, and no more.
_SAFE_SHARE = 0.01


class Variance(Sum):
    """Centred before squaring, and merged by the rule of Chan, Golub and LeVeque."""

    _count = 0
    _mean: Tensor | None = None

    def add(self, rows: Tensor, at: Place) -> None:
        if goes_by_rows(rows):
            self._add_one_by_one(rows)
        else:
            self._merge(slice(None), *_moments(rows), len(rows))
            self._count += len(rows)
        self._drop_mean()

    def add_outer(self, outer: Outer, at: Place) -> None:
        left, right = outer.sides()
        count, squares = len(left), right.square()
        is_whole = count == self._samples
        for part in parts(left.shape[1], right.shape[1], self._tile):
            mean, spread = self._of_products(left[:, part], right, squares)
            if is_whole:
                self._total()[part] = spread
            else:
                self._merge(part, mean, spread, count)
        self._count += count
        self._drop_mean()

    def result(self) -> Tensor:
        if self._mean is not None:
            # The parameter took no part in the other samples.
            self._merge(
                slice(None), torch.zeros_like(self._mean), None, self._samples - self._count
            )
        return super().result().div_(self._samples)

    def _add_one_by_one(self, rows: Tensor) -> None:
        spread, gap = self._total(rows[0]), torch.empty_like(rows[0])
        if self._mean is None:
            self._mean = torch.zeros_like(spread)
        for row in rows:
            self._count += 1
            self._mean.add_(torch.sub(row, self._mean, out=gap), alpha=1 / self._count)
            spread.addcmul_(gap, gap, value=1 - 1 / self._count)

    def _of_products(self, left: Tensor, right: Tensor, squares: Tensor) -> tuple[Tensor, Tensor]:
        """The mean, and the sum of squares about it."""
        count = len(left)
        mean, second = (left.T / count) @ right, left.square().T @ squares
        margin = second.mul_(1 - _SAFE_SHARE).addcmul_(mean, mean, value=-count)
        lost = (margin.amin(1) < 0).nonzero()[:, 0]
        spread = margin.addcmul_(mean, mean, value=count * _SAFE_SHARE).div_(1 - _SAFE_SHARE)
        for part in parts(len(lost), right.numel(), self._tile):
            rows = lost[part]
            spread[rows] = _moments(left[:, rows, None] * right[:, None])[1] if count > 1 else 0
        return mean, spread

    def _merge(self, part: slice, mean: Tensor, spread: Tensor | None, count: int) -> None:
        total = self._total(mean if part == slice(None) else None)
        if self._mean is None:
            self._mean = torch.zeros_like(total)
        ours, spreads = (t if part == slice(None) else t[part] for t in (self._mean, total))
        gap, share = mean - ours, count / (self._count + count)
        ours.add_(gap, alpha=share)
        spreads.addcmul_(gap, gap, value=self._count * share)
        if spread is not None:
            spreads.add_(spread)

    def _drop_mean(self) -> None:
        if self._count == self._samples:
            self._mean = None


def _moments(rows: Tensor) -> tuple[Tensor, Tensor]:
    mean = rows.mean(0)
    return mean, (rows - mean).square_().sum(0)
