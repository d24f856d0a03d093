"""Ties a lookup to its tables in the autograd graph, though no gradient flows along that edge.

So a backward pass visits the lookup just when it would have reached the unsharded weights, and
`torch.autograd.grad` for something else records nothing.
"""

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from shardwright.sharding import torch_private
from shardwright.sharding.eager import runs_eagerly
from shardwright.sharding.tables.table import Table


class GradientTargets(NamedTuple):
    """The tables whose gradients a lookup must record, and its autograd edge to their weights."""

    tables: Collection[Table]  # in the same order on all ranks
    edge: Tensor
    digest: int  # of which features learn, for the ranks to compare


class TableSource(Protocol):
    """What a lookup needs of its module."""

    tables: list[Table]  # feature i reads tables[i]

    def gradient_targets(self) -> GradientTargets:
        """For a lookup made now, given the grad mode and which weights are frozen."""


def autograd_edge(parameters: Iterable[Tensor]) -> Tensor:
    """An empty tensor that depends on `parameters`.

    It must be the first tensor among the inputs of the lookup's autograd function.
    """
    tensor: Tensor = _AutogradEdge.apply(*parameters)
    return tensor


def needs_table_gradients(ctx: Any) -> bool:
    """In the backward of a lookup's autograd function: whether the pass is to reach its tables."""
    node, _ = ctx.next_functions[0]
    return node is not None and torch_private.will_run(node)


@runs_eagerly
class _AutogradEdge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        return torch.empty(0, device="cpu")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)
