"""Hold a step's results against those of plain autograd, and say whether they agree."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from math import inf, isfinite
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gradcost.engine.models import Workload
from gradcost.profile import Check

# By a name such as `the gradient of 0.weight`. What stands before ` of ` is its kind.
Results = dict[str, Tensor]

NO_ROOM_TO_CHECK = Check(
    passed=None,
    max_error=None,
    note=(
        "The results were not checked against plain autograd, because that does not fit in the "
        "job's memory. To check them, run a smaller batch."
    ),
)
GRADIENT = "the gradient"

# Of a result's largest number, by the bytes of a float, for the same terms added in another order.
_TOLERANCES = {8: 1e-10, 4: 1e-4, 2: 6e-2}


class Difference(NamedTuple):
    name: str
    error: float
    # Of the expected result.
    size: float

    @property
    def kind(self) -> str:
        return self.name.partition(" of ")[0]

    @property
    def finite_error(self) -> float | None:
        return self.error if isfinite(self.error) else None

    @property
    def words(self) -> str:
        return self.name + f", by up to {self.error:.3g}" * isfinite(self.error)


def difference(name: str, expected: Tensor | None, actual: Tensor | None) -> Difference:
    """In the entry that differs most. NaN equals NaN, and integers have to be the same."""
    if expected is None or actual is None or expected.shape != actual.shape:
        return Difference(name, inf, 0.0)
    if not (expected.is_floating_point() and expected.numel()):
        return Difference(name, 0.0 if torch.equal(expected, actual) else inf, 0.0)
    differ = (expected != actual) & ~(expected.isnan() & actual.isnan())
    error = (expected - actual).abs_().nan_to_num_(inf, inf).masked_fill_(~differ, 0).max()
    return Difference(name, float(error), float(expected.abs().nan_to_num_(0, 0, 0).max()))


def differences(expected: Mapping[str, Tensor], actual: Mapping[str, Tensor]) -> list[Difference]:
    return [
        difference(name, expected.get(name), actual.get(name)) for name in {**expected, **actual}
    ]


def worst_of(found: Iterable[Difference], floor: float = 1e-2) -> tuple[float, Difference]:
    """The largest error as a share of its result, and where that is.

    A result that cancels to nothing is all rounding. So none counts as smaller than `floor` times
    the largest of its kind, or the largest gradient.
    """
    found = list(found)
    largest: dict[str, float] = defaultdict(float)
    for each in found:
        largest[each.kind] = max(largest[each.kind], each.size)

    def share(each: Difference) -> float:
        size = max(each.size, floor * max(largest[each.kind], largest[GRADIENT]), 1e-300)
        return each.error / size if isfinite(each.error) else inf

    worst = max(found, key=share)
    return share(worst), worst


def tolerance_of(dtypes: Iterable[torch.dtype]) -> float:
    """By the coarsest of them."""
    return _TOLERANCES[max(2, min((d.itemsize for d in dtypes if d.is_floating_point), default=8))]


def gradients_of(workload: Workload) -> Results:
    leaves = ((name, leaf.grad) for name, leaf in _leaves(workload))
    return {f"{GRADIENT} of {name}": plain(grad) for name, grad in leaves if grad is not None}


def plain(tensor: Tensor) -> Tensor:
    """A dense and real copy on the host. Of a sharded tensor, this rank's part."""
    tensor = getattr(tensor, "to_local", lambda: tensor)()
    dense = tensor.detach().to_dense().to("cpu", copy=True).contiguous()
    return torch.view_as_real(dense) if dense.is_complex() else dense


def save(results: Mapping[str, Tensor], file: Path) -> None:
    from safetensors.torch import save_file

    # Copies, because safetensors refuses tensors that share a storage.
    save_file(
        {key: t.to_dense().to("cpu", copy=True).contiguous() for key, t in results.items()}, file
    )


def _leaves(workload: Workload) -> Iterator[tuple[str, Tensor]]:
    yield from workload.model.named_parameters()
    if isinstance(workload.loss, nn.Module):
        yield from workload.loss.named_parameters("loss")
    for index, tensor in enumerate(workload.tensors()):
        if tensor.is_leaf:
            yield f"input {index}", tensor
