"""One link of the chain, and what the recursion asks of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from gradcost.engine.curvature.blocks.base import Block, Subject
from gradcost.engine.curvature.blocks.span import Span
from gradcost.engine.curvature.graph.network import Edge, Network
from gradcost.engine.curvature.graph.private import shape_of
from gradcost.spec.techniques.curvature import Curvature

# Temporaries are cut to about so many entries, so that only the matrices count in a prediction.
TILE = 2**22


@dataclass(frozen=True)
class Setting:
    """What all layers of one pass share."""

    network: Network
    samples: int
    curvature: Curvature
    # Whether a damped Newton step follows, which can take a `Span` in place of a gradient.
    with_spans: bool

    def subject(self, name: str) -> Subject:
        return Subject.of(name, self.network.parameters[name])

    def features(self, edge: Edge | None) -> int:
        return 0 if edge is None else shape_of(edge).numel() // self.samples


class Layer(ABC):
    """H is the matrix over one sample's outputs. The first trainable layer has no `input`."""

    # Whether `blocks` and `pull` need the gradient of the loss at the output.
    needs_gradient = False
    # The parameter for which it has a `span`.
    spanned: str | None = None

    def __init__(self, setting: Setting, output: Edge, input: Edge | None) -> None:
        self.setting, self.output, self.input = setting, output, input
        self.outputs, self.inputs = setting.features(output), setting.features(input)
        self.call = setting.network.calls.maker_of(output.node)

    def take(self, gradient: Tensor) -> None:
        self.gradient = gradient

    def blocks(self, matrix: Tensor) -> Iterator[Block]:
        return iter(())

    def output_factor(self, matrix: Tensor) -> Tensor | None:
        return None

    def span(self, matrix: Tensor) -> Span | None:
        return None

    @abstractmethod
    def pull(self, matrix: Tensor) -> Tensor:
        """H at the input. A layer without blocks may write over the one that it is given."""

    def working_entries(self) -> int:
        """What `pull` allocates."""
        return self.inputs * (self.outputs + self.inputs)

    def kept_entries(self) -> int:
        """What the blocks keep."""
        return 0


def both_sides(matrix: Tensor, times: Callable[[Tensor], Tensor], size: int, rows: int) -> Tensor:
    """Xᵀ H X, where `times` multiplies at most so many rows by X, which has `size` columns."""
    for _ in range(2):
        if len(matrix) <= rows:
            product = times(matrix).to(matrix.dtype)
        else:
            product = matrix.new_empty(len(matrix), size)
            for part, into in zip(matrix.split(rows), product.split(rows), strict=True):
                into.copy_(times(part))
        matrix = product.T
    # It is symmetric, and row-major this way round.
    return product


def rows_in_a_tile(*sizes: int) -> int:
    return max(1, TILE // max(sizes))


def weighed(matrix: Tensor, tangent: Tensor, samples: int, average: bool) -> Tensor:
    """The cotangent that turns Σ_n Pᵀ(·) into ⟨P⟩ᵀ H ⟨P⟩ v with `average`, or else ⟨Pᵀ H P⟩ v."""
    rows = tangent.reshape(samples, -1).to(matrix.dtype)
    rows = (rows.mean(0, keepdim=True) if average else rows) @ matrix
    return torch.div(rows.expand(samples, -1), samples).view(tangent.shape)
