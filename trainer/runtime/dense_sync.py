"""Averages the dense gradients over the ranks."""

from contextlib import AbstractContextManager, nullcontext

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from shardwright.errors import ShardwrightError, listing
from shardwright.sharding.comm.communicator import Communicator
from shardwright.sharding.weights.dtensors import is_dtensor


class DenseGradSync:
    """Call `model`, run each backward pass within `during`, and `finish` after the last.

    Over a network, DistributedDataParallel overlaps the sums with backward. Through shared memory
    there is nothing to wait for, and summing them all at the end is quicker. FSDP2 averages the
    gradients of a model that it has sharded, which leaves nothing to do here.
    """

    def __init__(
        self, model: nn.Module, parameters: list[nn.Parameter], comm: Communicator
    ) -> None:
        self.model = model
        self._comm = comm.named("the averaging of the dense gradients")
        self._parameters = [p for p in parameters if p.requires_grad and not is_dtensor(p)]
        if self._parameters and comm.asynchronous:
            self.model = DistributedDataParallel(
                model,
                process_group=comm.group,
                init_sync=False,
                gradient_as_bucket_view=True,
            )
            # Torch 2.13 renamed the argument for this, but every version has the attribute.
            self.model.broadcast_buffers = False

    @property
    def in_backward(self) -> bool:
        """Whether gradients are averaged during backward, and not by `finish`."""
        return self._comm.size > 1 and (self._comm.asynchronous or not self._parameters)

    def during(self, *, last: bool) -> AbstractContextManager[object]:
        if isinstance(self.model, DistributedDataParallel) and not last:
            return self.model.no_sync()
        return nullcontext()

    def finish(self) -> None:
        if not self._parameters or self._comm.size == 1 or self._comm.asynchronous:
            return
        gradients = [grad for parameter in self._parameters if (grad := parameter.grad) is not None]
        if len(gradients) < len(self._parameters):
            raise self._unused_parameters()
        self._comm.average_(gradients)

    def _unused_parameters(self) -> ShardwrightError:
        names = {id(parameter): name for name, parameter in self.model.named_parameters()}
        unused = [names[id(parameter)] for parameter in self._parameters if parameter.grad is None]
        return ShardwrightError(
            f"a step on rank {self._comm.rank} did not use {listing(unused)}, and the other ranks "
            "wait for the gradients. Use every parameter in every pass, also for an empty input, "
            "or call requires_grad_(False) on it."
        )
