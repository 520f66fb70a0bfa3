"""The memory and the cores that a container's limits leave."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")


def cgroup_rooms_bytes() -> Iterator[int]:
    """A container's limit does not show in the machine's free memory."""
    layouts = [(_CGROUPS / "memory", "memory.limit_in_bytes", "total_rss")]
    layouts += [(folder, "memory.max", "anon") for folder in _own_folders()]
    for folder, limit_file, used_key in layouts:
        with suppress(OSError, ValueError, KeyError):
            stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            yield max(0, int((folder / limit_file).read_text()) - int(stats[used_key]))


def usable_cores() -> int:
    """A container's quota does not show in the machine's count."""
    is_pinned = hasattr(os, "sched_getaffinity")
    counts = [len(os.sched_getaffinity(0)) if is_pinned else os.cpu_count() or 1]
    quotas = [[folder / "cpu.max"] for folder in _own_folders()]
    quotas.append([_CGROUPS / "cpu" / f"cpu.cfs_{name}_us" for name in ("quota", "period")])
    for files in quotas:
        with suppress(OSError, ValueError):
            quota, period = (int(word) for file in files for word in file.read_text().split())
            counts += [max(1, round(quota / period))] if quota > 0 else []
    return min(counts)


def _own_folders() -> list[Path]:
    try:
        own = Path(Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip())
    except OSError:
        return []
    return [_CGROUPS / folder for folder in (own, *own.parents)]
