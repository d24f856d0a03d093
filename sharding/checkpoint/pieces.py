"""The parts of a tensor that this rank writes or reads, in the form that the checkpointer takes."""

import math
from collections.abc import Callable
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

from shardwright.sharding import torch_private
from shardwright.sharding.blocks import row_blocks
from shardwright.sharding.tables.table import Matrix
from shardwright.sharding.weights.tensor import ShardedTensor

BLOCK_VALUES = 2**20


class LazyChunk(NamedTuple):
    """Values that are fetched when their turn comes to be written."""

    shape: torch.Size
    fetch: Callable[[], Tensor]


Part = tuple[tuple[int, ...], Tensor | LazyChunk]  # where it starts in the whole, and its values


class Pieces(Tensor):
    parts: list[Part]

    def __new__(cls, like: Tensor, parts: list[Part]) -> Self:
        self = torch_private.wrapper_tensor(cls, like.shape, like.dtype, like.device)
        self.parts = parts
        return self

    def __init__(self, like: Tensor, parts: list[Part]) -> None:
        pass

    @classmethod
    def __torch_dispatch__(cls, func: Any, *rest: Any, **options: Any) -> Any:  # type: ignore[override]
        raise NotImplementedError(func)

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        return [ChunkStorageMetadata(torch.Size(start), part.shape) for start, part in self.parts]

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
        part = self.parts[index.index][1]
        return part.fetch() if isinstance(part, LazyChunk) else part


def to_read(tensor: Tensor) -> Pieces:
    if not isinstance(tensor, ShardedTensor):
        return Pieces(tensor, [((0,) * tensor.dim(), tensor.detach())])
    parts = tensor.pieces.items()
    return Pieces(
        tensor, [((at.rows[0], tensor.columns_of(at).start), part[:]) for at, part in parts]
    )


def to_write(tensor: Tensor, *, first_rank: bool, copy: bool) -> Pieces:
    """What several ranks hold, one writes. Blocks of rows bound the memory of a later read."""
    own: list[tuple[tuple[int, ...], Matrix]] = []
    if isinstance(tensor, ShardedTensor):
        by_row = tensor.shape[1] != tensor.table.dim
        for place, piece in tensor.pieces.items():
            if tensor.table.counted_here and not (by_row and place.columns[0]):
                own.append(((place.rows[0], tensor.columns_of(place).start), piece))
    elif first_rank:
        own.append(((0,) * tensor.dim(), tensor.detach()))
    blocks: list[Part] = []
    for start, part in own:
        if isinstance(part, Tensor) and not (part.dim() and part.numel()):
            blocks.append((start, part.clone()))
            continue
        for rows in row_blocks(part.shape[0], math.prod(part.shape[1:]), BLOCK_VALUES):
            shape = torch.Size([rows.stop - rows.start, *part.shape[1:]])
            block = (
                part[rows].to("cpu", copy=True)
                if copy
                else LazyChunk(shape, partial(part.__getitem__, rows))
            )
            blocks.append(((start[0] + rows.start, *start[1:]), block))
    return Pieces(tensor, blocks)
