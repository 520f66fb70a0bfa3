"""Lay a step out along the forward order, so that any graph can be cut like a chain.

Position p lies just before node p. A value *crosses* p if it is made before p and needed at p or
later, so the values that cross p are a checkpoint from which all the rest can be recomputed. Each
backward node lies at the position just after the last value that it needs.
"""

from itertools import accumulate

from gradcost.engine.techniques.checkpoint.planner.graph import Graph, Happening


class Layout:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        nodes = graph.nodes
        # One past the last position, at which the forward pass itself runs.
        self.end = len(nodes) + 1
        self.droppable = [False] * len(graph.sizes)
        for node in nodes:
            kept = node.is_pinned or not all(self.droppable[v] for v in node.replaces.values())
            for value in node.outputs:
                self.droppable[value] = not kept
        self.event_positions = self._event_positions()
        # By value: the last position that needs it, and the first at which backward holds it.
        self.last_use = [0] * len(graph.sizes)
        self.first_save: dict[int, int] = {}
        # By position: the most bytes beside droppable values while backward is there, and their
        # level when backward first needs something that is made before it.
        self.base_bytes = [0] * self.end
        self.floor_bytes = [0] * (self.end + 1)
        self._follow_backward()
        # By node: whether recompute can ever need it.
        self.needed = [False] * len(nodes)
        self._follow_inputs()
        self.seconds_before = [
            0.0,
            *accumulate(n.seconds * used for n, used in zip(nodes, self.needed, strict=True)),
        ]
        self.seconds_before.append(self.seconds_before[-1])
        self.crossing = list(filter(self.crosses, range(len(graph.sizes))))
        self.last_used_at: list[list[int]] = [[] for _ in range(self.end)]
        for value in self.crossing:
            self.last_used_at[self.last_use[value]].append(value)

    def crosses(self, value: int) -> bool:
        return self.droppable[value] and self.last_use[value] > 0

    def work_bytes(self, position: int) -> int:
        runs = position < len(self.needed) and self.needed[position]
        return self.graph.nodes[position].work_bytes if runs else 0

    def crossing_bytes(self, values: list[int]) -> list[int]:
        """By position, the bytes of those of the values that cross it."""
        changes = [0] * (self.end + 1)
        for value in values:
            changes[self.graph.makers[value] + 1] += self.graph.sizes[value]
            changes[self.last_use[value] + 1] -= self.graph.sizes[value]
        return list(accumulate(changes))

    def _event_positions(self) -> list[int]:
        """For each backward event. They never rise, and one node's unpacks share theirs."""
        graph = self.graph
        positions, position, run = [], 0, 0
        for event in reversed(graph.backward):
            run = run + 1 if event.happening is Happening.UNPACK else 0
            if run and self.droppable[value := graph.saves[event.subject]]:
                position = max(position, graph.makers[value] + 1)
            positions.append(position)
            positions[len(positions) - run :] = [position] * run
        return positions[::-1]

    def _follow_backward(self) -> None:
        graph = self.graph
        fixed = {value for value in graph.saves if not self.droppable[value]}
        fixed_bytes = sum(graph.sizes[value] for value in fixed)
        holders = dict.fromkeys(fixed, 0)
        for value in graph.saves:
            if value in fixed:
                holders[value] += 1
        above = self.end
        for event, position in zip(graph.backward, self.event_positions, strict=True):
            value = graph.saves[event.subject] if event.happening > Happening.LET_GO else -1
            if event.happening is Happening.RELEASE and value in fixed:
                holders[value] -= 1
                fixed_bytes -= 0 if holders[value] else graph.sizes[value]
            elif event.happening is Happening.UNPACK and value not in fixed:
                self.last_use[value] = max(self.last_use[value], position)
                self.first_save[value] = position
                level = event.level_bytes + fixed_bytes
                self.floor_bytes[position + 1 : above + 1] = [level] * (above - position)
                above = position
            top = event.top_bytes + fixed_bytes
            self.base_bytes[position] = max(self.base_bytes[position], top)
        self.floor_bytes[self.end] = graph.forward[-1].level_bytes if graph.forward else 0

    def _follow_inputs(self) -> None:
        for index, node in reversed(list(enumerate(self.graph.nodes))):
            if any(map(self.crosses, node.outputs)):
                self.needed[index] = True
                for value in node.inputs:
                    self.last_use[value] = max(self.last_use[value], index)
