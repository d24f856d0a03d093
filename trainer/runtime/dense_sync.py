"""Averages the dense gradients over the ranks."""

from contextlib import AbstractContextManager, nullcontext
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from shardwright.sharding.comm.communicator import Ranks


class Averaging:
    """Call `model`, run each backward pass within `during`, and `finish` after the last.

    Over a network, DistributedDataParallel overlaps the sums with backward. Through shared memory
    there is nothing to wait for, and summing them all at the end is quicker.
    """

    def __init__(self, model: nn.Module, parameters: list[nn.Parameter], ranks: Ranks) -> None:
        self.model, self._ranks = model, ranks
        self._parameters = [each for each in parameters if each.requires_grad]
        if ranks.mailboxes:
            sizes = [parameter.numel() * (ranks.size > 2) for parameter in self._parameters]
            self._flat = self._parameters[0].new_zeros(sum(sizes))
            self._parts = self._flat.split_with_sizes(sizes)
        elif ranks.size > 1:
            self.model = DistributedDataParallel(
                model, init_sync=False, forward_sync_buffers=False, gradient_as_bucket_view=True
            )

    def during(self, *, last: bool) -> AbstractContextManager[object]:
        if isinstance(self.model, DistributedDataParallel) and not last:
            return self.model.no_sync()
        return nullcontext()

    def finish(self) -> None:
        ranks = self._ranks
        if ranks.mailboxes is None:
            return
        gradients = [cast(Tensor, parameter.grad) for parameter in self._parameters]
        if ranks.size == 2:
            ranks.mailboxes.average_with_the_other(gradients)
            return
        for parameter, gradient, part in zip(self._parameters, gradients, self._parts, strict=True):
            parameter.grad = torch.mul(gradient, 1 / ranks.size, out=part.view_as(gradient))
        ranks.sum_(self._flat)
