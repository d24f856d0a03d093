"""A table as one rank sees it: the whole plan, and the shards that live here."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwright.errors import ShardwrightError
from shardwright.planner.plan import ShardPlan, TablePlan, cached_rows
from shardwright.planner.specs.job import Dynamic
from shardwright.planner.specs.optimizer import TableOptimizer
from shardwright.sharding.blocks import row_blocks
from shardwright.sharding.comm.communicator import Communicator
from shardwright.sharding.storage.backing import Backing
from shardwright.sharding.storage.cache import Cache, CachedMatrix
from shardwright.sharding.storage.hash_index import Integers
from shardwright.sharding.storage.key_index import KeyIndex
from shardwright.sharding.storage.row_store import CachedRows, KeyedRows, ResidentRows, RowStore
from shardwright.sharding.tables import split_bf16
from shardwright.sharding.tables.buffers import BufferView
from shardwright.sharding.tables.gradient import ShardGradient
from shardwright.sharding.tables.init import Distribution, draw_for_keys, draw_rows
from shardwright.sharding.transfer import upload

LOWER_HALF = "lower_half"  # the state that makes a bf16 weight an fp32 one

Index = Tensor | slice
Matrix = Tensor | CachedMatrix

_MOST_INDEXED_ROWS = 2**31 - 1


class Shard:
    """One rectangle of a table, with its optimizer state and its gradient.

    `views` is its memory, on which kernels, gradients, `read` and `write` work. With a `cache`, the
    memory holds only some rows, and `matrix` has all. With a `key_index`, rows belong to keys.
    Lookups ask `store` where in memory the row of an id is.
    """

    def __init__(self, table: "Table", place: ShardPlan, views: dict[str, BufferView]) -> None:
        self.table = table
        self.place = place
        self.views = views
        self.weight = views["weight"].matrix
        self.gradient = ShardGradient(self.weight, table.exact_dtype, dense=table.small)
        self.height = table.stored_rows(place)
        self.cache: Cache | None = None
        self.key_index: KeyIndex | None = None
        if table.dynamic:
            self.key_index = KeyIndex(table.name, self.height - 1, table.dynamic)
        self.store = self._store_over(ResidentRows())
        # Of the sum of the squared weights, by keys that came and went.
        self.norm_change = self.weight.new_zeros((), dtype=torch.float64)

    def _store_over(self, rows: RowStore) -> RowStore:
        return KeyedRows(self.key_index, rows, self) if self.key_index else rows

    def spill(self, backing: Backing) -> None:
        """Keep all rows in `backing`, which holds zeros, with the shard's memory as their cache."""
        matrices = {name: view.matrix for name, view in self.views.items()}
        self.cache = Cache(self.table.name, matrices, backing)
        self.store = self._store_over(CachedRows(self.cache))
        for name in self.table.state_layout():
            initial_value = self.table.first_state(name)
            if initial_value:
                for rows in row_blocks(self.height, self.place.width):
                    self.matrix(name)[rows] = torch.tensor(initial_value)

    def matrix(self, name: str) -> Matrix:
        """All rows of "weight" or of a state, [height, width], whether cached or not."""
        if self.cache:
            return CachedMatrix(self.cache, name, self.height)
        return self.views[name].matrix

    @property
    def matrix_device(self) -> torch.device:
        """Where `matrix` gives its rows, and takes them with the least copying."""
        return torch.device("cpu") if self.cache else self.weight.device

    def assign(self, name: str, rows: Index, values: Tensor) -> None:
        """As `write`, for any rows of `matrix`."""
        for field, stored in self.stored_values(name, values.to(self.matrix_device)):
            matrix = self.matrix(field)
            matrix[rows] = stored.to(matrix.dtype)

    def squared_norm(self, rows: Integers | None = None) -> Tensor:
        """The sum of the squared weights of these rows of `matrix`, or of all that are in use.

        It is an fp64 scalar on the device, which is not waited for.
        """
        if rows is None and self.key_index:
            rows = self.key_index.rows.used()
        total = self.weight.new_zeros((), dtype=torch.float64)
        count = self.height if rows is None else len(rows)
        for block in row_blocks(count, self.place.width, values=2**18):
            block_rows = block if rows is None else rows[block]
            values = self._on_device("weight", block_rows)
            if LOWER_HALF in self.views:
                values = split_bf16.join(values, self._on_device(LOWER_HALF, block_rows))
            total += values.square().sum(1).sum(dtype=torch.float64)
        return total

    def _on_device(self, name: str, rows: Integers | slice) -> Tensor:
        """Rows of `matrix`, on the device."""
        device = self.weight.device
        if self.cache:
            numbers = np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows
            return self.cache.load(name, numbers, device)
        index = rows if isinstance(rows, slice) else upload(rows, device)
        return _take(self.views[name].matrix, index)

    def forget_rows(self, rows: Integers) -> None:
        """These rows of `matrix` have lost their keys."""
        if self.table.tracks_norm:
            self.norm_change = self.norm_change - self.squared_norm(rows)

    def init_rows(self, rows: Integers, keys: Integers) -> None:
        """Give `rows` [n] in memory the initial weights and state of `keys` [n]."""
        table = self.table
        distribution, seed = table.initial
        weights = draw_for_keys(distribution, seed, keys, table.dim).to(table.dtype)
        self._reset(rows, upload(weights, self.weight.device))
        if table.tracks_norm:
            self.norm_change = self.norm_change + float(weights.double().square().sum())

    def zero_rows(self, rows: Integers) -> None:
        """Give `rows` [n] in memory weights of 0, and the optimizer state of a new row."""
        self._reset(rows, self.weight.new_zeros(len(rows), self.table.dim))

    def _reset(self, rows: Integers, weights: Tensor) -> None:
        """Give `rows` [n] in memory `weights` [n, width], and the optimizer state of a new row."""
        index = upload(rows, self.weight.device)
        for name in self.table.state_layout():
            self.views[name].matrix.index_fill_(0, index, self.table.first_state(name))
        self.weight.index_copy_(0, index, weights)

    def restore_keys(self, entries: Iterable[Integers]) -> None:
        """See `KeyIndex.restore`. The keys' rows get the optimizer state of new ones."""
        assert self.key_index is not None
        self.key_index.restore(entries, self.table.clock)
        used = torch.from_numpy(self.key_index.rows.used())
        for name in self.table.state_layout():
            for block in row_blocks(len(used), self.place.width):
                self.assign(name, used[block], torch.tensor(self.table.first_state(name)))

    def read(self, name: str, rows: Index) -> Tensor:
        """Rows of a state or, at full precision, of "weight". After a change, `write` them."""
        values = _take(self.views[name].matrix, rows)
        if name == "weight" and LOWER_HALF in self.views:
            return split_bf16.join(values, self.read(LOWER_HALF, rows))
        return values

    def write(self, name: str, rows: Index, values: Tensor) -> None:
        """Set `rows` in memory, of a state or of "weight", to `values` [rows, width]."""
        for field, stored in self.stored_values(name, values):
            if isinstance(rows, slice):
                self.views[field].matrix[rows] = stored
            else:
                self.views[field].matrix.index_copy_(0, rows, stored)

    def stored_values(self, name: str, values: Tensor) -> Iterable[tuple[str, Tensor]]:
        """What goes into which matrix. Full-precision weights of a bf16 table go into two."""
        if name == "weight" and LOWER_HALF in self.views and values.dtype != self.weight.dtype:
            upper, lower = split_bf16.split(values.float())
            return [(name, upper), (LOWER_HALF, lower)]
        return [(name, values)]


