"""The part of a model that is not sharded: every rank holds it whole."""

from collections.abc import Iterator
from itertools import chain

import torch
from torch import nn

from shardwright.sharding import torch_private
from shardwright.sharding.comm.communicator import Communicator
from shardwright.sharding.weights.tensor import ShardedTensor


def dense_parameters(model: nn.Module) -> Iterator[nn.Parameter]:
    """The parameters of a sharded model that are no tables, for an ordinary optimizer.

    >>> dense = torch.optim.AdamW(sw.dense_parameters(model))
    """
    for parameter in model.parameters():
        if not isinstance(parameter, ShardedTensor) and not torch_private.updated_in_backward(
            parameter
        ):
            yield parameter


@torch.no_grad()
def share_dense(model: nn.Module, comm: Communicator) -> None:
    """Overwrite dense parameters and buffers with rank 0's, but for sparse ones. Collective."""
    for tensor in chain(dense_parameters(model), model.buffers()) if comm.size > 1 else ():
        if tensor.layout == torch.strided:
            # An expanded dimension is one value, which cannot be written many times over.
            own = tensor[tuple(slice(None if step else 1) for step in tensor.stride())]
            own.copy_(comm.broadcast_(own.to(comm.device).contiguous()))
