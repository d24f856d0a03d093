"""A sharded table as an `nn.Parameter`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from shardwright.errors import ShardwrightError
from shardwright.sharding.eager import runs_eagerly
from shardwright.sharding.lookup.autograd_edge import autograd_edge, needs_table_gradients
from shardwright.sharding.lookup.features import Features, KeyOrder, check_integers
from shardwright.sharding.lookup.lookup import Options
from shardwright.sharding.lookup.sequence import SequenceLookup
from shardwright.sharding.lookup.tied_linear import TiedLinear, dense_sums
from shardwright.sharding.tables.allocation import copy_tables
from shardwright.sharding.tables.table import Table
from shardwright.sharding.weights import rules  # noqa: F401  # importing registers them
from shardwright.sharding.weights.gradient import TableGradient
from shardwright.sharding.weights.module_weights import ModuleWeights
from shardwright.sharding.weights.storageless import StoragelessTensor
from shardwright.sharding.weights.tensor import ShardedTensor
from shardwright.sharding.weights.tiles import Tiles


class TableParameter(ShardedTensor, nn.Parameter):
    """Replaces a table's weight in its module, with the same name and global shape [rows, dim]."""

    def __new__(cls, table: Table, options: Options) -> Self:
        return super().__new__(cls, table)

    def __init__(self, table: Table, options: Options) -> None:
        self._options = options
        self._lookups: dict[int | None, SequenceLookup] = {}  # by their padding row
        self.requires_grad_(table.optimizer is not None)
        self._grad_handle = TableGradient(table)

    @property
    def grad(self) -> Tensor | None:
        return self._grad_handle if self.table.has_gradient else None

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if value is None:
            self.table.clear_gradient()
        elif value is not self._grad_handle:
            self.refuse("setting its gradient", "Call backward() on a loss that gives it.")

    def _assign_data(self, value: Tensor) -> None:
        if value.shape != self.shape:
            self.refuse("changing its shape", "Set that before shard().")
        if isinstance(value, StoragelessTensor) and value.dtype != self.dtype:
            self.refuse("changing its dtype", "Set that before shard().")
        self.detach().copy_(value.detach())

    def register_hook(self, hook: Any) -> NoReturn:
        self.refuse("a hook on its gradient", "Read its .grad after backward.")

    def register_post_accumulate_grad_hook(self, hook: Any) -> NoReturn:
        self.refuse("a hook on its gradient", "Read its .grad after backward.")

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copy_parameters([self], memo)
        copy: Tensor = memo[id(self)]
        return copy

    def tiles(self) -> Tiles:
        tiles = self.plain_tiles()
        if not self.learns():
            return tiles
        stub, *parts = _ReadTiles.apply(autograd_edge([self]), self.table, tiles)
        return replace(tiles, parts=dict(zip(tiles.parts, parts, strict=True)), stub=stub)

    def look_up(self, ids: Tensor, padding: int | None) -> Tensor:
        """Only the rows looked up get a gradient."""
        if self.table.remapped:
            self.refuse("indexing a dynamic or cached table", "Call its module.")
        if padding not in self._lookups:
            source = ModuleWeights([self])
            with torch.inference_mode(False):  # it is kept for later calls
                self._lookups[padding] = SequenceLookup(
                    self.table.name, source, self._options, padding=padding, gradients_wait=True
                )

        def read() -> Features:
            check_integers(ids, "ids")
            lengths = ids.new_full((1, 1), ids.numel())
            return Features(ids.reshape(-1), lengths, None, self._one_key)

        (vectors,) = self._lookups[padding](read)
        return vectors.view(*ids.shape, self.table.dim)

    @cached_property
    def _one_key(self) -> KeyOrder:
        return KeyOrder([0], 1, self.device)

    def tied_linear(self, inputs: Tensor, bias: Tensor | None) -> Tensor:
        """The gradient goes straight into the shards' buffers."""
        if self.table.remapped:
            self.refuse("a product with a dynamic or cached table", "Look up the rows to score.")
        return self._tied_linear(inputs, bias, autograd_edge([self] if self.learns() else []))

    @cached_property
    def _tied_linear(self) -> TiedLinear:
        return TiedLinear(self.table, self.tile_layout)

    def learns(self) -> bool:
        """Whether a lookup made now must record a gradient."""
        if not (torch.is_grad_enabled() and self.requires_grad):
            return False
        if self.table.optimizer is None:
            raise ShardwrightError(
                f"table '{self.table.name}' was frozen when it was sharded, so it has no optimizer "
                "state. To train it later, shard it unfrozen and freeze it afterwards."
            )
        return True


def copy_parameters(parameters: Sequence[TableParameter], memo: dict[int, Any]) -> None:
    """Put into `memo` copies with shards of their own, and a new optimizer's state. Collective."""
    for parameter in parameters:
        if parameter.table.remapped:
            parameter.refuse(
                "copying a dynamic or cached table",
                "Save a checkpoint, and load it into a new model.",
            )
    tables = copy_tables([parameter.table for parameter in parameters])
    for parameter, table in zip(parameters, tables, strict=True):
        copy = memo[id(parameter)] = TableParameter(table, parameter._options)
        copy.requires_grad_(parameter.requires_grad)


@runs_eagerly
class _ReadTiles(torch.autograd.Function):
    """Gives the stub and the parts of a table's tiles. Their gradient touches every row."""

    @staticmethod
    def forward(ctx: Any, edge: Tensor, table: Table, tiles: Tiles) -> tuple[Tensor, ...]:
        ctx.table = table
        ctx.tiles = list(tiles.parts)
        ctx.set_materialize_grads(False)
        return tiles.stub, *tiles.parts.values()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: Tensor | None, *gradients: Tensor | None) -> tuple[None, ...]:
        if needs_table_gradients(ctx):
            sums, scale = dense_sums(ctx.table)
            for tile, gradient in zip(ctx.tiles, gradients, strict=True):
                if gradient is not None:
                    sums[tile].add_(gradient, alpha=scale)
        return None, None, None
