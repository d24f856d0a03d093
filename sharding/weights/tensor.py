"""A tensor with a table's global shape, of which this rank holds some rectangles."""

from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from shardwright.errors import ShardwrightError
from shardwright.planner.plan import ShardPlan
from shardwright.sharding import torch_private
from shardwright.sharding.blocks import row_blocks
from shardwright.sharding.tables.init import Distribution, draw_seed
from shardwright.sharding.tables.keyed_state import gather_keyed
from shardwright.sharding.tables.table import Matrix, Table

aten = torch.ops.aten


def read_own_rows(table: Table, read: Callable[[slice], Tensor]) -> None:
    """Set this rank's shards from a source of whole rows, asking for no others."""
    table.squared_norm = None  # also on a rank that holds none of it
    for top, bottom in {place.rows for place in table.shards}:
        for rows in row_blocks(bottom - top, table.dim):
            table.assign(top + rows.start, read(slice(top + rows.start, top + rows.stop)))


class ShardedTensor(Tensor):
    """The weights of a table, or one of its optimizer states, as in a `state_dict()`.

    It can be copied to (from a whole tensor, or one sharded alike), filled, cloned and gathered.
    Row-wise state has shape [rows, 1]; every shard of a stripe holds the same copy of it.
    """

    table: Table
    field: str  # "weight", or the name of a state
    pieces: dict[ShardPlan, Matrix]
    live: bool  # the pieces are the table's own memory, not a clone

    def __new__(
        cls, table: Table, field: str = "weight", pieces: dict[ShardPlan, Matrix] | None = None
    ) -> Self:
        dtype, by_row = table.state_layout().get(field, (table.dtype, False))
        shape = (table.rows, 1 if by_row else table.dim)
        self = torch_private.wrapper_tensor(cls, shape, dtype, table.comm.device)
        self.table, self.field, self.live = table, field, pieces is None
        own = {place: shard.matrix(field) for place, shard in table.shards.items()}
        self.pieces = own if pieces is None else pieces
        return self

    def __init__(self, *args: Any) -> None:
        pass

    def __repr__(self) -> str:  # type: ignore[override]
        here = ", ".join(f"rows {p.rows} x columns {p.columns}" for p in self.pieces) or "nothing"
        return f"{type(self).__name__}('{self.table.name}', {list(self.shape)}, here: {here})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        self._refuse("pickling, which would save this rank's part alone,")

    def columns_of(self, place: ShardPlan) -> slice:
        return slice(*place.columns) if self.shape[1] == self.table.dim else slice(0, 1)

    def whole(self) -> Tensor:
        """The whole tensor, on the CPU of every rank. Collective."""
        comm = self.table.comm
        if self.table.dynamic:
            return gather_keyed(self.table, self.field, self.shape[1], self.dtype)[1]
        whole = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        for place in (place for stripe in self.table.stripes for place in stripe):
            target = whole[slice(*place.rows), self.columns_of(place)]
            if self.table.replicated:
                target.copy_(self.pieces[place][:])
                continue
            for rows in row_blocks(*target.shape):
                if place.rank == comm.rank:
                    block = self.pieces[place][rows]
                else:
                    block = torch.empty(target[rows].shape, dtype=self.dtype, device=comm.device)
                target[rows] = comm.broadcast_(block, place.rank)
        return whole

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch_private.plain_torch_functions():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self = first_of(ShardedTensor, (args, kwargs))
        if self is args[0]:
            if func in (aten.detach.default, aten.alias.default):
                return ShardedTensor(self.table, self.field, None if self.live else self.pieces)
            if self.table.dynamic and not (func is aten.copy_.default and self._is(args[1])):
                self._refuse(f"{func}, on a dynamic table,")
            if func is aten.clone.default:
                copies: dict[ShardPlan, Matrix] = {
                    place: piece[:].clone() for place, piece in self.pieces.items()
                }
                return ShardedTensor(self.table, self.field, copies)
            if func is aten.copy_.default:
                return self._copy(args[1])
            if func in (aten.zero_.default, aten.fill_.Scalar):
                value = torch.tensor(args[1] if args[1:] else 0, dtype=self.table.exact_dtype)
                return self._copy(value)
            drawn = func in (aten.normal_.default, aten.uniform_.default)
            if drawn and self.live and self.field == "weight":
                return self._draw(func is aten.normal_.default, args[1:], kwargs or {})
        self._refuse(str(func))

    def _is(self, other: object) -> bool:
        same = isinstance(other, ShardedTensor) and other.live and self.live
        return same and all(getattr(other, key) == getattr(self, key) for key in ("table", "field"))

    def _copy(self, source: Tensor) -> Self:
        if isinstance(source, ShardedTensor):
            if (
                source.table.stripes != self.table.stripes
                or source.table.dynamic != self.table.dynamic
            ):
                self._refuse("copying from a table under another plan")
            parts = source.pieces
        else:
            whole = source.expand(self.shape)
            parts = {p: whole[slice(*p.rows), self.columns_of(p)] for p in self.pieces}
        for place, part in () if self._is(source) else parts.items():
            if not self.live:
                self.pieces[place][:] = part[:]
                continue
            for rows in row_blocks(part.shape[0], part.shape[1]):
                self.table.shards[place].assign(self.field, rows, part[rows])
        self.table.squared_norm = None
        return self

    def _draw(self, normal: bool, given: Any, options: dict[str, Any]) -> Self:
        first, second = list(given) + [0.0, 1.0][len(given) :]
        generator = options.get("generator")
        seed = draw_seed() if generator is None else torch.randint(2**62, (), generator=generator)
        shared = self.table.comm.broadcast_(torch.tensor([int(seed)], device=self.device))
        if normal:
            self.table.init_weights(Distribution("normal", first, second), int(shared))
        else:
            self.table.init_weights(Distribution("uniform", first, second - first), int(shared))
        return self

    def _refuse(self, what: str) -> NoReturn:
        raise ShardwrightError(
            f"table '{self.table.name}' is sharded, so {what} is not possible. Call its module to "
            "look rows up, full_state_dict for the whole table, or save_checkpoint to save. Set "
            "dtype and device before shard(). Give torch's optimizers dense_parameters(model), and "
            "DistributedDataParallel the model that shard() was given, not one around it."
        )


def first_of(kind: type, nested: Any) -> Any:
    """The first instance of `kind` in nested lists, tuples and dicts, or None."""
    if isinstance(nested, kind):
        return nested
    if isinstance(nested, dict):
        nested = list(nested.values())
    if isinstance(nested, list | tuple):
        for item in nested:
            if (found := first_of(kind, item)) is not None:
                return found
    return None
