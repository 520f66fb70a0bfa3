"""The exact blocks, as operators on the graph of the whole network."""

from collections.abc import Iterator
from functools import partial

from gradcost.engine.curvature.blocks.base import Block, Subject
from gradcost.engine.curvature.blocks.operator import Operator
from gradcost.engine.curvature.evaluation import Evaluation
from gradcost.engine.curvature.graph.network import Edge
from gradcost.engine.curvature.graph.region import Region
from gradcost.spec.techniques.curvature import Mode


def exact_blocks(evaluation: Evaluation, mode: Mode) -> Iterator[Block]:
    network, hessian = evaluation.network, evaluation.hessian
    leaves = {name: Edge(node, 0) for node, name in network.leaves.items()}
    arriving = evaluation.output_gradients()
    region = Region(network, network.order, arriving, list(leaves.values()), mode)
    for name, leaf in leaves.items():
        times = partial(region.product, leaf, weigh=hessian.multiply if hessian else None)
        yield Operator(Subject.of(name, network.parameters[name]), times, region.tensors)
