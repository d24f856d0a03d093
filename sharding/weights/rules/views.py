"""Ops that give another view of the same values: slices, the transpose, and new axes."""

import operator
from typing import Any

import torch
from torch import Tensor

from shardwright.planner.plan import Range
from shardwright.sharding.weights.derived import Derived, GatheredView, View
from shardwright.sharding.weights.rules.flat import Flat
from shardwright.sharding.weights.rules.operands import on_plain_tensors
from shardwright.sharding.weights.storageless import Call, StoragelessTensor, rule
from shardwright.sharding.weights.tiles import Window, all_of

_TRANSPOSES = ("t", "transpose", "permute")
_RESHAPES = ("squeeze", "unsqueeze", "flatten", "ravel", "view", "reshape", "expand", "expand_as")


def as_view(tensor: StoragelessTensor) -> View:
    return tensor if isinstance(tensor, View) else View(tensor, all_of(tensor.shape), False, (0, 1))


def is_basic(index: object) -> bool:
    """Whether torch answers this index of one axis with a view."""
    if isinstance(index, Tensor):
        plain = not isinstance(index, StoragelessTensor)
        return plain and not index.dim() and index.dtype != torch.bool
    return isinstance(index, slice) or (
        hasattr(index, "__index__")
        and not hasattr(index, "__len__")
        and not isinstance(index, bool)
    )


def adds_an_axis(index: Any) -> bool:
    return any(each is None for each in (index if isinstance(index, tuple) else [index]))


def index_by_axis(tensor: StoragelessTensor, index: Any) -> list[Any]:
    """One index for each axis."""
    indexes = list(index) if isinstance(index, tuple) else [index]
    gaps = [place for place, each in enumerate(indexes) if each is Ellipsis] or [len(indexes)]
    indexes = [each for each in indexes if each is not Ellipsis]
    if len(indexes) > tensor.dim() or adds_an_axis(index):
        tensor.refuse("an index that adds an axis, or has too many,", "Index rows and columns.")
    indexes[gaps[0] : gaps[0]] = [slice(None)] * (tensor.dim() - len(indexes))
    return indexes


def sliced(tensor: StoragelessTensor, indexes: list[Any]) -> View:
    """`tensor[indexes]`, with a basic index for each axis."""
    view = as_view(tensor)
    spans: list[Range] = [(0, 1), (0, 1)]
    kept = []
    for axis, size, index in zip(view.axes, view.shape, indexes, strict=True):
        if isinstance(index, slice):
            start, stop, step = index.indices(size)
            if step != 1:
                tensor.refuse("a slice with a step", "Index with torch.arange(start, stop, step).")
            spans[axis] = start, max(start, stop)
            kept.append(axis)
        elif -size <= operator.index(index) < size:
            start = operator.index(index) % size
            spans[axis] = start, start + 1
        else:
            raise IndexError(
                f"index {index} is out of range for {size} of table '{view.table.name}'"
            )
    return View(view.base, view.in_base(Window(*spans)), view.transposed, tuple(kept))


def with_more_axes(call: Call) -> Any:
    """Only a matrix can be sharded, so the op's first operand is gathered. Collective."""
    tensor, *others = call.args
    copy = tensor.gathered()
    return GatheredView.guard(call.function(copy, *others, **call.kwargs), copy, tensor)


@rule("stack", "repeat")
def _copy_into_more_axes(call: Call) -> Any:
    return on_plain_tensors(call)


@rule(*_TRANSPOSES, *_RESHAPES)
def _rearrange(call: Call) -> Any:
    """What transposes or flattens the matrix, drops an axis of size 1, or adds axes."""
    if call.args[0] is not call.subject:
        return NotImplemented
    view = as_view(call.subject)
    shadow = torch.empty(view.shape, dtype=view.dtype, device="meta")
    result = call.function(shadow, *call.args[1:], **call.kwargs)
    if result.dtype != view.dtype:
        return NotImplemented
    if call.name in _TRANSPOSES:
        probe = call.function(torch.empty(2, 3, device="meta"), *call.args[1:], **call.kwargs)
        swaps_axes = probe.shape == (3, 2)  # `permute(0, 1)` does not
        return View(view.base, view.window, view.transposed != swaps_axes, (0, 1))
    for axes in ((0, 1), (0,), (1,), ()):
        kept = tuple(view.shape[axis] for axis in axes)
        if result.shape == kept and result.numel() == view.numel():
            return View(view.base, view.window, view.transposed, axes)
    if result.dim() == 1:
        return Flat(call.subject)
    if result.shape == view.shape[::-1] and 1 in view.shape:
        return View(view.base, view.window, not view.transposed, (0, 1))
    if result.dim() > 2 or result.numel() > view.numel():
        return with_more_axes(call)
    return NotImplemented


@rule("detach")
def _detach(call: Call) -> Any:
    tensor = call.subject
    if isinstance(tensor, Derived):
        return Derived(tensor.table, tensor.tiles().map(Tensor.detach))
    if isinstance(tensor, View):
        with torch.no_grad():
            return View(tensor.base, tensor.window, tensor.transposed, tensor.axes)
    return NotImplemented
