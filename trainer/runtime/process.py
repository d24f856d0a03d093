"""How this process's memory is allocated, and the most that it has held."""

import contextlib
import ctypes
import re
import resource
import sys
from pathlib import Path

from shardwright.planner.cost.heap import MAPPED_FROM

# Parameters of mallopt, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def keep_freed_memory() -> None:
    """Have glibc reuse a step's large buffers, where it would unmap them and fault them in anew."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt is not None:
        mallopt(_M_MMAP_THRESHOLD, MAPPED_FROM)
        mallopt(_M_TRIM_THRESHOLD, 2**30)


def return_freed_memory() -> None:
    """Have glibc unmap all but small buffers once they are freed, at the cost of page faults.

    FSDP2 allocates whole layers several times a step. On the heap, the holes that they leave
    can take more memory than sharding saves.
    """
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt is not None:
        mallopt(_M_MMAP_THRESHOLD, 2**18)


def forget_peak_rss() -> None:
    """Give freed memory back, and have `peak_rss_bytes` start anew. Only Linux can."""
    malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if malloc_trim is not None:
        malloc_trim(0)
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def peak_rss_bytes() -> int:
    status = Path("/proc/self/status")
    # Preferred to getrusage, whose figure starts from that of the parent process.
    if status.exists():
        match = re.search(r"VmHWM:\s*(\d+) kB", status.read_text())
        if match:
            return int(match[1]) * 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
