"""The sharded tensors that ops on a table give: new values, and views."""

import functools
from collections.abc import Iterator
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from shardwright.sharding import torch_private
from shardwright.sharding.eager import runs_eagerly
from shardwright.sharding.tables.layout import Layout, layout_of, tile_of
from shardwright.sharding.tables.table import Matrix, Table
from shardwright.sharding.weights.foreign import refuse_foreign_gradient
from shardwright.sharding.weights.storageless import StoragelessTensor, is_in_place, name_of
from shardwright.sharding.weights.tensor import ShardedTensor
from shardwright.sharding.weights.tiles import Tiles, Window

_FOR_A_GRADIENT = "Do that on the rows that you take from it, or read the weight's .grad."


def wrap(table: Table, tiles: Tiles) -> StoragelessTensor:
    """What is like the table's own weights becomes a `ShardedTensor`, which can be saved."""
    like_weights = tiles.stub.dtype == table.dtype and not tiles.stub.requires_grad
    own = layout_of(table)
    if not like_weights or tiles.layout != own or tiles.layout.comm.size != own.comm.size:
        return Derived(table, tiles)
    parts: dict[Any, Matrix] = {place: tiles.parts[tile_of(table, place)] for place in table.shards}
    tensor = ShardedTensor(table, "weight", parts)
    tensor.digest = tiles.digest
    return tensor


class Result(StoragelessTensor):
    """Autograd follows its tiles. The tensor itself only says whether they have a gradient."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone()

    def note_gradient(self, learns: bool) -> None:
        if learns and not self.requires_grad:
            self.requires_grad_()
            Tensor.register_hook(self, functools.partial(refuse_foreign_gradient, self.table))

    def register_hook(self, hook: Any) -> NoReturn:
        self.refuse("a hook on the gradient of a result", _FOR_A_GRADIENT)

    def retain_grad(self) -> NoReturn:
        self.refuse("retain_grad() on a result", _FOR_A_GRADIENT)

    def as_flagged(self, tiles: Tiles) -> Tiles:
        """`tiles`, with a gradient only if `requires_grad` says so, which a user may change."""
        if not self.requires_grad:
            return tiles.map(Tensor.detach) if tiles.stub.requires_grad else tiles
        if torch.is_grad_enabled() and not tiles.stub.requires_grad:
            self.refuse("a gradient for a copy of its weights", "Compute with the parameter.")
        return tiles


class Derived(Result):
    """A matrix with values of its own."""

    def __new__(cls, table: Table, tiles: Tiles) -> Self:
        self = super().__new__(cls, table, tiles.layout.shape, tiles.stub.dtype)
        self.set_tiles(tiles)
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"a sharded tensor of {list(self.shape)}, from table '{self.table.name}'"

    def set_tiles(self, tiles: Tiles) -> None:
        self._tiles = tiles
        self.note_gradient(tiles.stub.requires_grad)

    @property
    def tile_layout(self) -> Layout:
        return self._tiles.layout

    def tiles(self) -> Tiles:
        return self.as_flagged(self._tiles)

    def writable(self, window: Window) -> Iterator[tuple[Window, Tensor]]:
        return self._tiles.pieces(window)


class View(Result):
    """A `window` of the matrix `base`, perhaps `transposed`, and then with only the `axes` kept.

    The others have a size of 1. A view with fewer than two axes is gathered for any op that reads.
    """

    base: StoragelessTensor
    window: Window
    transposed: bool
    axes: tuple[int, ...]

    def __new__(
        cls, base: StoragelessTensor, window: Window, transposed: bool, axes: tuple[int, ...]
    ) -> Self:
        matrix_shape = (window.transposed() if transposed else window).shape
        self = super().__new__(cls, base.table, [matrix_shape[axis] for axis in axes], base.dtype)
        self.base = base
        self.window = window
        self.transposed = transposed
        self.axes = axes
        self.note_gradient(base.requires_grad and torch.is_grad_enabled())
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"a view of {list(self.shape)}, into {self.base!r}"

    @property
    def tile_layout(self) -> Layout:
        layout = self.base.tile_layout.window(*self.window)
        return layout.transposed() if self.transposed else layout

    def _base_tiles(self) -> Tiles:
        with torch.set_grad_enabled(self.requires_grad and torch.is_grad_enabled()):
            tiles = self.base.tiles()
        return self.as_flagged(tiles)

    def tiles(self) -> Tiles:
        tiles = self._base_tiles().window(self.window)
        return tiles.transposed() if self.transposed else tiles

    def gathered(self) -> Tensor:
        matrix = self._base_tiles().gather(self.window)
        return (matrix.t() if self.transposed else matrix).reshape(self.shape)

    def guard_view(self, result: Any, copy: Tensor) -> Any:
        return GatheredView.guard(result, copy, self)

    def in_base(self, window: Window) -> Window:
        """Where a window of this view's matrix lies."""
        window = window.transposed() if self.transposed else window
        return window.moved(self.window.rows[0], self.window.columns[0])

    def writable(self, window: Window) -> Iterator[tuple[Window, Tensor]]:
        for inner, values in self.base.writable(self.in_base(window)):
            own = inner.within(self.window)
            yield (own.transposed(), values.t()) if self.transposed else (own, values)


@runs_eagerly
class GatheredView(Tensor):
    """A plain tensor that would be a view of a table if that were not sharded, but is a copy."""

    source: StoragelessTensor

    @staticmethod
    def guard(result: Any, copy: Tensor, source: StoragelessTensor) -> Any:
        """`result`, made read-only if it is a view of `copy`, which was gathered from `source`."""
        if type(result) is not Tensor or result.layout != torch.strided:
            return result
        if result.untyped_storage() is not copy.untyped_storage():
            return result
        view = result.as_subclass(GatheredView)
        view.source = source
        return view

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, StoragelessTensor) for kind in types):
            return NotImplemented
        with torch_private.plain_torch_functions():
            first = args[0] if args else None
            if not isinstance(first, GatheredView) or name_of(func) == "_base":
                return func(*args, **(kwargs or {}))
            if is_in_place(name_of(func)):
                first.refuse_write(name_of(func))
            return cls.guard(func(*args, **(kwargs or {})), first, first.source)

    def refuse_write(self, op: str) -> NoReturn:
        self.source.refuse(
            f"{op} on a reshaped row or matrix", "Write before reshaping, as in weight[0] = x."
        )
