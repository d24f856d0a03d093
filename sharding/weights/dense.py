"""The part of a model outside its tables. Every rank holds it whole, unless FSDP2 shards it."""

from collections.abc import Iterator
from itertools import chain

import torch
from torch import nn

from shardwright.errors import ShardwrightError
from shardwright.sharding import torch_private
from shardwright.sharding.comm.communicator import Communicator
from shardwright.sharding.weights.dtensors import is_dtensor
from shardwright.sharding.weights.tensor import ShardedTensor


def dense_parameters(model: nn.Module) -> Iterator[nn.Parameter]:
    """The parameters of a sharded model that are not tables, for an ordinary optimizer.

    >>> dense = torch.optim.AdamW(sw.dense_parameters(model))
    """
    for parameter in model.parameters():
        if isinstance(parameter, ShardedTensor) or torch_private.updated_in_backward(parameter):
            continue
        yield parameter


def has_trainable_dense(model: nn.Module) -> bool:
    """Whether DistributedDataParallel has anything to sync. It refuses a model that has not."""
    return any(parameter.requires_grad for parameter in dense_parameters(model))


def refuse_dtensors(model: nn.Module) -> None:
    """Sharding gives every rank the weights of rank 0, so it must come before FSDP2."""
    for name, parameter in model.named_parameters():
        if is_dtensor(parameter):
            raise ShardwrightError(
                f"'{name}' is a DTensor already. Call shard() first, and then fully_shard with the "
                "tables' weights as its ignored_params."
            )


@torch.no_grad()
def broadcast_dense(model: nn.Module, comm: Communicator) -> None:
    """Overwrite dense parameters and buffers with rank 0's, skipping sparse ones. Collective."""
    if comm.size == 1:
        return
    for tensor in chain(dense_parameters(model), model.buffers()):
        if tensor.layout == torch.strided:
            # An expanded dimension (stride 0) is one value, which cannot be written many times.
            index = tuple(slice(1) if stride == 0 else slice(None) for stride in tensor.stride())
            unexpanded = tensor[index]
            unexpanded.copy_(comm.broadcast_(unexpanded.to(comm.device).contiguous()))
