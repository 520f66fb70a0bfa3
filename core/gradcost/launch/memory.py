"""How much host memory a job may take, and how much it has taken."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

# The rest is left to the worker and to the machine's other users.
_SHARE_OF_FREE = 0.8

_CGROUPS = Path("/sys/fs/cgroup")


def default_limit_bytes() -> int:
    return int(_SHARE_OF_FREE * min(psutil.virtual_memory().available, *_cgroup_room(), 2**62))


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


def _cgroup_room() -> Iterator[int]:
    """A container's limit does not show in the machine's free memory."""
    layouts = [(_CGROUPS / "memory", "memory.limit_in_bytes", "total_rss")]
    with suppress(OSError):
        own = Path(Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip())
        layouts += [(_CGROUPS / folder, "memory.max", "anon") for folder in (own, *own.parents)]
    for folder, limit_file, used_key in layouts:
        with suppress(OSError, ValueError, KeyError):
            stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            yield max(0, int((folder / limit_file).read_text()) - int(stats[used_key]))
