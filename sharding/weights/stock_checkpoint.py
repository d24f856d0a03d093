"""What torch.distributed.checkpoint asks of a table's tensor: to list, give and take its chunks.

The checkpointer is slow to import, so only the methods that it calls import it.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, Self

import torch
from torch import Tensor

from shardwright.errors import ShardwrightError
from shardwright.planner.plan import ShardPlan
from shardwright.sharding import torch_private
from shardwright.sharding.blocks import row_blocks
from shardwright.sharding.tables.table import Matrix, Table
from shardwright.sharding.transfer import as_bytes

if TYPE_CHECKING:
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
    from torch.distributed.checkpoint.planner import WriteItem

aten = torch.ops.aten

BLOCK_VALUES = 2**20  # in a stored chunk, which a rank reads whole even if it needs only a part

Start = tuple[int, ...]  # the index in the whole tensor of a part's first value
Write = Callable[[int, int, Tensor], None]  # puts values [height, width] at a row and a column


class LocalShards:
    """A rank's shards of a table's weights or state, with the checkpointer's protocol."""

    table: Table
    shape: torch.Size
    dtype: torch.dtype
    local_shards: dict[ShardPlan, Matrix]  # each [shard rows, shard columns]
    # By a chunk's start: the tensor that the save or load under way is to be given for it.
    _chunk_getters: dict[Start, Callable[[], Tensor]]

    def columns_of(self, placement: ShardPlan) -> slice:
        """The columns of this tensor that the shard at `placement` holds."""
        return slice(*placement.columns) if self.shape[1] == self.table.dim else slice(0, 1)

    def start_of(self, placement: ShardPlan) -> Start:
        return placement.rows[0], self.columns_of(placement).start

    def shards_to_save(self) -> Iterator[tuple[Start, Matrix]]:
        """Over all ranks, these hold each value once."""
        rowwise_state = self.shape[1] != self.table.dim
        for placement, matrix in self.local_shards.items():
            duplicate = rowwise_state and placement.columns[0] > 0  # the stripe's first has it
            if self.table.counted_here and not duplicate:
                yield self.start_of(placement), matrix

    def write_shard(self, placement: ShardPlan, top: int, left: int, values: Tensor) -> None:
        """Put `values` [height, width] at that row and column of a local shard."""
        raise NotImplementedError

    def __create_write_items__(self, fqn: str, value: object) -> list["WriteItem"]:
        from torch.distributed.checkpoint import metadata, planner

        refuse_dynamic(self.table)
        shards = list(self.shards_to_save())
        whole_shards = torch_private.is_saving_safetensors()
        if whole_shards and len(shards) > 1:
            raise ShardwrightError(
                f"this rank has {len(shards)} shards of table '{self.table.name}', and torch's "
                "writer of safetensors would keep only one. Use save_checkpoint, whose files "
                "HuggingFaceStorageReader opens."
            )
        self._chunk_getters = {}
        items = []
        for (top, left), matrix in shards:
            height, width = matrix.shape
            for rows in row_blocks(height, width, height * width if whole_shards else BLOCK_VALUES):
                start = torch.Size([top + rows.start, left])
                shape = torch.Size([rows.stop - rows.start, width])
                self._chunk_getters[start] = partial(_block_to_save, matrix, rows)
                chunk = metadata.ChunkStorageMetadata(start, shape)
                properties = metadata.TensorProperties(self.dtype)
                data = planner.TensorWriteData(chunk, properties, self.shape)
                index = metadata.MetadataIndex(fqn, start)
                items.append(
                    planner.WriteItem(index, planner.WriteItemType.SHARD, tensor_data=data)
                )
        return items

    def __create_chunk_list__(self) -> list["ChunkStorageMetadata"]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        try:
            refuse_dynamic(self.table)
        except ShardwrightError as error:  # torch gives any ValueError a message of its own
            raise RuntimeError(str(error)) from None
        shapes = {self.start_of(place): m.shape for place, m in self.local_shards.items()}
        self._chunk_getters = {
            start: partial(_Destination, shape, self.dtype, partial(self._write_chunk, start))
            for start, shape in shapes.items()
        }
        return [ChunkStorageMetadata(torch.Size(s), torch.Size(shapes[s])) for s in shapes]

    def __get_tensor_shard__(self, index: "MetadataIndex") -> Tensor:
        assert index.offset is not None
        return self._chunk_getters[index.offset]()

    def _write_chunk(self, start: Start, top: int, left: int, values: Tensor) -> None:
        for placement in self.local_shards:  # the shards of a stripe each have its row-wise state
            if self.start_of(placement) == start:
                self.write_shard(placement, top, left, values)


def refuse_dynamic(table: Table) -> None:
    if table.dynamic:
        raise ShardwrightError(
            f"table '{table.name}' is dynamic, and torch.distributed.checkpoint has no place for "
            "its keys. Use save_checkpoint and load_checkpoint, or full_state_dict."
        )


def _block_to_save(matrix: Matrix, rows: slice) -> Tensor:
    """The writer copies a view of a larger storage, and keeps all copies until its file is whole.

    So a block in host memory is given as a tensor whose storage is just that memory.
    """
    block = matrix[rows].detach()
    if not block.is_cpu or not block.is_contiguous():
        return block
    return torch.from_numpy(as_bytes(block).numpy()).view(block.dtype).view(block.shape)


class _Destination(Tensor):
    """A window of a shard, which a reader narrows and copies into. It need not be in memory."""

    def __new__(
        cls, shape: tuple[int, ...], dtype: torch.dtype, write: Write, start: Start = (0, 0)
    ) -> Self:
        return torch_private.wrapper_tensor(cls, shape, dtype, torch.device("cpu"))

    def __init__(
        self, shape: tuple[int, ...], dtype: torch.dtype, write: Write, start: Start = (0, 0)
    ) -> None:
        self._write = write
        self._start = start

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self = args[0]
        if func is aten.copy_.default and isinstance(self, cls):
            top, left = self._start
            self._write(top, left, args[1])
            return self
        if func in (aten.detach.default, aten.alias.default, aten.slice.Tensor):
            window = func(torch.empty(self.shape, device="meta"), *args[1:])
            rows_down, columns_right = divmod(window.storage_offset(), self.shape[1])
            start = self._start[0] + rows_down, self._start[1] + columns_right
            return cls(window.shape, self.dtype, self._write, start)
        raise ShardwrightError(f"a reader may only copy into a sharded table, and not call {func}")


class StagedTensor(LocalShards, Tensor):
    """The copy in host memory that `dcp.async_save` writes.

    It is made empty. One of torch's stagers then sets its attributes to copies of the original's,
    and the other calls `copy_`.
    """

    def __new__(cls, source: LocalShards) -> Self:
        return torch_private.wrapper_tensor(cls, source.shape, source.dtype, torch.device("cpu"))

    def __init__(self, source: LocalShards) -> None:
        refuse_dynamic(source.table)
        vars(source).pop("_chunk_getters", None)  # a stager would copy what they refer to
        self.table = source.table

    def __repr__(self) -> str:  # type: ignore[override]
        return f"StagedTensor('{self.table.name}', {list(self.shape)})"

    def copy_(self, source: Any, non_blocking: bool = False) -> Self:
        self.local_shards = {p: m[:].to("cpu", copy=True) for p, m in source.local_shards.items()}
        return self

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise ShardwrightError(
            f"table '{self.table.name}' is sharded, so its copy cannot go to another process. "
            "Leave async_checkpointer_type at its default, which is a thread."
        )

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        raise ShardwrightError(f"the staged copy of a table can only be saved, not given to {func}")
