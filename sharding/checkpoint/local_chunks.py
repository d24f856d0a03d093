"""The chunks of a tensor that this rank writes or reads, as the checkpointer takes them."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.tensor import DTensor

from shardwright.sharding import torch_private
from shardwright.sharding.blocks import row_blocks
from shardwright.sharding.tables.table import Matrix
from shardwright.sharding.weights.dtensors import is_dtensor, is_first_copy, local
from shardwright.sharding.weights.tensor import ShardedTensor

BLOCK_VALUES = 2**20


class LazyChunk(NamedTuple):
    """Values that are fetched when their turn comes to be written."""

    shape: torch.Size
    fetch: Callable[[], Tensor]


# Where a chunk starts in the whole, and its values.
PlacedChunk = tuple[tuple[int, ...], Tensor | LazyChunk]


class LocalChunks(Tensor):
    """A tensor without storage, of the whole's shape, that lists this rank's chunks of it."""

    chunks: list[PlacedChunk]

    def __new__(cls, like: Tensor, chunks: list[PlacedChunk]) -> Self:
        self = torch_private.wrapper_tensor(cls, like.shape, like.dtype, like.device)
        self.chunks = chunks
        return self

    def __init__(self, like: Tensor, chunks: list[PlacedChunk]) -> None:
        pass

    @classmethod
    def __torch_dispatch__(cls, func: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        raise NotImplementedError(func)

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        return [
            ChunkStorageMetadata(torch.Size(start), chunk.shape) for start, chunk in self.chunks
        ]

    def __create_write_items__(self, fqn: str, value: object) -> list[WriteItem]:
        return [
            WriteItem(
                MetadataIndex(fqn, chunk.offsets, index),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, TensorProperties(self.dtype), self.shape),
            )
            for index, chunk in enumerate(self.__create_chunk_list__())
        ]

    def __get_tensor_shard__(self, index: MetadataIndex) -> Tensor:
        assert index.index is not None  # not by offset: shards of a stripe share a row's state
        chunk = self.chunks[index.index][1]
        return chunk.fetch() if isinstance(chunk, LazyChunk) else chunk


def to_read(tensor: Tensor) -> LocalChunks:
    """The chunks of `tensor` that this rank holds, as views for the checkpointer to fill."""
    if is_dtensor(tensor):
        return LocalChunks(tensor, [*_dtensor_part(tensor)])
    if not isinstance(tensor, ShardedTensor):
        return LocalChunks(tensor, [((0,) * tensor.dim(), tensor.detach())])
    chunks: list[PlacedChunk] = [
        ((shard_plan.rows[0], tensor.columns_of(shard_plan).start), matrix[:])
        for shard_plan, matrix in tensor.local_shards.items()
    ]
    return LocalChunks(tensor, chunks)


def to_write(tensor: Tensor, *, first_rank: bool, copy: bool) -> LocalChunks:
    """The chunks that this rank writes: CPU copies if `copy`, else fetched when they are written.

    Chunks are blocks of rows, which bounds the memory of a later read.
    """
    chunks: list[PlacedChunk] = []
    for start, values in _values_to_write(tensor, first_rank=first_rank):
        if isinstance(values, Tensor) and (values.dim() == 0 or values.numel() == 0):
            chunks.append((start, values.to("cpu", copy=True)))
            continue
        for rows in row_blocks(values.shape[0], math.prod(values.shape[1:]), BLOCK_VALUES):
            block: Tensor | LazyChunk
            if copy:
                block = values[rows].to("cpu", copy=True)
            else:
                shape = torch.Size([rows.stop - rows.start, *values.shape[1:]])
                block = LazyChunk(shape, partial(values.__getitem__, rows))
            chunks.append(((start[0] + rows.start, *start[1:]), block))
    return LocalChunks(tensor, chunks)


def _values_to_write(tensor: Tensor, *, first_rank: bool) -> list[tuple[tuple[int, ...], Matrix]]:
    """Each local shard's start in the whole, and its values. Of several copies, one is written."""
    if is_dtensor(tensor) and tensor.numel():
        return [*_dtensor_part(tensor)] if is_first_copy(tensor) else []
    if not isinstance(tensor, ShardedTensor):
        return [((0,) * tensor.dim(), local(tensor).detach())] if first_rank else []
    rowwise_state = tensor.shape[1] != tensor.table.dim
    shards: list[tuple[tuple[int, ...], Matrix]] = []
    for shard_plan, matrix in tensor.local_shards.items():
        duplicate = rowwise_state and shard_plan.columns[0] > 0  # the stripe's first shard has it
        if tensor.table.counted_here and not duplicate:
            shards.append(((shard_plan.rows[0], tensor.columns_of(shard_plan).start), matrix))
    return shards


def _dtensor_part(tensor: DTensor) -> Iterator[tuple[tuple[int, ...], Tensor]]:
    """Where this rank's part starts in the whole, and its values, unless it has none."""
    part = local(tensor).detach()
    if part.numel():
        (chunk,) = tensor.__create_chunk_list__()
        yield tuple(chunk.offsets), part
