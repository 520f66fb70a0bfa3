"""The order in which recompute runs its ops.

It is the forward order, except that an op waits for its first consumer wherever that holds fewer
bytes: a dropout mask or a side branch is made when it is needed, and not when it first was.
"""

from gradcost.engine.techniques.checkpoint.planner.graph import Graph


def rank_nodes(graph: Graph) -> None:
    nodes, sizes = graph.nodes, graph.sizes
    # By value, the ranks of its first and its last consumer. Later nodes are ranked first.
    first: dict[int, int] = {}
    last: dict[int, int] = {}
    for index in reversed(range(len(nodes))):
        node = nodes[index]
        needed = min((first[value] for value in node.outputs if value in first), default=index)
        held_longer = sum(sizes[v] for v in node.inputs if last.get(v, index) < needed)
        made = sum(sizes[value] for value in node.outputs)
        # An op in place holds the same bytes either way, and the op that made them may then wait.
        waits = held_longer < made or (held_longer == made and bool(node.replaces))
        node.rank = needed if waits else index
        for value in node.inputs:
            first[value] = min(first.get(value, node.rank), node.rank)
            last[value] = max(last.get(value, node.rank), node.rank)
