"""Sums, norms and other statistics. Their results are plain tensors, the same on all ranks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from shardwright.planner.plan import ShardPlan
from shardwright.sharding.weights.rules.elementwise import along_axis, elementwise
from shardwright.sharding.weights.rules.operands import on_plain_tensors
from shardwright.sharding.weights.storageless import Call, StoragelessTensor, rule
from shardwright.sharding.weights.tiles import Tiles, window_of

Reduce = Callable[..., Tensor]  # takes a matrix, `dim` and `keepdim`

# Each gives the same when it is applied again to its own results for the parts of a row.
_ASSOCIATIVE: dict[str, Reduce] = {
    "sum": torch.sum,
    "amax": torch.amax,
    "amin": torch.amin,
    "any": torch.any,
    "all": torch.all,
    "logsumexp": torch.logsumexp,
}
# The name by which each of these takes its order.
_NORMS = {"norm": "p", "linalg_norm": "ord", "linalg_vector_norm": "ord"}
STATISTICS = (*_ASSOCIATIVE, *_NORMS, "mean", "count_nonzero", "max", "min", "var", "std", "histc")


def _reduce(tiles: Tiles, axes: Sequence[int], reduce: Reduce) -> Tensor:
    """A matrix in which `axes` have a size of 1. Collective.

    Each tile is reduced by itself, the small results are gathered, and they are reduced again.
    """
    layout = tiles.layout
    cuts = [layout.row_cuts, layout.column_cuts]
    spans = [{span: span for span in pairwise(own)} for own in cuts]
    for axis in axes:
        spans[axis] = {span: (number, number + 1) for number, span in enumerate(spans[axis])}
        cuts[axis] = tuple(range(len(cuts[axis])))

    def along_axes(matrix: Tensor) -> Tensor:
        for axis in sorted(axes, reverse=True):  # by row first, so that no sum is very long
            matrix = reduce(matrix, dim=axis, keepdim=True)
        return matrix

    partials = replace(
        tiles,
        layout=replace(layout, row_cuts=cuts[0], column_cuts=cuts[1]),
        parts={
            ShardPlan(tile.rank, spans[0][tile.rows], spans[1][tile.columns]): along_axes(part)
            for tile, part in tiles.parts.items()
        },
        stub=reduce(tiles.stub.reshape(0, 1), dim=1, keepdim=True).reshape(0, 0),
    )
    return along_axes(partials.noting(axes).gather())


def _axes(dim: Any) -> list[int]:
    dims = [dim] if isinstance(dim, int) else dim
    return sorted({range(2)[each] for each in dims or (0, 1)})


def _statistic(
    call: Call, dim: Any, keepdim: bool, compute: Callable[[Tiles, list[int]], Tensor]
) -> Tensor:
    """Narrow floats are widened for `compute`, since its partial results would be rounded."""
    tensor = call.subject
    dtype = call.kwargs.get("dtype") or tensor.dtype
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
    tiles = tensor.tiles().noting(call.name, *call.values()[1:]).map(lambda part: part.to(wide))
    axes = _axes(dim)
    result = compute(tiles, axes)
    if dtype.is_floating_point and result.is_floating_point():
        result = result.to(dtype)
    return result if keepdim else result.squeeze(axes)


def _count(tiles: Tiles, axes: Sequence[int]) -> int:
    return math.prod(tiles.layout.shape[axis] for axis in axes)


def _mean(tiles: Tiles, axes: list[int]) -> Tensor:
    return _reduce(tiles, axes, torch.sum) / _count(tiles, axes)


def _count_nonzero(tiles: Tiles, axes: list[int]) -> Tensor:
    return _reduce(tiles.map(lambda part: part != 0), axes, torch.sum)


@rule(*_ASSOCIATIVE, "mean", "count_nonzero")
def _simple(call: Call) -> Any:
    compute = {"mean": _mean, "count_nonzero": _count_nonzero}.get(call.name)
    compute = compute or partial(_reduce, reduce=_ASSOCIATIVE[call.name])
    dim = call.argument(1, "dim", call.kwargs.get("axis"))
    keepdim = call.argument(2, "keepdim", call.kwargs.get("keepdims", False))
    return _statistic(call, dim, keepdim, compute)


@rule("max", "min")
def _extreme(call: Call) -> Any:
    if len(call.values()) == 1:
        return _statistic(call, None, False, partial(_reduce, reduce=_ASSOCIATIVE[f"a{call.name}"]))
    if isinstance(call.argument(1, "other"), Tensor):
        return elementwise(call)
    return getattr(torch.return_types, call.name)(
        [
            _along_one_axis(call, lambda result: result.values),
            _along_one_axis(call, lambda result: result.indices),
        ]
    )


@rule("argmax", "argmin")
def _position(call: Call) -> Any:
    if call.argument(1, "dim") is None:
        call.subject.refuse(f"{call.name} over all values", "Give it a dim.")
    return _along_one_axis(call, lambda result: result)


def _along_one_axis(call: Call, pick: Callable[[Any], Tensor]) -> Tensor:
    """For an op that needs whole rows or columns. `pick` takes one tensor from its result."""
    dim = call.argument(1, "dim")
    tiles = call.subject.tiles().noting(call.name, dim)
    tiles = along_axis(tiles, dim, lambda matrix: pick(call.function(matrix, dim, keepdim=True)))
    result = tiles.gather()
    return result if call.argument(2, "keepdim", False) else result.squeeze(dim)


@rule("histc")
def _histogram(call: Call) -> Any:
    bins = call.argument(1, "bins", 100)
    low = call.argument(2, "min", 0)
    high = call.argument(3, "max", 0)
    with torch.no_grad():
        tiles = call.subject.tiles().noting(call.name, bins, low, high)
        if low == high:
            low, high = (_reduce(tiles, [0, 1], end).item() for end in (torch.amin, torch.amax))
            if not math.isfinite(high - low):
                call.subject.refuse("histc of values that are not finite", "Give it a min and max.")
        counts = tiles.stub.new_zeros(bins)
        for part in tiles.parts.values():
            counts += torch.histc(part, bins, low, high)
        comm, _ = tiles.agree("a histogram")
        return comm.all_reduce_(counts)


@rule(*_NORMS)
def _norm(call: Call) -> Any:
    order = call.argument(1, _NORMS[call.name])
    dim = call.argument(2, "dim")
    of_matrix = call.name == "linalg_norm" and len(_axes(dim)) == 2
    if order == "nuc" or (of_matrix and order not in (None, "fro")):
        call.subject.refuse(f"the matrix norm of order {order}", "Use torch.linalg.vector_norm.")
    order = 2 if order in (None, "fro") else order

    def compute(tiles: Tiles, axes: list[int]) -> Tensor:
        if order == 0:
            return _count_nonzero(tiles, axes).to(tiles.stub.dtype)
        return _reduce(tiles, axes, partial(torch.linalg.vector_norm, ord=order))

    return _statistic(call, dim, call.argument(3, "keepdim", False), compute)


@rule("var", "std")
def _spread(call: Call) -> Any:
    dim = call.argument(1, "dim")
    unbiased = call.argument(2, "unbiased", True)
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    correction = call.kwargs.get("correction", int(unbiased))

    def compute(tiles: Tiles, axes: list[int]) -> Tensor:
        means = _mean(tiles, axes)
        squares = {t: (part - window_of(t).of(means)).square() for t, part in tiles.parts.items()}
        stub = tiles.stub - means[:0, :0]
        total = _reduce(replace(tiles, parts=squares, stub=stub), axes, torch.sum)
        variance = total / max(0, _count(tiles, axes) - correction)
        return variance if call.name == "var" else variance.sqrt()

    return _statistic(call, dim, call.argument(3, "keepdim", False), compute)


@rule("equal", "allclose")
def _compare(call: Call) -> Any:
    first, second = call.args[:2]
    if first.shape != second.shape or not all(
        isinstance(t, StoragelessTensor) for t in (first, second)
    ):
        return on_plain_tensors(call)
    compare = torch.eq if call.name == "equal" else torch.isclose
    matches = Call(compare.__name__, compare, call.args, call.kwargs).apply_rule()
    return bool(_reduce(matches.tiles(), [0, 1], torch.all))
