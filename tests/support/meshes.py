"""Meshes for the ranks of a pool."""

from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

_by_world = WeakKeyDictionary()


def mesh_of(*shape):
    """The mesh (replicate, shard) over all ranks. It is made once for each default group."""
    meshes = _by_world.setdefault(dist.group.WORLD, {})
    if shape not in meshes:
        meshes[shape] = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard"))
    return meshes[shape]
