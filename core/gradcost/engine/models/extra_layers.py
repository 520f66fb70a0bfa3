"""The layers of a spec that torch.nn does not have, or has with more than one output."""

from typing import Any

from torch import Tensor, nn


class Parallel(nn.Module):
    def __init__(self, *branches: nn.Module) -> None:
        super().__init__()
        self.branches = nn.ModuleList(branches)

    def forward(self, x: Tensor) -> Tensor:
        total: Tensor = self.branches[0](x)
        for index in range(1, len(self.branches)):
            total = total + self.branches[index](x)
        return total


class Permute(nn.Module):
    def __init__(self, dims: tuple[int, ...]) -> None:
        super().__init__()
        self.dims = dims

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(self.dims)


class Scale(nn.Module):
    def __init__(self, factor: float) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, x: Tensor) -> Tensor:
        return x * self.factor


class Slice(nn.Module):
    def __init__(
        self,
        dim: int,
        start: int | None = None,
        stop: int | None = None,
        step: int = 1,
        index: int | None = None,
    ) -> None:
        super().__init__()
        self.dim = dim
        self.part = slice(start, stop, step) if index is None else index

    def forward(self, x: Tensor) -> Tensor:
        parts: list[slice | int] = [slice(None)] * x.dim()
        parts[self.dim] = self.part
        return x[tuple(parts)]


class _OutputOnly:
    def forward(self, x: Any, hx: Any = None) -> Any:
        return super().forward(x, hx)[0]  # type: ignore[misc]


class RNN(_OutputOnly, nn.RNN):
    pass


class LSTM(_OutputOnly, nn.LSTM):
    pass


class GRU(_OutputOnly, nn.GRU):
    pass


EXTRA_LAYERS: dict[str, type[nn.Module]] = {
    layer.__name__: layer for layer in (Parallel, Permute, Scale, Slice, RNN, LSTM, GRU)
}
