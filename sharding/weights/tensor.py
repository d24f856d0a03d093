"""A tensor with a table's global shape, of which this rank holds some rectangles."""

from collections.abc import Callable, Iterator
from itertools import chain, starmap
from typing import Any, Self

import torch
from torch import Tensor

from shardwright.planner.plan import ShardPlan
from shardwright.sharding import torch_private
from shardwright.sharding.blocks import row_blocks
from shardwright.sharding.tables.keyed_state import gather_keyed
from shardwright.sharding.tables.layout import tile_of
from shardwright.sharding.tables.table import LOWER_HALF, Matrix, Table
from shardwright.sharding.weights.stock_checkpoint import LocalShards, StagedTensor
from shardwright.sharding.weights.storageless import StoragelessTensor
from shardwright.sharding.weights.tiles import Tiles, Window

aten = torch.ops.aten

_BY_LOOKUP = "Call its module for the rows of a batch, or use full_state_dict for all."


def read_own_rows(table: Table, read: Callable[[slice], Tensor]) -> None:
    """Set this rank's shards from `read`, which maps a slice of n rows to their weights [n, dim].

    `read` is asked only for rows that this rank holds.
    """
    table.squared_norm = None  # also on a rank that holds none of it
    for start, stop in {placement.rows for placement in table.shards}:
        for block in row_blocks(stop - start, table.dim):
            rows = slice(start + block.start, start + block.stop)
            table.assign(rows.start, read(rows))


