"""The three ways in which memory grows from step to step, as every report names them."""

from typing import NamedTuple

from gradcost.profile import Memory, Profile, Site


class Growth(NamedTuple):
    # Its section's id on a page.
    key: str
    # Above its table, in a terminal and on a page.
    heading: str
    title: str
    # What follows "4 B a step".
    place: str
    bytes_per_step: int
    sites: list[Site]


def growths(memory: Memory) -> list[Growth]:
    """Those that it has."""
    kinds = (
        Growth(
            "leak", "Leaked by", "What leaks", "", memory.leak_bytes_per_step, memory.leak_sites
        ),
        Growth(
            "garbage",
            "Left in cycles by",
            "What is left in reference cycles",
            "in reference cycles, which only Python's collector frees",
            memory.garbage_bytes_per_step or 0,
            memory.garbage_sites or [],
        ),
        Growth(
            "host-leak",
            "Leaked on the host by",
            "What leaks on the host",
            "on the host, outside torch's allocator",
            memory.host_leak_bytes_per_step or 0,
            memory.host_leak_sites or [],
        ),
    )
    return [kind for kind in kinds if kind.bytes_per_step or kind.sites]


def grown_bytes(memory: Memory) -> int:
    """In a step, of all three kinds."""
    return sum(growth.bytes_per_step for growth in growths(memory))


def grows_elsewhere(profile: Profile) -> str:
    """The top level is one rank's, and often only rank 0 keeps what it logs."""
    ranks = [str(rank.rank) for rank in profile.ranks or () if grown_bytes(rank.memory)]
    if not ranks or grown_bytes(profile.memory):
        return ""
    return f"rank {ranks[0]}" + f" and {len(ranks) - 1} more" * (len(ranks) > 1)
