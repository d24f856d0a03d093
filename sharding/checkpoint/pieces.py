"""The parts of a tensor that this rank writes or reads, in the form that the checkpointer takes."""

from typing import Any, Self

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

from shardwright.sharding import private
from shardwright.sharding.tensor import ShardedTensor, row_blocks

Part = tuple[tuple[int, ...], Tensor]  # where it starts in the whole, and its values


class Pieces(Tensor):
    parts: list[Part]

    def __new__(cls, like: Tensor, parts: list[Part]) -> Self:
        self = private.wrapper_tensor(cls, like.shape, like.dtype, like.device)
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
        return self.parts[index.index][1]


def to_read(tensor: Tensor) -> Pieces:
    if not isinstance(tensor, ShardedTensor):
        return Pieces(tensor, [((0,) * tensor.dim(), tensor.detach())])
    parts = tensor.pieces.items()
    return Pieces(tensor, [((at.rows[0], tensor.columns_of(at).start), part) for at, part in parts])


def to_write(tensor: Tensor, *, first_rank: bool, copy: bool) -> Pieces:
    """What several ranks hold, one writes. Blocks of rows bound the memory of a later read."""
    if isinstance(tensor, ShardedTensor):
        by_row = tensor.shape[1] != tensor.table.dim
        own = [
            part
            for place, part in zip(tensor.pieces, to_read(tensor).parts, strict=True)
            if tensor.table.counted_here and not (by_row and place.columns[0])
        ]
    else:
        own = to_read(tensor).parts if first_rank else []
    blocks: list[Part] = []
    for start, part in own:
        if not part.dim() or not part.numel():
            blocks.append((start, part))
            continue
        for rows in row_blocks(len(part), part[0].numel(), 2**20):
            blocks.append(((start[0] + rows.start, *start[1:]), part[rows]))
    return Pieces(
        tensor, [(at, part.to("cpu", copy=True) if copy else part) for at, part in blocks]
    )