def _take(matrix: Tensor, rows: Index) -> Tensor:
    return matrix[rows] if isinstance(rows, slice) else matrix.index_select(0, rows)


class Table:
    """Everything but `shards` is the same on all ranks, so it may decide on collectives.

    Its gradient is absent until `expect_gradient`, and again after `clear_gradient`. In between,
    where a row has several `copies`, each has its own gradient, or all have been `reduced` to the
    sum. The plan's ranks are those of `comm`, which on a mesh is one replica's shard group.
    """

    def __init__(
        self,
        plan: TablePlan,
        dtype: torch.dtype,
        optimizer: TableOptimizer | None,
        comm: Communicator,
        dynamic: Dynamic | None = None,
    ) -> None:
        self.plan = plan
        self.name = plan.name
        self.rows = plan.rows
        self.dim = plan.dim
        self.dtype = dtype
        self.exact_dtype = torch.promote_types(dtype, torch.float32)  # of sums and state
        self.optimizer = optimizer  # None: frozen
        self.rule = optimizer.name if optimizer else ""
        self.state_names = tuple(self.state_layout())
        self.comm = comm
        self.all_ranks = comm.whole  # over which gradients are averaged
        self.replicated = plan.sharding == "replicated"
        holders = self.all_ranks if self.replicated else comm.replicas
        self.copies = holders.size if holders else 1
        self.is_copied_whole = self.replicated and self.copies > 1
        # Whether this rank's shards count in a sum over all ranks, where copies count once.
        self.counted_here = holders is None or holders.rank == 0
        # A replicated table is, to each rank, one stripe of one shard: its own copy.
        local_copy = ShardPlan(comm.rank, (0, plan.rows), (0, plan.dim))
        self.stripes = [[local_copy]] if self.replicated else plan.stripes()
        # Its rule computes over whole rows, of which a shard has only some columns.
        self.needs_whole_rows = self.rule == "rowwise_adagrad" and len(self.stripes[0]) > 1
        # Its rule needs sums over several shards, and so a collective.
        self.step_spans_shards = self.needs_whole_rows or self.rule == "lamb"
        self.small = optimizer is not None and plan.rows <= optimizer.dense_rows
        self.shards: dict[ShardPlan, Shard] = {}
        self.local_shards = self.shards.values()  # a live view, which a step reads with no call
        self.dynamic = dynamic
        self.cache_rows = plan.cache_rows
        self.backing = None if plan.cache_rows is None else plan.backing
        self.remapped = dynamic is not None or plan.cache_rows is not None
        # The distribution of a dynamic table's new rows, and their seed.
        self.initial = (Distribution("uniform", shift=0, scale=0), 0)

        self.group: dict[str, Any] = optimizer.hyperparameters() if optimizer else {}
        self.steps = 0
        # Of the step under way, which has read them from `group`. The rate is after `lr_decay`.
        self.rate = 0.0
        self.moves_all_rows = False
        self.clock = 0  # moves on with each step, and with each gradient that is thrown away
        self.gradient_since: int | None = None  # the clock of its earliest lookup
        self.newest_evicted = -1  # the latest time at which a row that has left was looked up
        self.replicas_differ = False  # in where their rows are, after an error on one alone
        self.has_gradient = False
        # For weights/unstepped.py: backward sets the flag, and clearing such a gradient calls back.
        self.new_gradient = False
        self.on_clear: Callable[[Table], None] | None = None
        self.dense_gradient = False  # every row has one, from a tied output layer
        self.reduced = False  # all copies hold the gradient of all ranks
        self.squared_norm: Tensor | None = None  # of the weights, while LAMB keeps track of it
        self.saved_squared_norm: float | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Table":
        """A copy of one of its tensors belongs to the same table. See `copy_tables` for more."""
        return self

    @property
    def tracks_norm(self) -> bool:
        """Whether LAMB has a norm, kept or saved, that keys which come and go must add to."""
        return self.squared_norm is not None or self.saved_squared_norm is not None

    def state_layout(self) -> dict[str, tuple[torch.dtype, bool]]:
        """Each state's dtype, and whether it has one value for a whole row."""
        if self.optimizer is None:
            return {}
        rowwise = self.optimizer.name == "rowwise_adagrad"
        layout = dict.fromkeys(self.optimizer.state_names(), (self.exact_dtype, rowwise))
        if self.dtype == torch.bfloat16:
            layout[LOWER_HALF] = (torch.int16, False)
        return layout

    def memory_order(self, width: int) -> tuple[Any, ...]:
        """A key that orders shards in memory. Those with equal keys form one matrix.

        Widths with more factors of 2 come first, so that their rows start on cache lines.
        """
        alignment = width & -width
        return (self.replicated, -alignment, width, str(self.dtype), self.rule, self.state_names)

    def first_state(self, name: str) -> float:
        """The value that the optimizer state `name` starts from."""
        return float(self.group["initial_accumulator_value"]) if name == "sum" else 0

    def stored_rows(self, place: ShardPlan) -> int:
        """A shard of a dynamic table has a spare row at the end, for keys that have none."""
        return self.dynamic.rows_for(place.height, self.rows) + 1 if self.dynamic else place.height

    def rows_in_memory(self, place: ShardPlan) -> int:
        rows = self.stored_rows(place)
        held = rows
        if self.cache_rows is not None:
            held = cached_rows(self.cache_rows, self.rows, place.height)
        indexed = rows if self.dynamic else held
        if self.remapped and indexed > _MOST_INDEXED_ROWS:
            raise ShardwrightError(
                f"table '{self.name}' may index {_MOST_INDEXED_ROWS:,} rows in a shard: split it"
            )
        return min(rows, held)

    def keys_here(self) -> int:
        return sum(shard.store.keys for shard in self.local_shards)

    def newest_evicted_here(self) -> int:
        return max((shard.store.newest_evicted for shard in self.local_shards), default=-1)

    @property
    def pinned_from(self) -> int:
        """Rows that were looked up at this time or later have a gradient, or are to get one."""
        return self.clock if self.gradient_since is None else self.gradient_since

    def expect_gradient(self, *, dense: bool = False, looked_up_at: int | None = None) -> None:
        """Called on every rank before a backward pass adds to the shards' gradients."""
        if self.remapped and looked_up_at is not None:
            self.gradient_since = min(self.pinned_from, looked_up_at)
            if self.newest_evicted >= looked_up_at:
                raise ShardwrightError(
                    f"rows of table '{self.name}' were evicted between a lookup and its backward "
                    "pass. Call backward() before the optimizer's next step."
                )
        if self.reduced:  # the next reduction would count what is there once for each copy
            for shard in self.local_shards:
                shard.gradient.as_rows().values.div_(self.copies)
        self.has_gradient = self.new_gradient = True
        self.reduced = False
        self.dense_gradient |= dense

    def clear_gradient(self) -> None:
        if self.on_clear and self.new_gradient:
            self.on_clear(self)
        if self.gradient_since == self.clock:  # no step has moved the clock since the lookup
            self.clock += 1
        self.gradient_since = None
        self.has_gradient = self.reduced = self.dense_gradient = False
        for shard in self.local_shards:
            shard.gradient.clear()

    def assign(self, top: int, rows: Tensor) -> None:
        """Copy into the local shards their share of `rows` [n, dim], which start at row `top`."""
        self.squared_norm = None
        for place, shard in self.shards.items():
            start = max(top, place.rows[0])
            stop = min(top + len(rows), place.rows[1])
            if start < stop:
                overlap = rows[start - top : stop - top, slice(*place.columns)]
                local = slice(start - place.rows[0], stop - place.rows[0])
                shard.assign("weight", local, overlap)

    def init_weights(self, distribution: Distribution, seed: int) -> None:
        self.squared_norm = None
        if self.dynamic:
            self.initial = distribution, seed
            return
        devices = {place.rows: shard.matrix_device for place, shard in self.shards.items()}
        for rows, device in devices.items():
            for top, block in draw_rows(distribution, seed, rows, self.dim, device):
                self.assign(top, block.to(self.dtype))
