"""Keep untouched memory free of charge."""

import ctypes
import os
import platform
import resource
import sys
from pathlib import Path

_PR_SET_THP_DISABLE = 41
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_USUAL_MMAP_MAX = 65536
_WIDEST_BYTES = 8 * 2**40


def use_small_pages() -> None:
    """The allocator writes a header beside each block, which could bring in a page of 2 MB."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_THP_DISABLE, 1, 0, 0, 0)


def widen_heap() -> None:
    """Linux refuses one block that is larger than the machine's memory, but not many smaller ones.

    So the heap is grown in steps and then emptied, after which it can serve a block of any size.
    The process can then no longer fork. It is too late once an allocation has failed, because
    glibc has then moved the thread to another heap.
    """
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    policy = Path("/proc/sys/vm/overcommit_memory")
    is_needed = (
        platform.libc_ver()[0] == "glibc" and policy.exists() and policy.read_text() == "0\n"
    )
    if not is_needed or set(limits) != {resource.RLIM_INFINITY}:
        return
    libc = ctypes.CDLL(None)
    libc.malloc.restype, libc.malloc.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
    libc.free.argtypes = [ctypes.c_void_p]
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    step = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    blocks = (ctypes.c_void_p * (_WIDEST_BYTES // step))()
    for index in range(len(blocks)):
        blocks[index] = libc.malloc(step)
    for block in blocks:
        libc.free(block)
    # Other threads then map their large blocks as usual, and give them back.
    libc.mallopt(_M_MMAP_MAX, _USUAL_MMAP_MAX)
