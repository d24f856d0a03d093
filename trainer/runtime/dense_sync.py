"""Averages the dense gradients over the ranks."""

from contextlib import AbstractContextManager, nullcontext
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from shardwright.sharding.comm.communicator import Communicator


class DenseGradSync:
    """Call `model`, run each backward pass within `during`, and `finish` after the last.

    Over a network, DistributedDataParallel overlaps the sums with backward. Through shared memory
    there is nothing to wait for, and summing them all at the end is quicker.
    """

    def __init__(
        self, model: nn.Module, parameters: list[nn.Parameter], comm: Communicator
    ) -> None:
        self.model = model
        self._comm = comm
        self._parameters = [parameter for parameter in parameters if parameter.requires_grad]
        if comm.shared_memory:
            if comm.size > 2:  # a pair of ranks averages in place, with no bucket
                sizes = [parameter.numel() for parameter in self._parameters]
                self._bucket = self._parameters[0].new_zeros(sum(sizes))
                self._views = self._bucket.split_with_sizes(sizes)
        elif comm.size > 1:
            self.model = DistributedDataParallel(
                model, init_sync=False, forward_sync_buffers=False, gradient_as_bucket_view=True
            )

    def during(self, *, last: bool) -> AbstractContextManager[object]:
        if isinstance(self.model, DistributedDataParallel) and not last:
            return self.model.no_sync()
        return nullcontext()

    def finish(self) -> None:
        comm = self._comm
        if comm.shared_memory is None:
            return
        gradients = [cast(Tensor, parameter.grad) for parameter in self._parameters]
        if comm.size == 2:
            comm.shared_memory.average_pair_(gradients)
            return
        for parameter, gradient, view in zip(self._parameters, gradients, self._views, strict=True):
            parameter.grad = torch.mul(gradient, 1 / comm.size, out=view.view_as(gradient))
        comm.all_reduce_(self._bucket)
