"""Rows in the host's memory, behind a device."""

import contextlib
import mmap
import weakref
from typing import Any

import numpy as np
import torch

from shardwright.errors import ShardwrightError
from shardwright.sharding.storage.backing import Records
from shardwright.sharding.storage.hash_index import Integers
from shardwright.units import format_size

HOST_MEMORY_FIX = (
    "Free some, use more hosts, or plan with less cluster.host_memory_per_rank and with "
    "cluster.disk_per_rank, which puts tables on disk."
)

_PORTABLE = 1  # cudaHostRegisterPortable: the memory counts as pinned for every device


class HostRows:
    """A `Backing`, whose rows start as zeros. Behind a CUDA device its memory is pinned."""

    def __init__(self, table: str, rows: int, record_bytes: int, device: torch.device) -> None:
        nbytes = rows * record_bytes
        try:
            pages = map_pages(nbytes)
            memory = np.frombuffer(pages, np.uint8)
            memory[:: mmap.PAGESIZE] = 0  # so that the memory is ours now, and not hours later
            if device.type == "cuda":
                self._pin(memory, torch.get_device_module(device).cudart())
        except OSError as error:
            raise ShardwrightError(
                f"cannot get {format_size(nbytes)} of host memory for table '{table}': "
                f"{error.strerror}. {HOST_MEMORY_FIX}"
            ) from None
        self._records = memory.reshape(rows, record_bytes)

    def _pin(self, memory: Records, cudart: Any) -> None:
        """Pin `memory` where it is. Torch's own allocator would round it up to a power of two."""
        status = cudart.cudaHostRegister(memory.ctypes.data, memory.nbytes, _PORTABLE)
        if int(status):
            raise OSError(0, f"CUDA cannot pin it ({cudart.cudaGetErrorString(status)})")
        # The finalizer holds `memory`, which must stay mapped for as long as it is pinned.
        unpin = weakref.finalize(self, lambda: cudart.cudaHostUnregister(memory.ctypes.data))
        unpin.atexit = False

    def read(self, rows: Integers, records: Records) -> None:
        self._records.take(rows, 0, out=records, mode="clip")  # other modes copy twice

    def write(self, rows: Integers, records: Records) -> None:
        self._records[rows] = records


def map_pages(nbytes: int) -> mmap.mmap:
    """Zeroed memory in huge pages. With 4 KiB pages, nearly each random read misses the TLB."""
    pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # a kernel built without huge pages
            pages.madvise(mmap.MADV_HUGEPAGE)
    return pages
