"""Memory for a rank's shards: one flat buffer of each kind, so one kernel call serves them all."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardwright.sharding.storage.host_memory import map_pages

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
    if device.type != "cpu" or nbytes < _HUGE_PAGE:
        return torch.empty(size, dtype=dtype, device=device)
    return torch.frombuffer(map_pages(nbytes), dtype=dtype)
