"""The mesh of `cluster.replicas`."""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardwright.conf.schema import ClusterConfig
from shardwright.planner.specs.cluster import shard_group_size
from shardwright.sharding.comm.communicator import Communicator


def replica_mesh(config: ClusterConfig, comm: Communicator) -> DeviceMesh | None:
    """(replicate, shard) over all ranks, or None for one replica. Collective.

    `init_device_mesh` would give its groups torch's default timeout, and not the job's.
    """
    if config.replicas == 1:
        return None
    group_size = shard_group_size(comm.size, config.replicas)
    ranks = torch.arange(comm.size, device="cpu").view(config.replicas, group_size)
    timeout = timedelta(seconds=config.timeout_seconds)
    column, _ = dist.new_subgroups_by_enumeration(ranks.T.tolist(), timeout=timeout)
    row, _ = dist.new_subgroups_by_enumeration(ranks.tolist(), timeout=timeout)
    return DeviceMesh.from_group(
        [column, row], comm.device.type, ranks, mesh_dim_names=("replicate", "shard")
    )
