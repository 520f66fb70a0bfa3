"""The exact blocks, as operators on the graph of the whole network."""

from collections.abc import Iterator
from functools import partial

from torch import Tensor

from gradcost.engine.curvature.blocks.base import Block, Subject
from gradcost.engine.curvature.blocks.operator import Operator
from gradcost.engine.curvature.evaluation import Evaluation
from gradcost.engine.curvature.graph.network import Edge
from gradcost.engine.curvature.graph.region import Region
from gradcost.spec.strategies import Mode


class Exact:
    def __init__(self, evaluation: Evaluation, mode: Mode) -> None:
        self._evaluation, self._mode = evaluation, mode

    def edges(self) -> list[Edge]:
        return []

    def blocks(self, gradients: dict[Edge, Tensor]) -> Iterator[Block]:
        evaluation = self._evaluation
        network, hessian = evaluation.network, evaluation.hessian
        leaves = {name: Edge(node, 0) for node, name in network.leaves.items()}
        arriving = evaluation.output_gradients()
        region = Region(network, network.order, arriving, list(leaves.values()), self._mode)
        for name, leaf in leaves.items():
            times = partial(region.product, leaf, weigh=hessian.multiply if hessian else None)
            yield Operator(Subject.of(name, network.parameters[name]), times, region.tensors)