class ShardedTensor(LocalShards, StoragelessTensor):
    """The weights of a table, or one of its optimizer states, as in a `state_dict()`.

    Row-wise state has shape [rows, 1]; shards that hold the same rows (a stripe) each have a copy.
    """

    field: str  # "weight", or the name of a state
    live: bool  # the shards are the table's own memory, not a clone
    digest = 0  # see `Tiles`

    def __new__(
        cls,
        table: Table,
        field: str = "weight",
        local_shards: dict[ShardPlan, Matrix] | None = None,
    ) -> Self:
        dtype, row_wise = table.state_layout().get(field, (table.dtype, False))
        shape = (table.rows, 1 if row_wise else table.dim)
        self = super().__new__(cls, table, shape, dtype)
        self.field = field
        self.live = local_shards is None
        if local_shards is None:
            local_shards = {
                placement: shard.matrix(field) for placement, shard in table.shards.items()
            }
        self.local_shards = local_shards
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        here = (
            ", ".join(f"rows {p.rows} x columns {p.columns}" for p in self.local_shards)
            or "nothing"
        )
        return f"{type(self).__name__}('{self.table.name}', {list(self.shape)}, here: {here})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone()

    def __create_chunk_list__(self) -> list[Any]:
        if self.live:  # a load is to come, also on a rank that holds none of the table
            self.table.squared_norm = None
        return super().__create_chunk_list__()

    def write_shard(self, placement: ShardPlan, top: int, left: int, values: Tensor) -> None:
        matrix = self.local_shards[placement]
        shard = self.table.shards[placement]
        height, width = values.shape
        for block in row_blocks(height, matrix.shape[1]):
            rows = slice(top + block.start, top + block.stop)
            if self.live:
                stored = shard.stored_values(self.field, values[block])
                targets = [(shard.matrix(field), part) for field, part in stored]
            else:
                targets = [(matrix, values[block])]
            for target, part in targets:
                if isinstance(target, Tensor):
                    target[rows, left : left + width].copy_(part)
                elif width == target.shape[1]:
                    target[rows] = part
                else:  # a cache takes whole rows
                    whole_rows = target[rows]
                    whole_rows[:, left : left + width] = part
                    target[rows] = whole_rows

    def whole(self) -> Tensor:
        """The whole tensor, on the CPU of every rank. Collective."""
        comm = self.table.comm.named(f"gathering table '{self.table.name}'")
        if self.table.dynamic:
            _, values = gather_keyed(self.table, self.field, self.shape[1], self.dtype)
            return values
        whole = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        for placement in chain.from_iterable(self.table.stripes):
            target = whole[slice(*placement.rows), self.columns_of(placement)]
            if self.table.replicated:
                target.copy_(self.local_shards[placement][:])
                continue
            for rows in row_blocks(*target.shape):
                if placement.rank == comm.rank:
                    block = self.local_shards[placement][rows].to(comm.device)
                else:
                    block = torch.empty(target[rows].shape, dtype=self.dtype, device=comm.device)
                target[rows] = comm.broadcast_(block, placement.rank)
        return whole

    def tiles(self) -> Tiles:
        if self.requires_grad and torch.is_grad_enabled():
            self.refuse("a gradient for a copy of its weights", "Compute with the parameter.")
        return self.plain_tiles()

    def plain_tiles(self) -> Tiles:
        """Its values, which autograd does not follow."""
        table = self.table
        self._check_tiled()
        if self.live and table.cache_rows is not None:
            self.refuse("an op on all rows of a cached table", _BY_LOOKUP)
        # `.data` has a version of its own, which changes to another table's rows do not raise.
        parts = {tile_of(table, place): m[:].data for place, m in self.local_shards.items()}
        stub = torch.empty(0, 0, dtype=self.dtype, device=self.device)
        return Tiles(table.name, self.tile_layout, parts, stub, self.digest)

    def _check_tiled(self) -> None:
        if self.table.dynamic:
            self.refuse("an op on the rows of a dynamic table", _BY_LOOKUP)
        if self.shape[1] != self.table.dim:
            self.refuse("an op on row-wise optimizer state", "Call its whole() on every rank.")

    def writable(self, window: Window) -> Iterator[tuple[Window, Tensor]]:
        self._check_tiled()
        if self.live:
            self.table.squared_norm = None
        for place, matrix in self.local_shards.items():
            inner = window.overlap(place)
            if inner is None:
                continue
            shard = self.table.shards[place]
            has_lower_half = self.live and self.field == "weight" and LOWER_HALF in shard.views
            for rows in row_blocks(*inner.shape):
                block = Window((rows.start, rows.stop), (0, inner.shape[1]))
                block = block.moved(inner.rows[0], inner.columns[0])
                local_rows, local_columns = starmap(slice, block.within(place))
                values = matrix[local_rows]
                before = values.clone() if has_lower_half else None
                yield block, values[:, local_columns]
                if not isinstance(matrix, Tensor):  # a cache gave a copy
                    matrix[local_rows] = values
                if before is not None:  # a value that was set is exactly its upper half
                    lower = shard.matrix(LOWER_HALF)
                    lower[local_rows] = lower[local_rows].masked_fill(values != before, 0)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.new_empty, torch.zeros_like) and torch_private.is_staging():
            return StagedTensor(args[0])
        return super().__torch_function__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self = args[0] if args else None
        if isinstance(self, ShardedTensor):
            if func in (aten.detach.default, aten.alias.default):
                return self._with_shards(None if self.live else self.local_shards)
            if func is aten.clone.default and not self.table.dynamic:
                return self._with_shards({p: m[:].clone() for p, m in self.local_shards.items()})
        return super().__torch_dispatch__(func, types, args, kwargs)

    def _with_shards(self, local_shards: dict[ShardPlan, Matrix] | None) -> "ShardedTensor":
        tensor = ShardedTensor(self.table, self.field, local_shards)
        tensor.digest = self.digest
        return tensor

    def _aliases(self, other: object) -> bool:
        """Whether `other` and this tensor are both the live memory of one field of one table."""
        return (
            isinstance(other, ShardedTensor)
            and other.live
            and self.live
            and other.table == self.table
            and other.field == self.field
        )

    def assign(self, source: Tensor | float) -> bool:
        """`copy_`, if `source` is plain or sharded alike. Returns whether it was."""
        if self._aliases(source):
            self.table.squared_norm = None
            return True
        if self.table.dynamic:
            self.refuse("setting the rows of a dynamic table", "Use load_state_dict.")
        if not isinstance(source, Tensor):
            source = torch.tensor(source, dtype=self.table.exact_dtype)
        if isinstance(source, ShardedTensor):
            alike = source.table.stripes == self.table.stripes and source.shape == self.shape
            if (
                not alike
                or source.table.dynamic
                or source.table.replicated != self.table.replicated
            ):
                return False
            source_shards = source.local_shards
        elif isinstance(source, StoragelessTensor):
            return False
        else:
            whole = source.expand(self.shape)
            source_shards = {
                placement: whole[slice(*placement.rows), self.columns_of(placement)]
                for placement in self.local_shards
            }
        for placement, values in source_shards.items():
            if self.live:
                for rows in row_blocks(values.shape[0], values.shape[1]):
                    self.table.shards[placement].assign(self.field, rows, values[rows])
            else:
                self.local_shards[placement][:] = values[:]
        if self.live:
            self.table.squared_norm = None
        return True
