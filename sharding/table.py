"""A table as one rank sees it: the whole plan, and the shards that live here."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwright.planner.optimizer import TableOptimizer
from shardwright.planner.plan import ShardPlan, TablePlan
from shardwright.sharding import halves
from shardwright.sharding.gradient import ShardGradient
from shardwright.sharding.initial import Distribution, draw_rows
from shardwright.sharding.ranks import Ranks
from shardwright.sharding.store import Request, Slot, allocate

LOWER_HALF = "lower_half"  # the state that makes a bf16 weight an fp32 one

Index = Tensor | slice


class Shard:
    """One rectangle of a table, with its optimizer state and its gradient."""

    def __init__(self, table: "Table", place: ShardPlan, slots: dict[str, Slot]) -> None:
        self.table, self.place, self.slots = table, place, slots
        self.weight = slots["weight"].matrix
        self.gradient = ShardGradient(self.weight, table.exact_dtype, dense=table.small)

    def read(self, name: str, rows: Index) -> Tensor:
        """Rows of a state or, at full precision, of "weight". After a change, `write` them."""
        values = _take(self.slots[name].matrix, rows)
        if name == "weight" and LOWER_HALF in self.slots:
            return halves.join(values, self.read(LOWER_HALF, rows))
        return values

    def write(self, name: str, rows: Index, values: Tensor) -> None:
        matrix = self.slots[name].matrix
        if name == "weight" and LOWER_HALF in self.slots and values.dtype != matrix.dtype:
            values, lower = halves.split(values.float())
            self.write(LOWER_HALF, rows, lower)
        if isinstance(rows, slice):
            matrix[rows] = values
        else:
            matrix.index_copy_(0, rows, values)


def _take(matrix: Tensor, rows: Index) -> Tensor:
    return matrix[rows] if isinstance(rows, slice) else matrix.index_select(0, rows)


class Table:
    """Everything but `shards` is the same on all ranks, so it may decide on collectives."""

    def __init__(
        self, plan: TablePlan, dtype: torch.dtype, optimizer: TableOptimizer | None, ranks: Ranks
    ) -> None:
        self.name, self.rows, self.dim = plan.name, plan.rows, plan.dim
        self.dtype = dtype
        self.exact_dtype = torch.promote_types(dtype, torch.float32)  # of sums and state
        self.optimizer = optimizer  # None: frozen
        self.ranks = ranks
        self.replicated = plan.sharding == "replicated"
        # A replicated table is, to each rank, one stripe of one shard: its own copy.
        own_copy = ShardPlan(ranks.rank, (0, plan.rows), (0, plan.dim))
        self.stripes = [[own_copy]] if self.replicated else plan.stripes()
        self.small = optimizer is not None and plan.rows <= optimizer.dense_rows
        self.shards: dict[ShardPlan, Shard] = {}

        self.group: dict[str, Any] = optimizer.hyperparameters() if optimizer else {}
        self.steps = 0
        self.has_gradient = False
        self.dense_gradient = False  # every row has one, from a tied output layer
        self.reduced = False  # the copies of a replicated table hold the gradient of all ranks
        self.squared_norm: float | None = None  # of the weights, while LAMB keeps track of it
        self.saved_squared_norm: float | None = None

    @property
    def counted_here(self) -> bool:
        """Whether this rank's shards count in a sum over ranks. Copies count once."""
        return not self.replicated or self.ranks.rank == 0

    def state_layout(self) -> dict[str, tuple[torch.dtype, bool]]:
        """Each state's dtype, and whether it has one value for a whole row."""
        if self.optimizer is None:
            return {}
        by_row = self.optimizer.name == "rowwise_adagrad"
        layout = dict.fromkeys(self.optimizer.state_names(), (self.exact_dtype, by_row))
        if self.dtype == torch.bfloat16:
            layout[LOWER_HALF] = (torch.int16, False)
        return layout

    def expect_gradient(self, *, dense: bool = False) -> None:
        """Called on every rank before a backward pass adds to the shards' gradients."""
        if self.reduced:  # the next reduction would count what is there once for each rank
            for shard in self.shards.values():
                shard.gradient.as_rows().values.div_(self.ranks.size)
        self.has_gradient, self.reduced = True, False
        self.dense_gradient |= dense

    def clear_gradient(self) -> None:
        self.has_gradient = self.reduced = self.dense_gradient = False
        for shard in self.shards.values():
            shard.gradient.clear()

    def assign(self, top: int, rows: Tensor) -> None:
        """Take our part of whole `rows`, the first of which is row `top` of the table."""
        self.squared_norm = None
        for place, shard in self.shards.items():
            start, stop = max(top, place.rows[0]), min(top + len(rows), place.rows[1])
            if start < stop:
                part = rows[start - top : stop - top, slice(*place.columns)]
                local = slice(start - place.rows[0], stop - place.rows[0])
                shard.write("weight", local, part.to(self.ranks.device))

    def draw(self, distribution: Distribution, seed: int) -> None:
        self.squared_norm = None
        for rows in sorted({place.rows for place in self.shards}):
            for top, block in draw_rows(distribution, seed, rows, self.dim):
                self.assign(top, block.to(self.dtype))


class _Wanted(NamedTuple):
    table: Table
    place: ShardPlan
    name: str


def allocate_shards(tables: Sequence[Table], ranks: Ranks) -> None:
    """Give each table this rank's shards. State is initialised; weights are not."""
    requests: dict[_Wanted, Request] = {}
    for table in tables:
        layout = {"weight": (table.dtype, False), **table.state_layout()}
        for place in (p for stripe in table.stripes for p in stripe if p.rank == ranks.rank):
            for name, (dtype, by_row) in layout.items():
                width = 1 if by_row else place.width
                requests[_Wanted(table, place, name)] = Request(name, dtype, place.height, width)
    slots: dict[tuple[Table, ShardPlan], dict[str, Slot]] = {}
    for wanted, slot in zip(requests, allocate(list(requests.values()), ranks.device), strict=True):
        slots.setdefault((wanted.table, wanted.place), {})[wanted.name] = slot
        if wanted.name != "weight":
            # Written out even when zero, so that the memory is ours now and not hours later.
            start = wanted.table.group["initial_accumulator_value"] if wanted.name == "sum" else 0
            slot.matrix.fill_(start)
    for (table, place), own in slots.items():
        table.shards[place] = Shard(table, place, own)
