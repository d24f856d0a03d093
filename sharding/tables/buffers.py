"""Memory for a rank's shards: one flat buffer of each kind, so one kernel call serves them all."""

import contextlib
import mmap
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_HUGE_PAGE = 2**21


class Request(NamedTuple):
    """A matrix to be placed in the buffer named `pool`."""

    pool: str
    dtype: torch.dtype
    height: int
    width: int


class BufferView(NamedTuple):
    """A matrix, and the flat buffer that it is a view of."""

    matrix: Tensor
    buffer: Tensor

    @property
    def offset(self) -> int:
        return int(self.matrix.storage_offset())


def allocate(requests: Sequence[Request], device: torch.device) -> list[BufferView]:
    """An uninitialised matrix [height, width] for each request."""
    ends: Counter[tuple[str, torch.dtype]] = Counter()
    starts = []
    for request in requests:
        starts.append(ends[request.pool, request.dtype])
        ends[request.pool, request.dtype] += request.height * request.width
    buffers: dict[Hashable, Tensor] = {
        (pool, dtype): _flat_buffer(size, dtype, device) for (pool, dtype), size in ends.items()
    }
    views = []
    for (pool, dtype, height, width), start in zip(requests, starts, strict=True):
        buffer = buffers[pool, dtype]
        matrix = buffer[start : start + height * width].view(height, width)
        views.append(BufferView(matrix, buffer))
    return views


def _flat_buffer(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    nbytes = size * dtype.itemsize
    if device.type != "cpu" or nbytes < _HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(size, dtype=dtype, device=device)
    # Lookups are random reads, so with 4 KiB pages nearly each one misses the TLB.
    pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):  # a kernel built without huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype)
