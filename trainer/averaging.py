"""Averages the dense gradients over the ranks."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from shardwright.sharding.dense import dense_parameters
from shardwright.sharding.ranks import Ranks


class Averaging:
    """Call `model`, run each backward pass within `during`, and `finish` after the last.

    Over a network, DistributedDataParallel overlaps the sums with backward. Through shared memory
    there is nothing to wait for, and one flat sum is quicker.
    """

    def __init__(self, model: nn.Module, ranks: Ranks) -> None:
        self.model, self._ranks, self._views = model, ranks, {}
        if ranks.mailboxes:
            parameters = [p for p in dense_parameters(model) if p.requires_grad]
            sizes = [parameter.numel() for parameter in parameters]
            self._flat = parameters[0].new_zeros(sum(sizes))
            parts = zip(parameters, self._flat.split_with_sizes(sizes), strict=True)
            self._views = {parameter: part.view_as(parameter) for parameter, part in parts}
        elif ranks.size > 1:
            self.model = DistributedDataParallel(
                model, init_sync=False, forward_sync_buffers=False, gradient_as_bucket_view=True
            )

    def during(self, *, last: bool) -> AbstractContextManager[object]:
        if isinstance(self.model, DistributedDataParallel) and not last:
            return self.model.no_sync()
        return nullcontext()

    def finish(self) -> None:
        for parameter, view in self._views.items():
            assert parameter.grad is not None
            parameter.grad = torch.mul(parameter.grad, 1 / self._ranks.size, out=view)
        if self._views:
            self._ranks.sum_(self._flat)
