"""One step as the planner sees it: ops, the values between them, and what happens when."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

# Putting the tape on for a module and taking it off again costs as much as following so many ops.
MODULE_TOLLS = 4


class Happening(IntEnum):
    # The subject is a node.
    RUN = 0
    # The subject is a value: the model's code has let go of it.
    LET_GO = 1
    # The subject is a save: a backward node asks for it, or is done with it.
    UNPACK = 2
    RELEASE = 3


class Event(NamedTuple):
    happening: Happening
    subject: int
    # The bytes that no plan changes, gradients above all: now, and at most before the next event.
    level_bytes: int
    top_bytes: int


@dataclass(slots=True)
class Node:
    """One op of the forward pass. Parameters, inputs and views are in none of its lists."""

    module: str
    op: str
    family: str
    # What running it again costs.
    seconds: float = 0.0
    inputs: list[int] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    # Outputs that are always kept.
    side_outputs: list[int] = field(default_factory=list)
    # For each output that is written in place, the input that it replaces.
    replaces: dict[int, int] = field(default_factory=dict)
    # The most that it allocates at once, its outputs included.
    work_bytes: int = 0
    # What its recipe holds in place of running it again.
    packed_bytes: int = 0
    # Whether a gradient flows through it.
    is_active: bool = False
    # Whether it reads a tensor that a module holds, other than a parameter.
    reads_buffer: bool = False
    # It must not run again, or nothing would be gained.
    is_pinned: bool = False
    # Recompute runs nodes by rank, and then by index.
    rank: int = 0


@dataclass
class Graph:
    nodes: list[Node] = field(default_factory=list)
    # By value: its bytes, and the node that makes it.
    sizes: list[int] = field(default_factory=list)
    makers: list[int] = field(default_factory=list)
    # By save: the value that autograd saved.
    saves: list[int] = field(default_factory=list)
    # By save: the module that was running.
    savers: list[str] = field(default_factory=list)
    forward: list[Event] = field(default_factory=list)
    backward: list[Event] = field(default_factory=list)
    # The bytes that no plan changes, at most before the first event.
    opening_bytes: int = 0
    forward_seconds: float = 0.0
    # What each op of a module costs once any of them is dropped, since the tape then follows all.
    toll_seconds: float = 0.0
    # The values that each module returned.
    returns: dict[str, list[int]] = field(default_factory=dict)
    # Why some values cannot be dropped, in words.
    obstacles: set[str] = field(default_factory=set)

    def outline(self) -> object:
        """Equal for two passes that ran the same ops on the same sizes."""
        return [(node.module, node.op, node.inputs) for node in self.nodes], self.sizes, self.saves


def rank_nodes(graph: Graph) -> None:
    """Set the order in which recompute runs its ops.

    It is the forward order, except that an op waits for its first consumer wherever that holds
    fewer bytes: a dropout mask or a side branch is made when it is needed, and not when it first
    was.
    """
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
