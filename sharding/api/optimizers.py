"""`get_fused_optimizers`: all sharded tables of a model as one `torch.optim.Optimizer`."""

import sys

import torch
from torch import nn

from shardwright.sharding.optim.fused import FusedOptimizer
from shardwright.sharding.state_dict import table_parameters


def get_fused_optimizers(model: nn.Module) -> torch.optim.Optimizer:
    """One optimizer for all sharded tables anywhere in `model`.

    >>> tables = sw.get_fused_optimizers(model)
    >>> loss.backward()
    >>> tables.step()
    >>> tables.zero_grad()

    Call it after `shard`, which gave each table its `TableOptimizer`. Tables change only in this
    optimizer's `step()`, never during backward.

    It has a parameter group for each table that is not frozen, and its `state_dict()` is keyed by
    the table's path in the model. `step()` is collective. Modules that TorchRec has sharded are
    collected too, though TorchRec updates those during backward.
    """
    trainable = {
        path: p for path, p in table_parameters(model).items() if p.table.optimizer is not None
    }
    if "torchrec" in sys.modules:
        from shardwright.sharding.integrations.torchrec.optimizer import (
            JointOptimizer,
            fused_modules,
        )

        torchrec_modules = fused_modules(model)
        if torchrec_modules:
            return JointOptimizer(trainable, torchrec_modules)
    return FusedOptimizer(trainable)
