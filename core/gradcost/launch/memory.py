"""How much host memory a job may take, and how much it has taken."""

from contextlib import suppress

import psutil

from gradcost.system.cgroups import cgroup_rooms_bytes

# The rest is left to the worker and to the machine's other users.
_SHARE_OF_FREE = 0.8


def default_limit_bytes() -> int:
    return int(
        _SHARE_OF_FREE * min(psutil.virtual_memory().available, *cgroup_rooms_bytes(), 2**62)
    )


def total_bytes() -> int:
    return int(min(psutil.virtual_memory().total, *cgroup_rooms_bytes(), 2**62))


def resident_bytes(pid: int) -> int:
    """Of a process and its descendants. Pages that they share are counted once."""
    total = 0
    with suppress(psutil.Error):
        engine = psutil.Process(pid)
        total = engine.memory_info().rss
        for child in engine.children(recursive=True):
            with suppress(psutil.Error):
                total += child.memory_full_info().uss
    return int(total)
