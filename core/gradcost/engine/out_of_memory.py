"""Cap the engine's memory, and recognise the many ways in which running out is reported."""

import errno
import gc
import os
import re
import resource
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from math import inf
from pathlib import Path
from typing import TypeVar

import torch

from gradcost.system.cgroups import cgroup_rooms_bytes
from gradcost.wire import Request

T = TypeVar("T")

# The share of the memory that a check may take. The rest is for gaps and libraries.
_USABLE = 0.7
_MESSAGES = re.compile(
    r"can't allocate memory|not enough memory|out of memory|bad_alloc|Cannot allocate memory"
    r"|ALLOC_FAILED|Storage size calculation overflowed|numel: integer multiplication overflow"
)


def is_out_of_memory(error: BaseException | None) -> bool:
    if error is None:
        return False
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    if isinstance(error, OSError) and error.errno == errno.ENOMEM:
        return True
    said = isinstance(error, RuntimeError) and _MESSAGES.search(str(error))
    return bool(said) or is_out_of_memory(error.__cause__)


def requested_bytes(error: BaseException | None) -> int | None:
    """As the allocator's message gives them. CUDA's has three digits."""
    found = re.search(r"ried to allocate ([\d.]+) (bytes|[KMG]iB)", str(error))
    return found and round(float(found[1]) * 1024 ** "bKMG".index(found[2][0]))


def unless_out_of_memory(attempt: Callable[[], T]) -> T | None:
    try:
        return attempt()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        # The frames hold what the attempt had allocated.
        traceback.clear_frames(error.__traceback__)
    gc.collect()
    return None


def limit_on(device: torch.device, request: Request) -> int | None:
    host_bytes = request.host_limit_bytes if device.type == "cpu" else None
    return min(filter(None, (host_bytes, request.spec.memory_limit)), default=None)


def process_limit(device: torch.device, request: Request) -> int | None:
    """On a CPU, a job's ranks build the whole model, and micro-batches leave the heap
    full of gaps. There the spec's limit is held against each rank's measured peak instead.
    """
    is_exempt = device.type == "cpu" and request.spec.ranks
    return request.host_limit_bytes if is_exempt else limit_on(device, request)


def room_on(device: torch.device, request: Request) -> float:
    """The most bytes that the job may hold there."""
    total = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else inf
    return min(limit_on(device, request) or inf, total)


def room_to_check(device: torch.device, request: Request) -> float:
    """The bytes that a check plans to use there."""
    return _USABLE * room_on(device, request)


def can_check_now(needed_bytes: float, device: torch.device) -> bool:
    return needed_bytes <= _USABLE * free_bytes(device)


def free_bytes(device: torch.device) -> float:
    """How much more this process can allocate there now, under every limit that it can see."""
    if device.type != "cuda":
        return min(_host_rooms_bytes(), default=inf)
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device)
    within_reach = min(allowed, free + torch.cuda.memory_reserved(device))
    return within_reach - torch.cuda.memory_allocated(device)


def _host_rooms_bytes() -> Iterator[int]:
    with suppress(ValueError, OSError):
        yield os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(KeyError):
        sizes = _sizes_in("/proc/self/status") | _sizes_in("/proc/meminfo")
        for kind, used in ((resource.RLIMIT_DATA, "VmData"), (resource.RLIMIT_AS, "VmSize")):
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                yield limit - sizes[used]
        yield sizes["MemAvailable"]
    yield from cgroup_rooms_bytes()


def start_threads(count: int) -> None:
    """Before the cap, which counts their stacks. OpenMP dies if it cannot make a thread."""
    torch.set_num_threads(count)
    if count > 1:
        torch.ones(2**20)


def cap_memory(device: torch.device, limit_bytes: int | None) -> None:
    """Make an allocation past the limit fail where it is made, with the user's traceback.

    The supervisor also watches the process from outside, which covers what this cannot: other
    systems than Linux, shared memory, and CUDA, whose driver maps far more than it uses.
    """
    with suppress(OSError):
        # If the machine runs short all the same, the kernel takes this process first.
        Path("/proc/self/oom_score_adj").write_text("1000")
    if limit_bytes is None:
        return
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, limit_bytes / total), device)
    elif (used := _sizes_in("/proc/self/status").get("VmData")) is not None:
        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        if soft == resource.RLIM_INFINITY or used + limit_bytes < soft:
            resource.setrlimit(resource.RLIMIT_DATA, (used + limit_bytes, hard))


@contextmanager
def memory_capped(device: torch.device, limit_bytes: int | None) -> Iterator[None]:
    """Afterwards the host's cap is as it was."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    try:
        cap_memory(device, limit_bytes)
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def _sizes_in(file: str) -> dict[str, int]:
    """Empty where the system has no such file."""
    try:
        text = Path(file).read_text()
    except OSError:
        return {}
    return {name: int(kb) * 1024 for name, kb in re.findall(r"(\w+):\s*(\d+) kB", text)}
