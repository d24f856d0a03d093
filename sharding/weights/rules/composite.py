"""Ops that are written in terms of those that have a rule, as a user could write them."""

import functools
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright.sharding import torch_private
from shardwright.sharding.weights.storageless import Call, Rule, StoragelessTensor, rule


def composite(*names: str) -> Callable[[Rule], Rule]:
    """Like `rule`, for a function whose own ops on sharded tensors go to their rules."""

    def register(function: Rule) -> Rule:
        @functools.wraps(function)
        def with_rules(call: Call) -> Any:
            with torch_private.subclass_torch_functions():
                return function(call)

        return rule(*names)(with_rules)

    return register


@composite("einsum")
def _einsum(call: Call) -> Any:
    """Of two operands: a matrix product, or an element-wise one with sums."""
    equation, *operands = call.args
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    labels = inputs.split(",")
    if len(operands) != 2 or len(labels) != 2:
        return NotImplemented
    if not arrow:
        single = sorted(label for label in inputs if label.isalpha() and inputs.count(label) == 1)
        output = ("..." if "..." in inputs else "") + "".join(single)
    if not isinstance(operands[1], StoragelessTensor):
        operands.reverse()
        labels.reverse()
    other, matrix = operands
    other_labels, matrix_labels = labels
    if not matrix_labels.isalpha() or len(set(matrix_labels)) != 2:
        return NotImplemented

    if other_labels == matrix_labels and output in matrix_labels:
        summed = [axis for axis, label in enumerate(matrix_labels) if label not in output]
        return (other * matrix).sum(summed) if summed else other * matrix
    if matrix_labels[0] not in other_labels:
        matrix, matrix_labels = matrix.T, matrix_labels[::-1]
    shared, free = matrix_labels
    if other_labels.count(shared) != 1 or shared in output or free in other_labels:
        return NotImplemented
    rest = other_labels.replace(shared, "")
    product = _relabelled(other, other_labels, rest + shared) @ matrix
    return _relabelled(product, rest + free, output)


def _relabelled(tensor: Tensor, labels: str, wanted: str) -> Tensor:
    if labels == wanted:
        return tensor
    if len(labels) == 2 and labels[::-1] == wanted:
        return tensor.T
    return torch.einsum(f"{labels}->{wanted}", tensor)


@composite("addmm")
def _addmm(call: Call) -> Any:
    product = call.argument(1, "mat1") @ call.argument(2, "mat2")
    return call.args[0] * call.kwargs.get("beta", 1) + product * call.kwargs.get("alpha", 1)


@composite("mse_loss", "l1_loss")
def _distance(call: Call) -> Any:
    if any(call.kwargs.get(key) is not None for key in ("size_average", "reduce", "weight")):
        return NotImplemented
    difference = call.args[0] - call.args[1]
    losses = difference.square() if call.name == "mse_loss" else difference.abs()
    reduction = call.kwargs["reduction"]
    return losses if reduction == "none" else getattr(losses, reduction)()


@composite("cosine_similarity")
def _cosine_similarity(call: Call) -> Any:
    dim = call.argument(2, "dim", 1)
    operands = call.args[0], call.argument(1, "x2")
    shape = np.broadcast_shapes(*(operand.shape for operand in operands))
    dim = range(-len(shape), 0)[dim]  # counted from the end, it fits both operands
    if any(operand.shape[dim:][:1] != shape[dim:][:1] for operand in operands):
        return NotImplemented
    eps = call.argument(3, "eps", 1e-8)
    first, second = (F.normalize(operand, dim=dim, eps=eps) for operand in operands)
    return (first * second).sum(dim)


@composite("std_mean", "var_mean")
def _spread_and_mean(call: Call) -> Any:
    if len(call.args) > 1 and isinstance(call.args[1], bool):
        return NotImplemented
    spread = torch.std if call.name == "std_mean" else torch.var
    mean = call.args[0].mean(call.argument(1, "dim"), call.argument(3, "keepdim", False))
    return spread(*call.args, **call.kwargs), mean


@composite("narrow")
def _narrow(call: Call) -> Any:
    tensor = call.args[0]
    dim = call.argument(1, "dim")
    start = call.argument(2, "start")
    length = call.argument(3, "length")
    torch.empty(tensor.shape, device="meta").narrow(dim, start, length)  # checks the bounds
    if start < 0:
        start += tensor.shape[dim]
    span = slice(start, start + length)
    return tensor[span] if range(2)[dim] == 0 else tensor[:, span]


@composite("split", "chunk")
def _split(call: Call) -> Any:
    tensor, *others = call.args
    if torch_private.is_fully_sharding():
        tensor.refuse(
            "fully_shard of its weight",
            "Give fully_shard the tables' weights as its ignored_params: they are "
            "set(model.parameters()) - set(dense_parameters(model)).",
        )
    dim = call.argument(2, "dim", 0)
    shadows = call.function(torch.empty(tensor.shape, device="meta"), *others, **call.kwargs)
    cuts = accumulate((shadow.shape[dim] for shadow in shadows), initial=0)
    return tuple(tensor.narrow(dim, start, stop - start) for start, stop in pairwise(cuts))


@composite("renorm_")
def _renorm_in_place(call: Call) -> Any:
    return call.args[0].copy_(torch.renorm(*call.args, **call.kwargs))


@composite("rand_like", "randn_like")
def _noise(call: Call) -> Any:
    options = dict(call.kwargs)
    generator = options.pop("generator", None)
    noise = torch.empty_like(call.args[0], **options)
    draw = noise.uniform_ if call.name == "rand_like" else noise.normal_
    return draw(generator=generator)
