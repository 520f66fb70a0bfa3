"""Cut a graph into a chain of layers, from its output to its first trainable layer.

A layer ends at a tensor that everything before it passes through, and that has the samples apart
along its first axis. So a skip connection, or two uses of one weight, make one layer of all that
they span.
"""

from collections.abc import Iterator

from gradcost.engine.curvature.graph import kinds, probes
from gradcost.engine.curvature.graph.activations import Activation, activation_at, is_pointwise
from gradcost.engine.curvature.graph.network import Edge, Network
from gradcost.engine.curvature.graph.private import Node, kind_of, saved, shape_of
from gradcost.engine.curvature.recursion.affine import affine_at
from gradcost.engine.curvature.recursion.general import General
from gradcost.engine.curvature.recursion.layer import Layer, Setting
from gradcost.engine.curvature.recursion.parameterless import Elementwise, FixedMap, MaxPool
from gradcost.errors import CurvatureError


class NoRecursionError(CurvatureError):
    """The averaged recursion is not defined on the model, or too large. Exact blocks may do."""

    def __init__(self, cause: str, way_out: str) -> None:
        super().__init__(f"{cause} {way_out}")
        self.cause = cause


def layers_of(setting: Setting) -> Iterator[Layer]:
    """The last layer first. Reshapes leave H as it is, and are no layers."""
    network = setting.network
    if len(network.outputs) > 1:
        raise NoRecursionError(
            f"The loss reads {len(network.outputs)} outputs of the model, and the averaged "
            "recursion is for a chain, which has one.",
            "Use exact blocks.",
        )
    if node := network.complex_node():
        raise NoRecursionError(
            f"{network.title(node)}, works on complex numbers.",
            "Use exact blocks, in mode ggn or hessian.",
        )
    edge: Edge | None = network.outputs[0]
    while edge is not None:
        if kind_of(edge.node) in kinds.RESHAPES:
            edge = network.edges_behind(edge.node)[0]
        else:
            layer = _known_at(setting, edge) or _general_at(setting, edge)
            yield layer
            edge = layer.input


def _known_at(setting: Setting, output: Edge) -> Layer | None:
    network, node = setting.network, output.node
    if layer := affine_at(setting, output):
        return layer
    if kind_of(node) in kinds.MAX_POOLS and shape_of(output)[0] % setting.samples == 0:
        return MaxPool(setting, output, network.edges_behind(node)[0])
    activation = activation_at(network, node, network.operands)
    return Elementwise(setting, activation) if activation else None


def _general_at(setting: Setting, output: Edge) -> Layer:
    network = setting.network
    nodes = [node for node in network.order if network.is_behind(node, output.node)]
    inputs = list(_inputs_among(setting, output, nodes))
    if len(inputs) != 1:
        # Branches that meet here began at the data, so they are the first layer together.
        return General(setting, output, None, nodes, None)
    (input,) = inputs
    nodes = [node for node in nodes if not network.is_behind(node, input.node)]
    if all(kind_of(node) in kinds.FIXED_MAPS for node in nodes):
        return FixedMap(setting, output, input)
    spine = [node for node in nodes if network.is_behind(input.node, node)]
    shortcut = None
    if all(_is_pointwise_in(network, node, input) for node in spine):
        shortcut = Elementwise(setting, Activation(network, output, input, spine))
    return General(setting, output, input, nodes, shortcut)


def _is_pointwise_in(network: Network, node: Node, input: Edge) -> bool:
    return shape_of(Edge(node, 0)) == shape_of(input) and is_pointwise(network, node)


def _inputs_among(setting: Setting, output: Edge, nodes: list[Node]) -> Iterator[Edge]:
    """The nearest tensors at which the chain can be cut."""
    network, samples = setting.network, setting.samples
    read: dict[Node, set[Edge]] = {output.node: {output}}
    for node in (node for node in nodes if node in read):
        edge, *others = read[node]
        if node is not output.node and not others and _may_be_input(network, edge, samples):
            if probes.has_diagonal_jacobian(output, edge, samples, network.device):
                yield edge
                continue
            _refuse_mixing(setting, output, edge, nodes)
        _refuse_batch_statistics(network, node, samples)
        for behind in network.edges_behind(node):
            read.setdefault(behind.node, set()).add(behind)


def _may_be_input(network: Network, edge: Edge, samples: int) -> bool:
    shape, node = shape_of(edge), edge.node
    if not shape or shape[0] % samples or not network.is_bridge(node):
        return False
    while kind_of(node) in kinds.FIXED_MAPS:
        node = network.edges_behind(node)[0].node
    return node not in network.leaves


def _refuse_batch_statistics(network: Network, node: Node, samples: int) -> None:
    # Instance norm runs the same op on a batch of one.
    is_over_batch = kind_of(node) in kinds.BATCH_NORMS and shape_of(Edge(node, 0))[0] > 1
    if is_over_batch and samples > 1 and network.operands[node][0] and saved(node, "training"):
        raise NoRecursionError(
            f"{network.calls.maker_of(node)} normalises by the statistics of the batch, which "
            "couples the samples, so the averaged recursion is not defined through it.",
            "Put it in eval mode, with running statistics, or use exact blocks.",
        )


def _refuse_mixing(setting: Setting, output: Edge, edge: Edge, nodes: list[Node]) -> None:
    """A weight that is computed, as by weight norm, reaches all samples too. It is no data."""
    network, samples = setting.network, setting.samples
    behind = [Edge(node, 0) for node in nodes if network.is_behind(node, edge.node)]
    affine = filter(None, (affine_at(setting, end) for end in behind))
    # An embedding of positions has no axis for the samples.
    is_like_output = len(shape_of(edge)) == len(shape_of(output))
    is_data = shape_of(edge)[0] == samples and (
        any(layer.input is None for layer in affine)
        or (is_like_output and any(kind_of(end.node) == "Embedding" for end in behind))
    )
    if is_data and probes.mixes(output, edge, samples, network.device):
        raise NoRecursionError(
            f"{network.calls.maker_of(output.node)} mixes the samples, which are taken to lie "
            "along the first axis, so the averaged recursion is not defined through it.",
            "Put the batch first (batch_first=True), or use exact blocks.",
        )
