"""Ops that take each value, or each row, by itself. Their results stay sharded."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwright.planner.plan import ShardPlan
from shardwright.sharding.weights.derived import wrap
from shardwright.sharding.weights.rules.operands import Operands, on_plain_tensors
from shardwright.sharding.weights.storageless import Call, StoragelessTensor, rule
from shardwright.sharding.weights.tensor import ShardedTensor
from shardwright.sharding.weights.tiles import Tiles, window_of

# Each is also served in place, with a trailing underscore, where torch has that form.
ELEMENTWISE = """
    abs absolute acos add addcdiv addcmul asin atan atan2 bitwise_and bitwise_not bitwise_or
    bitwise_xor ceil clamp clamp_max clamp_min clip copysign cos cosh div divide dropout elu eq erf
    erfc erfinv exp exp2 expm1 floor floor_divide fmod frac ge gelu greater gt hardtanh isclose
    isfinite isinf isnan isneginf isposinf le leaky_relu lerp less log log10 log1p log2
    log_sigmoid logical_and logical_not logical_or logical_xor logit lt masked_fill maximum minimum
    mul multiply nan_to_num ne neg negative pow reciprocal relu remainder round rsqrt rsub sgn
    sigmoid sign silu sin sinh softplus softshrink sqrt square sub subtract tan tanh true_divide
    trunc where xlogy
""".split()  # noqa: SIM905
_OPERATORS = """
    and eq floordiv invert mod or pow rand rdiv rfloordiv rmod ror rpow rsub rtruediv rxor xor
""".split()  # noqa: SIM905
_SET_BEFORE = "Pass shard() the device, or use full_state_dict for a copy on the CPU."
_NEW_VALUES = ("empty_like", "zeros_like", "ones_like", "full_like")
_CONVERSIONS = (
    "to",
    "type",
    "type_as",
    "contiguous",
    "cpu",
    "cuda",
    "float",
    "double",
    "half",
    "bfloat16",
)
_ON_TILES = (
    *ELEMENTWISE,
    *(f"__{name}__" for name in _OPERATORS),
    *_NEW_VALUES,
    "bool",
    "int",
    "long",
)
VALUE_BY_VALUE = (*_ON_TILES, *_CONVERSIONS, "clone")


@rule(*_ON_TILES)
def elementwise(call: Call) -> Any:
    """Sharded operands are gathered if they meet a plain one that has the result's size."""
    if call.name == "where" and len(call.values()) == 1:
        return NotImplemented  # it is `nonzero`
    if call.name == "empty_like" and "device" in call.kwargs:
        call.subject.refuse("to_empty()", "shard() has given it memory and initial values.")
    if call.kwargs.get("inplace"):
        call.subject.refuse(f"{call.name} with inplace=True", "Leave that argument out.")
    tensors = [value for value in call.values() if isinstance(value, Tensor)]
    shape = np.broadcast_shapes(*(tensor.shape for tensor in tensors))  # torch's imports SymPy
    whole = [tensor for tensor in tensors if tensor.shape == shape]
    if not whole or not all(isinstance(tensor, StoragelessTensor) for tensor in whole):
        return on_plain_tensors(call)
    sharded = [tensor for tensor in whole if isinstance(tensor, StoragelessTensor)]
    lead = max(sharded, key=lambda tensor: tensor.tile_layout.comm.size)
    return wrap(lead.table, tile_by_tile(call, lead))


def tile_by_tile(
    call: Call, lead: StoragelessTensor, run: Callable[[Call], Tensor] = Call.run
) -> Tiles:
    """The result of an element-wise op, in the layout of its operand `lead`."""
    layout = lead.tile_layout
    operands = Operands(call, lead.shape, layout)
    stub = run(operands.at(None))
    if stub is NotImplemented:
        lead.refuse(f"{call.name} with these operands", "Give it tensors or numbers.")
    if stub.device != lead.device:
        lead.refuse(f"{call.name}, for another device,", _SET_BEFORE)
    parts = {tile: run(operands.at(window_of(tile))) for tile in layout.local_tiles}
    return Tiles(lead.table.name, layout, parts, stub).noting(*operands.fingerprint)


@rule("clone")
def _clone(call: Call) -> Any:
    tensor = call.subject
    if isinstance(tensor, ShardedTensor) and not (tensor.requires_grad and torch.is_grad_enabled()):
        return NotImplemented  # it also clones optimizer state, and cached tables
    return wrap(tensor.table, tensor.tiles().map(Tensor.clone))


@rule(*_CONVERSIONS)
def _convert(call: Call) -> Any:
    tensor = call.args[0]
    probe = _empty_like(tensor)
    converted = call.mapped(lambda value: probe if value is tensor else _empty_like(value)).run()
    if isinstance(converted, str):  # `type()` without arguments
        return NotImplemented
    if not isinstance(tensor, StoragelessTensor):  # only the dtype of the sharded one matters
        return tensor.to(converted)
    if converted.device != probe.device:
        tensor.refuse(f"{call.name}(), to another device,", _SET_BEFORE)
    if converted.dtype == probe.dtype and not call.kwargs.get("copy"):
        return tensor
    return wrap(tensor.table, tensor.tiles().map(lambda part: part.to(converted.dtype, copy=True)))


@rule("new_tensor", "new_empty", "new_zeros", "new_ones", "new_full")
def _new_plain_tensor(call: Call) -> Any:
    first, *others = call.args
    if not isinstance(first, StoragelessTensor):
        return NotImplemented
    return call.function(_empty_like(first), *others, **call.kwargs)


def _empty_like(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return torch.empty(0, 0, dtype=value.dtype, device=value.device)


def row_by_row(tiles: Tiles, function: Callable[[Tensor], Tensor]) -> Tiles:
    """`function` maps some whole rows to as many, of any width. Collective if columns are cut."""
    tiles = tiles.with_whole_rows()
    no_rows = function(tiles.stub.reshape(0, tiles.layout.shape[1]))
    width = no_rows.shape[1]
    parts = {
        ShardPlan(tile.rank, tile.rows, (0, width)): function(part)
        for tile, part in tiles.parts.items()
    }
    layout = tiles.layout.with_whole_rows(width)
    return replace(tiles, layout=layout, parts=parts, stub=no_rows.reshape(0, 0))


def along_axis(tiles: Tiles, dim: int, function: Callable[[Tensor], Tensor]) -> Tiles:
    """`row_by_row` for `dim` 1, and the same column by column for `dim` 0."""
    if range(2)[dim] == 1:
        return row_by_row(tiles, function)
    return row_by_row(tiles.transposed(), lambda rows: function(rows.t()).t()).transposed()


@rule("normalize", "softmax", "log_softmax", "layer_norm", "rms_norm", "renorm")
def _along_one_axis(call: Call) -> Any:
    tensor, *others = call.args
    if tensor is not call.subject or any(isinstance(v, StoragelessTensor) for v in others):
        return NotImplemented
    if call.name.endswith("_norm"):
        dim = 1 if len(call.argument(1, "normalized_shape")) == 1 else None
    elif call.name == "renorm":  # its `dim` is the axis that is not summed over
        dim = 1 - range(2)[call.argument(2, "dim")]
    else:
        dim = call.argument(2, "dim", 1) if call.name == "normalize" else call.argument(1, "dim")
    if not isinstance(dim, int):
        return NotImplemented

    def function(matrix: Tensor) -> Tensor:
        result: Tensor = call.function(matrix, *others, **call.kwargs)
        return result

    tiles = call.subject.tiles().noting(call.name, *call.values()[1:])
    return wrap(tensor.table, along_axis(tiles, dim, function))
