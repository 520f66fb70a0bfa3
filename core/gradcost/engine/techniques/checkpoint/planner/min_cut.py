"""The cheapest cut of a small network, by augmenting along shortest paths (Edmonds and Karp)."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from itertools import pairwise

SOURCE, SINK = "source", "sink"
# From a vertex, to a vertex, with a capacity. That is a whole number, or infinite.
Arc = tuple[Hashable, Hashable, float]


def source_side(arcs: Iterable[Arc]) -> set[Hashable]:
    """Of all cheapest cuts, the one with the fewest vertices on this side."""
    room: defaultdict[Hashable, defaultdict[Hashable, float]] = defaultdict(
        lambda: defaultdict(int)
    )
    for start, end, capacity in arcs:
        room[start][end] += capacity
    while True:
        reached: dict[Hashable, Hashable] = {SOURCE: None}
        for vertex in (queue := [*reached]):
            for other, left in room[vertex].items():
                if left > 0 and other not in reached:
                    reached[other] = vertex
                    queue.append(other)
            if SINK in reached:
                break
        else:
            return set(reached)
        path: list[Hashable] = [SINK]
        while path[-1] != SOURCE:
            path.append(reached[path[-1]])
        flow = min(room[start][end] for end, start in pairwise(path))
        for end, start in pairwise(path):
            room[start][end] -= flow
            room[end][start] += flow
