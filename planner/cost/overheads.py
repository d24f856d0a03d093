"""What a GPU holds besides a job's tensors.

The figures come from the sources of NCCL and of torch's caching allocator. None was measured.
"""

from shardwright.planner.specs.cluster import Cluster
from shardwright.units import MIB

OUTSIDE_ALLOCATOR = ("context", "nccl_buffers")
ITEMS = ("workspaces", "allocator", *OUTSIDE_ALLOCATOR)

_MATMUL_THREADS = 2  # the caller's and autograd's: each has a cuBLAS handle, with a workspace

# The caching allocator takes memory in segments, and the last of each size is partly unused.
_SEGMENT_BYTES = (2 + 20) * MIB

# To receive, NCCL has a buffer for each protocol: 512, 4,800 and 4,096 KiB. To send it has a page
# of counters. Both are rounded up to 2 MiB.
_CONNECTION_BYTES = (10 + 2) * MIB
_COLLECTIVE_CHANNELS = 24  # the most that it uses on NVSwitch hosts
_TREE_NEIGHBOURS = 2  # in the mean
_CHANNELS_BETWEEN_HOSTS = 2  # to each peer, near or far, once any peer is on another host
# All peers on other hosts share two pools, each of 16 chunks of 128 KiB for each of 32 channels.
_NETWORK_POOL_BYTES = 2 * 32 * 16 * 128 * 1024


def device_overheads(cluster: Cluster, *, prefetches: bool) -> dict[str, int]:
    """The bytes of each of `ITEMS` on every rank. A prefetch has a communicator of its own."""
    hardware = cluster.hardware
    return {
        "workspaces": _MATMUL_THREADS * hardware.workspace_bytes,
        "allocator": _SEGMENT_BYTES,
        "context": hardware.context_bytes,
        "nccl_buffers": _nccl_bytes(cluster, prefetches=prefetches),
    }


def _nccl_bytes(cluster: Cluster, *, prefetches: bool) -> int:
    """On a mesh, all ranks share an all-reduce, and a rank's row and column each have both."""
    if cluster.replicas == 1:
        return _group_bytes(
            cluster, cluster.world_size, cluster.local_ranks, 2 if prefetches else 1
        )
    return (
        _group_bytes(cluster, cluster.all_ranks, cluster.host_ranks, 0)
        + _group_bytes(cluster, cluster.world_size, cluster.local_ranks, 1)
        + _group_bytes(cluster, cluster.replicas, cluster.local_replicas, 1)
    )


def _group_bytes(cluster: Cluster, ranks: int, local_ranks: int, communicators: int) -> int:
    """A ring for all-reduce, and for all-to-all a connection to each peer on each channel."""
    if ranks == 1 or not cluster.nccl:
        return 0
    local_peers = local_ranks - 1
    all_reduce = _COLLECTIVE_CHANNELS * _CONNECTION_BYTES
    if local_ranks == ranks:
        all_to_all = local_peers * cluster.hardware.peer_channels * _CONNECTION_BYTES
    else:
        all_reduce *= 1 + _TREE_NEIGHBOURS
        all_to_all = local_peers * _CHANNELS_BETWEEN_HOSTS * _CONNECTION_BYTES + _NETWORK_POOL_BYTES
    return all_reduce + communicators * all_to_all
