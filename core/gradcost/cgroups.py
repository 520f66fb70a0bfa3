"""The memory that a container's limits leave."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")


def cgroup_rooms_bytes() -> Iterator[int]:
    """A container's limit does not show in the machine's free memory."""
    layouts = [(_CGROUPS / "memory", "memory.limit_in_bytes", "total_rss")]
    with suppress(OSError):
        own = Path(Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip())
        layouts += [(_CGROUPS / folder, "memory.max", "anon") for folder in (own, *own.parents)]
    for folder, limit_file, used_key in layouts:
        with suppress(OSError, ValueError, KeyError):
            stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            yield max(0, int((folder / limit_file).read_text()) - int(stats[used_key]))
