"""A sharded table as an `nn.Parameter`, whose `.grad` works with PyTorch's own tools."""

import math
from functools import cached_property
from typing import Any, NoReturn, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardwright.errors import ShardwrightError
from shardwright.sharding import torch_private
from shardwright.sharding.lookup.autograd_edge import autograd_edge
from shardwright.sharding.lookup.tied_linear import TiedLinear
from shardwright.sharding.tables.reduction import gradient_norms, scale_gradients
from shardwright.sharding.tables.table import Table
from shardwright.sharding.weights.storageless import StoragelessTensor, first_instance
from shardwright.sharding.weights.tensor import ShardedTensor
from shardwright.sharding.weights.unstepped import stop_watching

aten = torch.ops.aten


class TableParameter(ShardedTensor, nn.Parameter):
    """Replaces a table's weight in its module, with the same name and global shape [rows, dim]."""

    def __init__(self, table: Table) -> None:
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
            self._refuse("setting its gradient")

    def _assign_data(self, value: Tensor) -> None:
        if value.shape != self.shape:
            self._refuse("changing its shape")
        self.detach().copy_(value.detach())

    def register_hook(self, hook: Any) -> NoReturn:
        self._refuse("a hook on its gradient")

    def register_post_accumulate_grad_hook(self, hook: Any) -> NoReturn:
        self._refuse("a hook on its gradient")

    def __deepcopy__(self, memo: dict[int, Any]) -> NoReturn:
        self._refuse("copying its module")

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear:
            arguments = dict(zip(("input", "weight", "bias"), args, strict=False))
            arguments.update(kwargs or {})
            weight = arguments["weight"]
            if isinstance(weight, TableParameter):
                edge = autograd_edge([weight] if weight.learns() else [])
                return weight._tied_linear(arguments["input"], arguments.get("bias"), edge)
        return super().__torch_function__(func, types, args, kwargs)

    @cached_property
    def _tied_linear(self) -> TiedLinear:
        return TiedLinear(self.table)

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


class TableGradient(StoragelessTensor):
    """A handle on the gradient that a table's shards have recorded.

    It can be zeroed, scaled and measured, which is all that `zero_grad`, `clip_grad_norm_` and
    `GradScaler` do. Measuring is collective.
    """

    def __new__(cls, table: Table) -> Self:
        return super().__new__(cls, table, (table.rows, table.dim), table.dtype)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"TableGradient('{self.table.name}')"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch_private.plain_torch_functions():
            if func is torch_private.unscale_and_check:
                return _unscale(*args)
            for name in ("mul_", "div_", "zero_", "norm"):
                if func is torch_private.foreach(name):
                    return [getattr(grad, name)(*args[1:]) for grad in args[0]]
        return super().__torch_function__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self = first_instance(TableGradient, (args, kwargs))
        table, op = self.table, func.overloadpacket
        if self is args[0] and first_instance(TableGradient, args[1:]) is None:
            if op is aten.detach:
                return TableGradient(table)
            if op is aten.zero_:
                table.clear_gradient()
                table.has_gradient = True
                return self
            if op in (aten.mul_, aten.div_) and torch.as_tensor(args[1]).numel() == 1:
                factor = (
                    args[1]
                    if op is aten.mul_
                    else 1 / torch.as_tensor(args[1], dtype=torch.float64)
                )
                scale_gradients([table], factor)
                return self
            if op is aten.linalg_vector_norm and len(args) <= 2:
                order = float(args[1]) if len(args) > 1 else 2.0
                if order > 0:
                    return gradient_norms([table], order)[0].to(table.exact_dtype)
        self._refuse(str(func))

    def _refuse(self, what: str) -> NoReturn:
        raise ShardwrightError(
            f"the gradient of table '{self.table.name}' is sharded, so {what} is not possible. "
            "Give torch's optimizers dense_parameters(model), and step tables with "
            "get_fused_optimizers(model)."
        )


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
