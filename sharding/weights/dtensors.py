"""Dense tensors that FSDP2 has sharded, which are DTensors.

Each function also takes plain tensors. None imports DTensor into a process that has not done so.
"""

import math
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeGuard

import torch
from torch import Tensor

from shardwright.sharding import torch_private
from shardwright.sharding.comm.communicator import Communicator

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.tensor import DTensor


def is_dtensor(value: object) -> TypeGuard["DTensor"]:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local(tensor: Tensor) -> Tensor:
    """This rank's part of `tensor`, in the same memory. It may have no rows."""
    return torch_private.local_tensor(tensor) if is_dtensor(tensor) else tensor


def sharded_like(template: Tensor, part: Tensor) -> Tensor:
    """The tensor that has the shape and sharding of `template`, and `part` on this rank."""
    if not is_dtensor(template):
        return part
    return template.from_local(
        part,
        template.device_mesh,
        template.placements,
        shape=template.shape,
        stride=template.stride(),
    )


def is_first_copy(tensor: "DTensor") -> bool:
    """Whether this rank is the first of those that hold the same part of `tensor`."""
    return all(
        tensor.device_mesh.get_local_rank(dim) == 0
        for dim, placement in enumerate(tensor.placements)
        if placement.is_replicate()
    )


def whole_norms(
    tensors: Sequence[Tensor], order: float, dtype: torch.dtype | None = None
) -> Tensor:
    """Each whole tensor's norm: [tensors], the same on all ranks. Collective for DTensors.

    `dtype` is that in which the values are summed; by default their own.
    """
    positions_by_groups: dict[tuple[ProcessGroup, ...], list[int]] = {}
    parts = list(tensors)
    for position, tensor in enumerate(tensors):
        if is_dtensor(tensor):
            positions_by_groups.setdefault(_sharding_groups(tensor), []).append(position)
            part = local(tensor)
            parts[position] = part if part.numel() else part.new_zeros(1)  # else it has no maximum
    norms = list(torch_private.foreach("norm")(parts, order, dtype))
    for groups, positions in positions_by_groups.items():
        local_norms = torch.stack([norms[position] for position in positions])
        combined = _combine_norms(local_norms, order, groups)
        for position, norm in zip(positions, combined.unbind(), strict=True):
            norms[position] = norm
    return torch.stack(norms)


def _sharding_groups(tensor: "DTensor") -> tuple["ProcessGroup", ...]:
    """This rank's process group along each dimension of the mesh that splits `tensor`."""
    return tuple(
        tensor.device_mesh.get_group(dim)
        for dim, placement in enumerate(tensor.placements)
        if not placement.is_replicate()
    )


def _combine_norms(norms: Tensor, order: float, groups: Sequence["ProcessGroup"]) -> Tensor:
    """From the norms of this rank's parts, [tensors], to those of the wholes. Collective."""
    comms = [Communicator(norms.device, group).named("the norm of DTensors") for group in groups]
    if order == math.inf:
        largest = norms.double().nan_to_num(math.inf, math.inf)  # a maximum could drop a NaN
        for comm in comms:
            comm.all_reduce_max_(largest)
        return largest.to(norms.dtype)
    powers = norms.double().pow(order)
    for comm in comms:
        comm.all_reduce_(powers)
    return powers.pow(1 / order).to(norms.dtype)
