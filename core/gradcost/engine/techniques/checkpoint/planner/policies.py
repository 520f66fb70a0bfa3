"""The classic rules for what to keep. Each recomputes a value at most once."""

from collections import defaultdict
from collections.abc import Sequence
from fnmatch import fnmatchcase

from gradcost.engine.ops.flops import PRODUCTS
from gradcost.engine.techniques.checkpoint.planner.graph import Graph
from gradcost.engine.techniques.checkpoint.planner.layout import Layout
from gradcost.engine.techniques.checkpoint.planner.segments import Segments
from gradcost.engine.techniques.checkpoint.planner.simulate import KEEP, ONCE, Outcome, simulate
from gradcost.errors import SpecError
from gradcost.spec.names import advice


def memory(layout: Layout) -> Outcome:
    return Segments(layout).lowest()


def tarjan(layout: Layout) -> Outcome:
    """As `memory`, but it cuts only where articulation points carry the whole gradient."""
    graph = layout.graph
    points = articulation_points(graph)
    others = [v for v in layout.crossing if graph.nodes[graph.makers[v]].is_active]
    other_bytes = layout.crossing_bytes([value for value in others if value not in points])
    cuts = {graph.makers[value] + 1 for value in points}
    return Segments(layout, {cut for cut in cuts if not other_bytes[cut]}).lowest()


def speed(layout: Layout) -> Outcome:
    return simulate(layout, [KEEP if n.family in PRODUCTS else ONCE for n in layout.graph.nodes])


def collection(layout: Layout, paths: Sequence[str]) -> Outcome:
    graph = layout.graph
    kept = {graph.makers[value] for path in paths for value in graph.returns.get(path, ())}
    return simulate(layout, [KEEP if i in kept else ONCE for i in range(len(graph.nodes))])


def modules_named(patterns: Sequence[str], paths: Sequence[str]) -> dict[str, list[str]]:
    """The paths that each pattern matches. A `*` does not reach across a dot."""
    found = {}
    for pattern in patterns:
        parts = pattern.split(".")
        found[pattern] = [
            path
            for path in paths
            if path == pattern
            or (
                (path and path.count(".") + 1 == len(parts))
                and all(map(fnmatchcase, path.split("."), parts))
            )
        ]
        if not found[pattern]:
            names = [path for path in paths if path]
            raise SpecError(f"keep: the model has no module {pattern!r}. {advice(pattern, names)}")
    return found


def articulation_points(graph: Graph) -> set[int]:
    """The values whose removal splits the graph of gradients, by Tarjan's low links (1972)."""
    # Value v is the vertex v, and node n the vertex ~n.
    edges: dict[int, list[int]] = defaultdict(list)
    for index, node in enumerate(graph.nodes):
        for value in node.inputs + node.outputs if node.is_active else ():
            if graph.nodes[graph.makers[value]].is_active:
                edges[value].append(~index)
                edges[~index].append(value)
    depths: dict[int, int] = {}
    lows: dict[int, int] = {}
    points = set()
    # A search starts at a node, so that the rule for a root is never needed for a value.
    for root in (vertex for vertex in edges if vertex < 0 and vertex not in depths):
        depths[root] = lows[root] = 0
        path = [(root, iter(edges[root]))]
        while path:
            vertex, neighbours = path[-1]
            other = next(neighbours, None)
            if other is None:
                path.pop()
                if path:
                    parent = path[-1][0]
                    lows[parent] = min(lows[parent], lows[vertex])
                    if parent >= 0 and lows[vertex] >= depths[parent]:
                        points.add(parent)
            elif other in depths:
                lows[vertex] = min(lows[vertex], depths[other])
            else:
                depths[other] = lows[other] = len(path)
                path.append((other, iter(edges[other])))
    return points
