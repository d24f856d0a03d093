"""A tensor with a table's global shape, of which this rank holds some rectangles."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from shardwright.errors import ShardwrightError
from shardwright.planner.plan import ShardPlan
from shardwright.sharding.blocks import row_blocks
from shardwright.sharding.tables.init import Distribution, draw_seed
from shardwright.sharding.tables.keyed_state import gather_keyed
from shardwright.sharding.tables.table import Matrix, Table
from shardwright.sharding.weights.storageless import StoragelessTensor, first_instance

aten = torch.ops.aten


def read_own_rows(table: Table, read: Callable[[slice], Tensor]) -> None:
    """Set this rank's shards from `read`, which maps a slice of n rows to their weights [n, dim].

    `read` is asked only for rows that this rank holds.
    """
    table.squared_norm = None  # also on a rank that holds none of it
    for start, stop in {placement.rows for placement in table.shards}:
        for block in row_blocks(stop - start, table.dim):
            rows = slice(start + block.start, start + block.stop)
            table.assign(rows.start, read(rows))


class ShardedTensor(StoragelessTensor):
    """The weights of a table, or one of its optimizer states, as in a `state_dict()`.

    It can be copied to (from a whole tensor, or one sharded alike), filled, cloned and gathered.
    Row-wise state has shape [rows, 1]; shards that hold the same rows (a stripe) each have a copy.
    """

    field: str  # "weight", or the name of a state
    local_shards: dict[ShardPlan, Matrix]  # this rank's shards, each [shard rows, shard columns]
    live: bool  # the shards are the table's own memory, not a clone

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
        return self.clone()

    def columns_of(self, placement: ShardPlan) -> slice:
        """The columns of this tensor that the shard at `placement` holds."""
        return slice(*placement.columns) if self.shape[1] == self.table.dim else slice(0, 1)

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

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self = first_instance(ShardedTensor, (args, kwargs))
        if self is args[0]:
            if func in (aten.detach.default, aten.alias.default):
                return ShardedTensor(
                    self.table, self.field, None if self.live else self.local_shards
                )
            copy_to_itself = func is aten.copy_.default and self._aliases(args[1])
            if self.table.dynamic and not copy_to_itself:
                self._refuse(f"{func}, on a dynamic table,")
            if func is aten.clone.default:
                copies: dict[ShardPlan, Matrix] = {
                    placement: matrix[:].clone() for placement, matrix in self.local_shards.items()
                }
                return ShardedTensor(self.table, self.field, copies)
            if func is aten.copy_.default:
                return self._copy(args[1])
            if func in (aten.zero_.default, aten.fill_.Scalar):
                return self._copy(args[1] if len(args) > 1 else 0)
            is_random_fill = func in (aten.normal_.default, aten.uniform_.default)
            if is_random_fill and self.live and self.field == "weight":
                generator = (kwargs or {}).get("generator")
                return self._init_random(_distribution_of(func, args[1:]), generator)
        self._refuse(str(func))

    def _aliases(self, other: object) -> bool:
        """Whether `other` and this tensor are both the live memory of one field of one table."""
        return (
            isinstance(other, ShardedTensor)
            and other.live
            and self.live
            and other.table == self.table
            and other.field == self.field
        )

    def _copy(self, source: Tensor | float) -> Self:
        """`copy_` from a tensor sharded alike, or what broadcasts to the global shape."""
        if not isinstance(source, Tensor):
            source = torch.tensor(source, dtype=self.table.exact_dtype)
        if isinstance(source, ShardedTensor):
            if (
                source.table.stripes != self.table.stripes
                or source.table.dynamic != self.table.dynamic
            ):
                self._refuse("copying from a table under another plan")
            source_shards = source.local_shards
        else:
            whole = source.expand(self.shape)
            source_shards = {
                placement: whole[slice(*placement.rows), self.columns_of(placement)]
                for placement in self.local_shards
            }
        if not self._aliases(source):
            for placement, values in source_shards.items():
                if self.live:
                    for rows in row_blocks(values.shape[0], values.shape[1]):
                        self.table.shards[placement].assign(self.field, rows, values[rows])
                else:
                    self.local_shards[placement][:] = values[:]
        self.table.squared_norm = None
        return self

    def _init_random(self, distribution: Distribution, generator: torch.Generator | None) -> Self:
        """Fill the weights from `distribution`, with the seed that rank 0 draws. Collective."""
        seeds = self.table.comm.all_gather_ints([draw_seed(generator)])
        self.table.init_weights(distribution, int(seeds[0, 0]))
        return self

    def _refuse(self, what: str) -> NoReturn:
        raise ShardwrightError(
            f"table '{self.table.name}' is sharded, so {what} is not possible. Call its module to "
            "look rows up, full_state_dict for the whole table, or save_checkpoint to save. Set "
            "dtype and device before shard(). Give torch's optimizers dense_parameters(model), and "
            "DistributedDataParallel the model that shard() was given, not one around it. Give "
            "fully_shard the tables' weights as its ignored_params."
        )


def _distribution_of(func: Any, args: Sequence[float]) -> Distribution:
    """The distribution that `normal_(mean=0, std=1)` or `uniform_(low=0, high=1)` asks for."""
    mean_or_low = args[0] if len(args) > 0 else 0.0
    std_or_high = args[1] if len(args) > 1 else 1.0
    if func is aten.normal_.default:
        return Distribution("normal", mean_or_low, std_or_high)
    return Distribution("uniform", mean_or_low, std_or_high - mean_or_low)
