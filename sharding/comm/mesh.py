"""The ranks of a DeviceMesh. Each row of a 2-D mesh is a shard group, with one replica of a table.

The ranks of a column hold the same shards. Payloads stay within a row or a column, but the header
of every call passes between all ranks, so that a mistake in one group raises in all.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardwright.errors import ShardwrightError
from shardwright.sharding import torch_private
from shardwright.sharding.comm.communicator import Communicator
from shardwright.sharding.comm.transport import Numbers


class SubCommunicator(Communicator):
    """The ranks of `group`, which are the `members` of `whole`: a row or a column of a mesh.

    All rows, or all columns, make the same calls together.
    """

    def __init__(self, whole: Communicator, group: dist.ProcessGroup, members: slice) -> None:
        super().__init__(whole.device, group)
        self._whole = whole
        self.members = members

    @property
    def whole(self) -> Communicator:
        return self._whole if self._name is None else self._whole.named(self._name)

    @property
    def calls(self) -> int:
        return self._whole.calls

    def agree(self, details: str, numbers: Numbers | None = None) -> Numbers:
        rows = np.zeros((self._whole.size, 0 if numbers is None else numbers.shape[1]), np.int64)
        if numbers is not None:
            rows[self.members] = numbers
        return self.whole.agree(details, rows)[self.members]

    def _is_balanced(self, details: str, send: Sequence[int], receive: Sequence[int]) -> bool:
        balanced = super()._is_balanced(details, send, receive)
        return not self.whole.on_any_rank([not balanced])[0]

    def raise_first(self, failure: ShardwrightError | None) -> None:
        self.whole.raise_first(failure)


@dataclass(frozen=True)
class MeshGroups:
    """The process groups that this rank is in. `row` and `column` are None without replicas."""

    whole: dist.ProcessGroup | None  # None: the default group
    row: dist.ProcessGroup | None = None
    column: dist.ProcessGroup | None = None

    @property
    def replicas(self) -> int:
        return 1 if self.column is None else self.column.size()

    def connect(self, whole: Communicator) -> Communicator:
        """The communicator of this rank's shard group, given that of all ranks. Collective."""
        if self.row is None or self.column is None:
            return whole
        width = self.row.size()
        position = whole.rank % width
        first = whole.rank - position
        comm = SubCommunicator(whole, self.row, slice(first, first + width))
        comm.replicas = SubCommunicator(whole, self.column, slice(position, None, width))
        return comm


def mesh_groups(mesh: DeviceMesh) -> MeshGroups:
    """Collective over the ranks of `mesh`. A mesh that cannot be used raises on each of them."""
    _check_mesh(mesh)
    if mesh.ndim == 1:
        return MeshGroups(mesh.get_group())
    if mesh.size(0) == 1:
        return MeshGroups(mesh.get_group(1))
    ranks = mesh.mesh.flatten().tolist()
    row = mesh.get_group(1)
    whole = dist.group.WORLD
    if ranks != list(range(dist.get_world_size())):
        whole = torch_private.group_among(ranks, like=row)
    return MeshGroups(whole, row, mesh.get_group(0))


def _check_mesh(mesh: DeviceMesh) -> None:
    if not isinstance(mesh, DeviceMesh):
        raise ShardwrightError(
            f"mesh must be a DeviceMesh, as from init_device_mesh, not {mesh!r:.80}"
        )
    if mesh.ndim > 2:
        raise ShardwrightError(
            f"mesh must be 1-D, or 2-D as (replicate, shard), not of shape {tuple(mesh.shape)}. "
            "Give the dimensions that the batch is split over, as in mesh['replicate', 'shard']."
        )
    if mesh.get_coordinate() is None:
        raise ShardwrightError(
            f"rank {dist.get_rank()} is not in the mesh, so it must not call shard() with it"
        )
    # Torch numbers a group's ranks in ascending order, and a column must have one number.
    ascending = all(torch.all(mesh.mesh.diff(dim=dim) > 0) for dim in range(mesh.ndim))
    if mesh.ndim == 2 and not ascending:
        raise ShardwrightError(
            "the ranks of a 2-D mesh must ascend along its rows and its columns, as those of "
            f"init_device_mesh do, but they are {mesh.mesh.tolist()!r:.200}"
        )
