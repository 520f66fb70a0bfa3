"""One link of the chain, and what the recursion asks of it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from gradcost.engine.curvature.blocks.base import Block, Subject
from gradcost.engine.curvature.blocks.span import Span
from gradcost.engine.curvature.graph.network import Edge, Network
from gradcost.engine.curvature.graph.private import shape_of
from gradcost.engine.curvature.recursion.hessians import Hessian, Jacobian
from gradcost.spec.techniques.curvature import Curvature

# Up to so many outputs, H is quickest as a matrix.
MOST_DENSE = 1024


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
    # Whether its blocks are H itself, or have it for a factor.
    needs_matrix = False
    # The largest matrix, and the factor of the most rows, that are cheap to pull through it.
    most_dense = MOST_DENSE
    most_rank = 128

    def __init__(self, setting: Setting, output: Edge, input: Edge | None) -> None:
        self.setting, self.output, self.input = setting, output, input
        self.outputs, self.inputs = setting.features(output), setting.features(input)
        self.call = setting.network.calls.maker_of(output.node)

    def take(self, gradient: Tensor) -> None:
        self.gradient = gradient

    @property
    def is_curved(self) -> bool:
        """Whether it may add curvature of its own to H."""
        return False

    def blocks(self, hessian: Hessian) -> Iterator[Block]:
        return iter(())

    def output_factor(self, matrix: Tensor) -> Tensor | None:
        return None

    def span(self, hessian: Hessian) -> Span | None:
        return None

    @abstractmethod
    def pull(self, matrix: Tensor) -> Tensor:
        """H at the input. A layer without blocks may write over the one that it is given."""

    @abstractmethod
    def jacobian(self, dtype: torch.dtype) -> Jacobian:
        """For an H that is no matrix."""

    def working_entries(self) -> int:
        """What `pull` allocates."""
        return self.inputs * (self.outputs + self.inputs)

    def kept_entries(self) -> int:
        """What the blocks keep."""
        return 0
