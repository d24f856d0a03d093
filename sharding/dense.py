"""The part of a model that is not sharded: every rank holds it whole."""

from collections.abc import Iterator
from itertools import chain

import torch
from torch import Tensor, nn

from shardwright.planner.errors import ShardwrightError
from shardwright.sharding import private
from shardwright.sharding.ranks import Ranks
from shardwright.sharding.tensor import ShardedTensor


def dense_parameters(model: nn.Module) -> Iterator[nn.Parameter]:
    """The parameters of a sharded model that are no tables, for an ordinary optimizer.

    >>> dense = torch.optim.AdamW(sw.dense_parameters(model))
    """
    for parameter in model.parameters():
        if not isinstance(parameter, ShardedTensor) and not private.updated_in_backward(parameter):
            yield parameter


def materialise_dense(model: nn.Module, tables: list[nn.Parameter], device: torch.device) -> None:
    """Give memory and first values to whatever is on the meta device, except `tables`."""
    skipped = {id(table) for table in tables}
    paths = {module: path for path, module in model.named_modules()}
    real: dict[Tensor, Tensor] = {}

    def materialise(module: nn.Module) -> None:
        own = chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False))
        empty = [(name, t) for name, t in own if t.is_meta and id(t) not in skipped]
        if not empty:
            return
        # MultiheadAttention and its kin have the underscore.
        reset = getattr(module, "reset_parameters", getattr(module, "_reset_parameters", None))
        if reset is None:
            raise ShardwrightError(
                f"'{empty[0][0]}' of '{paths[module] or 'the model'}' is on the meta device, and "
                f"{type(module).__name__} has no reset_parameters() to give it values. Build only "
                "the tables on the meta device."
            )
        for name, tensor in empty:
            new = torch.zeros_like(tensor, device=device)
            if isinstance(tensor, nn.Parameter):
                new = nn.Parameter(new, tensor.requires_grad)
            setattr(module, name, real.setdefault(tensor, new))
        reset()

    model.apply(materialise)  # children first, as in construction


@torch.no_grad()
def share_dense(model: nn.Module, ranks: Ranks) -> None:
    """Overwrite dense parameters and buffers with rank 0's. Collective."""
    for tensor in chain(dense_parameters(model), model.buffers()):
        tensor.copy_(ranks.broadcast_(tensor.detach().to(ranks.device).contiguous()))
