"""Ops that write to a sharded matrix. Each rank writes its own tiles, from its own arguments."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwright.sharding.tables.init import Distribution, draw_rows, draw_seed
from shardwright.sharding.weights.derived import Derived, View
from shardwright.sharding.weights.rules.elementwise import ELEMENTWISE, tile_by_tile
from shardwright.sharding.weights.rules.operands import Operands, on_plain_tensors
from shardwright.sharding.weights.storageless import (
    IN_PLACE_OPERATORS,
    Call,
    StoragelessTensor,
    rule,
)
from shardwright.sharding.weights.tensor import ShardedTensor
from shardwright.sharding.weights.tiles import all_of


def _records_gradient(call: Call) -> bool:
    tensors = (value for value in call.values() if isinstance(value, Tensor))
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def refuse_if_recorded(call: Call) -> None:
    """Refuse a write through which PyTorch would pass a gradient that may be wanted.

    Nobody wants the one through `weight.data`, or through a copy into a state dict.
    """
    target = call.subject
    root = target.base if isinstance(target, View) else target
    loads = target is root and call.name == "copy_"
    only_sets = isinstance(root, ShardedTensor) and (root.live or loads)
    if _records_gradient(call) and (target.requires_grad or not only_sets):
        call.subject.refuse(
            f"{call.name} while autograd records",
            "To set values, put it under torch.no_grad(). To compute, use the op that returns a "
            "new tensor.",
        )


@rule(*(f"{name}_" for name in ELEMENTWISE), *IN_PLACE_OPERATORS, "copy_", "fill_", "zero_")
def update(call: Call) -> Any:
    target = call.args[0]
    if not isinstance(target, StoragelessTensor):
        return on_plain_tensors(call)
    for value in call.values():
        if (
            isinstance(value, Tensor)
            and np.broadcast_shapes(value.shape, target.shape) != target.shape
        ):
            target.refuse(
                f"{call.name} with a tensor of {list(value.shape)}",
                f"Give one that broadcasts to {list(target.shape)}.",
            )
    if isinstance(target, Derived) and _records_gradient(call):
        target.set_tiles(tile_by_tile(call, target, _run_on_a_copy))
        return target
    refuse_if_recorded(call)
    with torch.no_grad():
        _write(call, target)
    return target


def _write(call: Call, target: StoragelessTensor) -> None:
    if isinstance(target, ShardedTensor) and call.name in ("copy_", "fill_", "zero_"):
        source = 0 if call.name == "zero_" else call.values()[1]
        if target.assign(source):
            return
    layout = target.tile_layout
    axes = target.axes if isinstance(target, View) else (0, 1)

    def as_matrix(operand: Tensor) -> Tensor:
        return operand.unsqueeze(1) if axes == (0,) else torch.atleast_2d(operand)

    others = replace(call, args=call.args[1:])
    operands = Operands(others, target.shape, layout, as_matrix)
    for window, values in target.writable(all_of(layout.shape)):
        own = operands.at(window).mapped(lambda value: _beside(value, values))  # noqa: B023
        call.function(values, *own.args, **own.kwargs)


def _run_on_a_copy(call: Call) -> Tensor:
    result: Tensor = call.function(call.args[0].clone(), *call.args[1:], **call.kwargs)
    return result


def _beside(value: Any, values: Tensor) -> Any:
    return value.to(values.device) if isinstance(value, Tensor) else value


@rule("normal_", "uniform_")
def _draw(call: Call) -> Any:
    """A value depends on rank 0's seed and on its position, not on the plan. Collective."""
    target = call.subject
    refuse_if_recorded(call)
    distribution = _distribution_of(call)
    own_seed = draw_seed(call.kwargs.get("generator"))
    seed = int(target.table.all_ranks.all_gather_ints([own_seed])[0, 0])
    is_table = isinstance(target, ShardedTensor) and target.live and target.field == "weight"
    if is_table and not target.table.dynamic:
        target.table.init_weights(distribution, seed)
        return target
    height, width = target.tile_layout.shape
    for window, values in target.writable(all_of((height, width))):
        for top, block in draw_rows(distribution, seed, window.rows, width, values.device):
            start = top - window.rows[0]
            values[start : start + len(block)] = block[:, slice(*window.columns)]
    return target


def _distribution_of(call: Call) -> Distribution:
    if call.name == "normal_":
        return Distribution("normal", call.argument(1, "mean", 0.0), call.argument(2, "std", 1.0))
    low = call.argument(1, "from", 0.0)
    return Distribution("uniform", low, call.argument(2, "to", 1.0) - low)
