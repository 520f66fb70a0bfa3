"""Take some of a batch's samples."""

from collections.abc import Collection, Sequence
from itertools import pairwise

from torch import Tensor

from gradcost.engine.models.workload import Workload, tensors_in
from gradcost.errors import GradcostError, SpecError

Rows = range | Sequence[int]


class Batch:
    """The samples lie along the first axis. A tensor of another length is shared by all slices."""

    def __init__(
        self, whole: Workload, size: int | None = None, shared: Collection[Tensor] = ()
    ) -> None:
        """A target may have several rows for each sample, as flattened labels have.

        By default `size` is the first tensor's length, and such a target is then only looked for
        if none has one row for each sample.
        """
        self.whole = whole
        folds = size is not None
        self.size = size = size or next((len(t) for t in whole.tensors() if t.dim()), 0)
        kept = {id(tensor) for tensor in shared}
        tensors = [t for t in whole.tensors() if t.dim() and size and id(t) not in kept]
        targets = {id(tensor) for tensor in tensors_in(whole.target)}
        folds = folds or not any(len(t) == size and id(t) in targets for t in tensors)
        self._rows_each = {
            id(t): len(t) // size
            for t in tensors
            if len(t) == size or (folds and id(t) in targets and len(t) % size == 0)
        }

    def require_no_history(self, error: type[GradcostError] = SpecError) -> None:
        if any(tensor.grad_fn for tensor in self.whole.tensors()):
            raise error(
                "The batch has a history in autograd, which each micro-batch would go through "
                "again. Detach it, or make what computes it part of the model."
            )

    def take(self, rows: Rows) -> Workload:
        """A range gives views, and a list gives copies."""

        def cut(tensor: Tensor) -> Tensor:
            if not (each := self._rows_each.get(id(tensor))):
                return tensor
            if isinstance(rows, range):
                return tensor[rows.start * each : rows.stop * each]
            return tensor[[row * each + offset for row in rows for offset in range(each)]]

        return self.whole.with_tensors(cut)

    def split(self, count: int, field: str, batch_size: int | None = None) -> list[range]:
        """Into slices whose sizes differ by one at most, the larger first. Errors name `field`."""
        size = self.size
        if count > 1 and (not size or batch_size not in (None, size)):
            found = f"the first input has {size} rows" if size else "the model has no inputs"
            raise SpecError(
                f"{field}: needs the batch on the inputs' first axis, but {found}. Put the "
                "samples along that axis, and make batch_size their number."
            )
        if count > max(size, 1):
            raise SpecError(
                f"{field}: is {count}, but the batch has {size} samples. Use {max(size, 1)} or "
                "fewer, or a larger batch."
            )
        return in_parts(range(size), count)

    def pieces(self, slices: Sequence[Rows]) -> list[Workload]:
        return [self.whole] if len(slices) == 1 else [*map(self.take, slices)]


def in_parts(rows: range, count: int) -> list[range]:
    size = len(rows)
    bounds = (at * (size // count) + min(at, size % count) for at in range(count + 1))
    return [rows[start:stop] for start, stop in pairwise(bounds)]
