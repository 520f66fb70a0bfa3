"""What `quantities` returns."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gradcost.engine.curvature.samples.gather import Values
from gradcost.spec.names import advice


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class QuantityResults(Mapping[str, dict[str, Any]]):
    """`q[quantity][parameter]` is a tensor, or the list of a Kronecker quantity's factors."""

    _values: Values
    loss: Tensor
    # The parameters that some Kronecker quantity leaves out, each with the reason.
    skipped: dict[str, str]
    # For each parameter, the rules that gave its per-sample gradients, or `general`.
    paths: dict[str, str]
    slice_size: int
    backward_passes: int

    def __getitem__(self, name: str) -> dict[str, Any]:
        if name not in self._values:
            raise KeyError(f"{name!r} was not asked for. {advice(str(name), self._values)}")
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"QuantityResults({', '.join(self)}; {len(self.paths)} parameters)"

    def tensors(self) -> dict[str, Tensor]:
        """By `<quantity>/<parameter>`, to which a Kronecker factor adds its number."""
        found: dict[str, Tensor] = {}
        for name, values in self._values.items():
            for parameter, value in values.items():
                if isinstance(value, list):
                    found |= {f"{name}/{parameter}/{i}": factor for i, factor in enumerate(value)}
                else:
                    found[f"{name}/{parameter}"] = value
        return found
