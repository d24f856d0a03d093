"""Matrix products with a sharded matrix."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardwright.planner.plan import ShardPlan
from shardwright.sharding.lookup.tied_linear import TiedLinear
from shardwright.sharding.weights.derived import View, wrap
from shardwright.sharding.weights.rules.elementwise import row_by_row
from shardwright.sharding.weights.rules.operands import on_plain_tensors
from shardwright.sharding.weights.rules.views import as_view
from shardwright.sharding.weights.storageless import Call, StoragelessTensor, rule
from shardwright.sharding.weights.tiles import all_of


@rule("linear")
def _linear(call: Call) -> Any:
    inputs = call.argument(0, "input")
    weight = call.argument(1, "weight")
    bias = call.argument(2, "bias")
    if isinstance(weight, StoragelessTensor) and not isinstance(inputs, StoragelessTensor):
        return _with_each_ranks_inputs(inputs, weight, bias)
    if isinstance(weight, nn.Parameter) and not isinstance(weight, StoragelessTensor):
        tiles = inputs.tiles().noting(call.name, bias)
        return wrap(inputs.table, row_by_row(tiles, lambda rows: F.linear(rows, weight, bias)))
    product = _product(inputs, _transposed(weight))
    return product if bias is None else product + bias


@rule("matmul", "__rmatmul__", "mm", "mv", "_sparse_mm")
def _matmul(call: Call) -> Any:
    """A sparse operand, such as a graph's adjacency matrix, may need any row, so it gathers."""
    operands = [value for value in call.values() if value is not None]
    if len(operands) != 2 or not all(isinstance(value, Tensor) for value in operands):
        return NotImplemented
    if any(operand.layout != torch.strided for operand in operands):
        return on_plain_tensors(call)
    left, right = operands
    return _product(right, left) if call.name == "__rmatmul__" else _product(left, right)


def _transposed(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, StoragelessTensor):
        return tensor.mT if tensor.dim() > 1 else tensor
    view = as_view(tensor)
    return View(view.base, view.window, not view.transposed, (0, 1))


def _product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, of which one or both are sharded matrices."""
    if isinstance(right, StoragelessTensor):
        if isinstance(left, StoragelessTensor):
            if left.shape[1] > max(len(left), right.shape[1]):
                return _over_shared_rows(left, right)
            left = left.gathered()
        return _with_each_ranks_inputs(left, _transposed(right), None)
    assert isinstance(left, StoragelessTensor)
    if isinstance(right, nn.Parameter) and right.dim() == 2:
        return wrap(left.table, row_by_row(left.tiles(), lambda rows: rows @ right))
    return _transposed(_with_each_ranks_inputs(_transposed(right), left, None))


def _with_each_ranks_inputs(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` with a sharded `weight`, which no rank gathers. Collective."""
    assert isinstance(weight, StoragelessTensor)
    view = as_view(weight)
    whole = not view.transposed and view.window == all_of(view.base.shape)
    if whole and view.requires_grad == (view.base.requires_grad and torch.is_grad_enabled()):
        outputs = view.base.tied_linear(inputs, bias)
        if outputs is not None:
            return outputs
    tiles = weight.tiles()
    tiles.agree("a product with values")
    parts = [tiles.parts[tile] for tile in tiles.layout.local_tiles]
    return TiedLinear(weight.table, tiles.layout)(inputs, bias, tiles.stub, parts)


def _over_shared_rows(left: StoragelessTensor, right: StoragelessTensor) -> Tensor:
    """A small product of two long matrices, such as `weight.T @ weight`. Collective."""
    if left.shape[1] != len(right):
        left.refuse(f"a product of {list(left.shape)} and {list(right.shape)}", "Check the shapes.")
    height, width = len(left), right.shape[1]
    rights = right.tiles().with_whole_rows()
    lefts = left.tiles().transposed().moved_to(rights.layout.with_whole_rows(height))

    # Each stripe's term of the sum is one row of a matrix, which is gathered.
    stripes = rights.layout.stripes
    terms = {}
    for number, (right_tile,) in enumerate(stripes):
        if right_tile in rights.parts:
            (left_tile,) = lefts.layout.stripes[number]
            term = lefts.parts[left_tile].t() @ rights.parts[right_tile]
            row = ShardPlan(right_tile.rank, (number, number + 1), (0, height * width))
            terms[row] = term.view(1, -1)
    layout = replace(
        rights.layout, row_cuts=tuple(range(len(stripes) + 1)), column_cuts=(0, height * width)
    )
    stacked = replace(rights, layout=layout, parts=terms, stub=lefts.stub @ rights.stub)
    return stacked.noting(lefts.digest).gather().sum(0).view(height, width)
