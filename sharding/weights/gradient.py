"""The `.grad` of a sharded table, which works with PyTorch's own tools."""

import math
from collections.abc import Iterator
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from shardwright.sharding import torch_private
from shardwright.sharding.tables.layout import shards_by_tile
from shardwright.sharding.tables.reduction import gradient_norms, reduce_replicated, scale_gradients
from shardwright.sharding.tables.table import Table
from shardwright.sharding.weights.storageless import Call, StoragelessTensor, name_of
from shardwright.sharding.weights.tiles import Tiles, Window
from shardwright.sharding.weights.unstepped import stop_watching


class TableGradient(StoragelessTensor):
    """A handle on the gradient that a table's shards have recorded.

    It can be read like the weights. It can be changed only as `zero_grad`, `clip_grad_norm_` and
    `GradScaler` do: zeroed and scaled. Those, and its norm, need no matrix of the table's size.
    """

    def __new__(cls, table: Table) -> Self:
        return super().__new__(cls, table, (table.rows, table.dim), table.dtype)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"TableGradient('{self.table.name}')"

    def tiles(self) -> Tiles:
        """A copy, with zeros in the rows that have none. Collective for a replicated table."""
        table = self.table
        if table.remapped:
            self.refuse("reading the gradient of a dynamic or cached table", "Take its norm().")
        reduce_replicated([table], table.comm.named(f"reading the gradient of '{table.name}'"))
        parts = {}
        for tile, shard in shards_by_tile(table).items():
            rows, values = shard.gradient.as_rows()
            parts[tile] = torch.zeros_like(shard.weight).index_copy_(0, rows, values.to(self.dtype))
        stub = torch.empty(0, 0, dtype=self.dtype, device=self.device)
        return Tiles(table.name, self.tile_layout, parts, stub)

    def writable(self, window: Window) -> Iterator[tuple[Window, Tensor]]:
        self.refuse_change()

    def refuse_change(self) -> NoReturn:
        self.refuse(
            "changing its gradient",
            "That can only be zeroed, or multiplied by a number. Clip with clip_grad_norm_.",
        )

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch_private.plain_torch_functions():
            if func is torch_private.unscale_and_check:
                return _unscale(*args)
            if args and isinstance(args[0], TableGradient):
                result = args[0]._answer(Call(name_of(func), func, tuple(args), kwargs or {}))
                if result is not NotImplemented:
                    return result
        return super().__torch_function__(func, types, args, kwargs)

    def _answer(self, call: Call) -> Any:
        table = self.table
        if call.name == "detach":
            return TableGradient(table)
        if call.name == "zero_":
            table.clear_gradient()
            table.has_gradient = True
            return self
        if call.name in ("mul_", "div_") and len(call.values()) == 2:
            factor = call.values()[1]
            if isinstance(factor, Tensor) and (
                factor.numel() != 1 or isinstance(factor, StoragelessTensor)
            ):
                self.refuse_change()
            if call.name == "div_":
                factor = 1 / torch.as_tensor(factor, dtype=torch.float64)
            scale_gradients([table], factor)
            return self
        if call.name in ("norm", "linalg_vector_norm") and call.argument(2, "dim") is None:
            order = call.argument(1, "p" if call.name == "norm" else "ord")
            order = 2 if order in (None, "fro") else order
            if order != "nuc" and order > 0 and not call.argument(3, "keepdim"):
                dtype = call.kwargs.get("dtype") or table.exact_dtype
                return gradient_norms([table], float(order))[0].to(dtype)
        return NotImplemented


def _unscale(grads: list[Tensor], found_overflow: Tensor, factor: Tensor) -> None:
    """GradScaler's unscaling, with an overflow in any shard reported on every rank."""
    tables = [grad.table for grad in grads if isinstance(grad, TableGradient)]
    dense = [grad for grad in grads if not isinstance(grad, TableGradient)]
    for kind in dict.fromkeys(map(type, dense)):  # DTensors cannot share a call with plain tensors
        torch_private.unscale_and_check(
            [g for g in dense if type(g) is kind], found_overflow, factor
        )
    found_overflow.masked_fill_(gradient_norms(tables, math.inf).amax() == math.inf, 1)
    scale_gradients(tables, factor)
    for table in tables:
        if table.on_clear:  # the scaler may skip many steps, through no fault of the loop
            stop_watching(table)
