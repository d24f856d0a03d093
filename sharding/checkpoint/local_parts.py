"""The parts of a tensor that this rank writes, each cut into chunks."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwright.sharding.blocks import row_blocks
from shardwright.sharding.tables.table import Matrix
from shardwright.sharding.weights.dtensors import is_dtensor, is_first_copy, local
from shardwright.sharding.weights.stock_checkpoint import BLOCK_VALUES, Start
from shardwright.sharding.weights.tensor import ShardedTensor


@dataclass(frozen=True)
class LazyChunk:
    """Rows that are fetched when their turn comes. A load reads and checks a chunk as a whole."""

    fetch: Callable[[], Tensor]
    metadata: dict[str, Any] = field(default_factory=dict)  # for its entry in the manifest


@dataclass(frozen=True)
class Part:
    """A rectangle of a tensor, such as a shard. Its chunks run from top to bottom."""

    start: Start
    shape: tuple[int, ...]
    chunks: list[LazyChunk]


@dataclass(frozen=True)
class LocalParts:
    """A whole tensor's shape and dtype, and the parts of it that this rank writes."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    parts: list[Part]
    metadata: dict[str, Any] = field(default_factory=dict)  # for its entry in the manifest


def to_write(tensor: Tensor, *, first_rank: bool, copy: bool) -> LocalParts:
    """What this rank writes: CPU copies if `copy`, else the values as they are when written."""
    parts = [
        Part(start, tuple(values.shape), _chunks_of(values, copy=copy))
        for start, values in _values_to_write(tensor, first_rank=first_rank)
    ]
    return LocalParts(tuple(tensor.shape), tensor.dtype, parts)


def _chunks_of(values: Matrix, *, copy: bool) -> list[LazyChunk]:
    if not values.shape or 0 in values.shape:  # a scalar or an empty tensor has no rows to cut
        assert isinstance(values, Tensor)
        return [_copied(values)]
    blocks = row_blocks(values.shape[0], math.prod(values.shape[1:]), BLOCK_VALUES)
    if copy:
        return [_copied(values[rows]) for rows in blocks]
    return [LazyChunk(partial(values.__getitem__, rows)) for rows in blocks]


def _copied(values: Tensor) -> LazyChunk:
    copy = values.detach().to("cpu", copy=True)
    return LazyChunk(lambda: copy)


def _values_to_write(tensor: Tensor, *, first_rank: bool) -> list[tuple[Start, Matrix]]:
    """Each local part's start in the whole, and its values. Of several copies, one is written."""
    if isinstance(tensor, ShardedTensor):
        return [*tensor.shards_to_save()]
    if is_dtensor(tensor) and tensor.numel():
        return [*dense_part(tensor)] if is_first_copy(tensor) else []
    return [((0,) * tensor.dim(), local(tensor).detach())] if first_rank else []


def dense_part(tensor: Tensor) -> Iterator[tuple[Start, Tensor]]:
    """Where this rank's part of a DTensor or plain tensor starts, and its values, if it has any."""
    part = local(tensor).detach()
    if not part.numel():
        return
    if is_dtensor(tensor):
        (chunk,) = tensor.__create_chunk_list__()
        yield tuple(chunk.offsets), part
    else:
        yield (0,) * tensor.dim(), part
