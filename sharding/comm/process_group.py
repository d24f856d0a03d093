"""Transports over torch's backends."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwright.errors import CommunicationError
from shardwright.sharding import torch_private
from shardwright.sharding.comm.transport import Finish, Transport


class GroupTransport(Transport):
    """A process group's own backend, such as NCCL, for tensors on `device`."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self._group = weakref.ref(group)  # so that `destroy_process_group` frees it
        self._is_default = group is dist.group.WORLD
        self._rank_and_size = group.rank(), group.size()
        self._device = device

    @property
    def group(self) -> dist.ProcessGroup:
        """The default group may have been destroyed and made anew, with the same ranks."""
        group = dist.group.WORLD if self._is_default else self._group()
        if group is None or (group.rank(), group.size()) != self._rank_and_size:
            raise CommunicationError("the process group of this model has been destroyed")
        return group

    def all_to_all(
        self, message: Tensor, buffer: Tensor, send: Sequence[int], receive: Sequence[int]
    ) -> Finish:
        work: Any = dist.all_to_all_single(
            buffer, message, list(receive), list(send), group=self.group, async_op=True
        )
        finish: Finish = work.wait
        return finish

    def exchange_on_host(
        self, message: Tensor, send: Sequence[int], receive: Sequence[int]
    ) -> Tensor:
        return super().exchange_on_host(message.to(self._device), send, receive).cpu()

    def all_reduce_(self, tensor: Tensor) -> None:
        dist.all_reduce(tensor, group=self.group)

    def all_reduce_max_(self, tensor: Tensor) -> None:
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self.group)

    def broadcast_(self, tensor: Tensor, source: int) -> None:
        dist.broadcast(tensor, group=self.group, group_src=source)


class GlooTransport(Transport):
    """TCP connections between the CPUs of a group's ranks, which nothing else uses.

    So no message of ours can meet one of DistributedDataParallel's, in whatever order they come.
    """

    def __init__(self, group: dist.ProcessGroup, name: str, timeout: float) -> None:
        self._backend = torch_private.gloo_backend(group, name, timeout)

    def all_to_all(
        self, message: Tensor, buffer: Tensor, send: Sequence[int], receive: Sequence[int]
    ) -> Finish:
        finish: Finish = self._backend.alltoall_base(buffer, message, receive, send).wait
        return finish

    def all_reduce_(self, tensor: Tensor) -> None:
        self._backend.allreduce([tensor]).wait()
