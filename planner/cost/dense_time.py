"""Seconds that the dense model takes in a step: to compute, to sum gradients, and to update."""

from shardwright.planner.cost import fsdp, heap, links
from shardwright.planner.cost.parts import StepTime
from shardwright.planner.specs.cluster import Cluster
from shardwright.planner.specs.job import DenseModel, Job

_CALLS_PER_PASS = 100  # for the loss and autograd, however small the model is
_CALLS_PER_PARAMETER = 9  # tensor, in a pass
_CALLS_TO_SUM = 15
_CALLS_TO_UPDATE = 20
_ACTIVATION_SWEEPS = 4  # reads and writes of each saved byte, where a model lists no buffers
_BUFFER_SWEEPS = 8
_CAST_SWEEPS = 1  # more, in a narrow type
_SCRATCH_SWEEPS = 6  # to transpose and mask a layer's output takes as long as so many
_PAIR_SWEEPS = 3
_WEIGHT_SWEEPS = 2  # in a pass
_PACKING_SWEEPS = 6  # more, where our MLP kernels pack and transpose the weights
_SUM_SWEEPS = 1  # over a gradient, to add another rank's to it
# `Hardware.mlp_flops` includes the packing, and ReLUs pass fewer values once training has begun.
_MLP_SHARE = 0.6
_BACKWARD_SHARE = 2 / 3
_LAST_BUCKET_BYTES = 25 * 2**20  # of DistributedDataParallel, which leaves when backward has ended
_CALLS_PER_FSDP_COLLECTIVE = 200  # with FSDP2's hooks, and the optimizer's calls on DTensors
_FSDP_CPU_SWEEPS = 20  # FSDP2's copy and gloo's, each into new pages that must be faulted in


def dense_time(job: Job, cluster: Cluster) -> StepTime:
    dense = job.dense
    hardware = cluster.hardware
    if not dense.parameters:
        return StepTime()
    update_bytes = 4 * dense.update_sweeps * fsdp.local_values(dense, cluster.world_size)
    update_calls = _CALLS_TO_UPDATE + dense.update_calls * len(dense.sizes)
    return StepTime(
        dense_compute=_compute_seconds(job, cluster),
        dense_sync=_sync_seconds(job, cluster),
        updates=update_bytes / hardware.sweep_bandwidth + update_calls * hardware.call_seconds,
    )


def overlapped_seconds(job: Job, cluster: Cluster) -> float:
    """Of the dense layers that run while vectors and gradients travel."""
    samples = job.group_batch / cluster.world_size
    return samples * job.dense.overlapped_flops / cluster.hardware.flops_in(job.dense.precision)


def hidden_sync_seconds(job: Job, cluster: Cluster) -> float:
    """Of the sum of dense gradients that passes during the last backward pass."""
    size = job.dense.bucket_bytes * job.dense.parameters
    if not cluster.uses_ddp or job.dense.sharded or size <= _LAST_BUCKET_BYTES:
        return 0
    early = links.all_links(cluster).all_reduce(size - _LAST_BUCKET_BYTES).total
    return min(early, _BACKWARD_SHARE * _compute_seconds(job, cluster) / job.accumulation_steps)


def _compute_seconds(job: Job, cluster: Cluster) -> float:
    dense = job.dense
    hardware = cluster.hardware
    samples = job.group_batch / cluster.world_size
    passes = job.accumulation_steps
    sample_seconds = (dense.flops - dense.mlp_flops) / hardware.flops_in(dense.precision)
    sample_seconds += _MLP_SHARE * dense.mlp_flops / hardware.mlp_flops_in(dense.precision)
    weight_sweeps = _WEIGHT_SWEEPS + (_PACKING_SWEEPS if dense.scratch else 0)
    swept_bytes = samples * _swept_bytes(dense) + passes * 4 * weight_sweeps * dense.parameters
    calls = passes * (_CALLS_PER_PASS + _CALLS_PER_PARAMETER * len(dense.sizes))
    seconds = samples * sample_seconds + swept_bytes / hardware.sweep_bandwidth
    seconds += calls * hardware.call_seconds
    if not cluster.accelerated:
        seconds += (
            passes * heap.mapped_bytes(job, cluster, samples / passes) / hardware.fault_bandwidth
        )
    return seconds


def _swept_bytes(dense: DenseModel) -> float:
    """What a pass reads and writes for one sample, outside matrix products."""
    if dense.buffers:
        size: float = _BUFFER_SWEEPS * sum(dense.buffers)
    else:
        size = _ACTIVATION_SWEEPS * dense.activation_bytes
    size += _SCRATCH_SWEEPS * sum(dense.scratch)
    size += 4 * _PAIR_SWEEPS * dense.pairs
    if dense.precision in ("bf16", "fp16"):
        size += _CAST_SWEEPS * sum(dense.buffers)
    return size


def _sync_seconds(job: Job, cluster: Cluster) -> float:
    if cluster.all_ranks == 1:
        return 0
    if job.dense.sharded:
        return _fsdp_seconds(job, cluster)
    everyone = links.all_links(cluster)
    size = job.dense.bucket_bytes * job.dense.parameters
    summing = _SUM_SWEEPS * size / cluster.hardware.sweep_bandwidth
    summing += _CALLS_TO_SUM * cluster.hardware.call_seconds
    return everyone.all_reduce(size).total + 2 * everyone.latency + summing


def _fsdp_seconds(job: Job, cluster: Cluster) -> float:
    """In each pass, a block is gathered twice and the root once, and both scatter gradients.

    Either collective moves half of what an all-reduce does, but gloo scatters by all-reduce.
    """
    dense = job.dense
    hardware = cluster.hardware
    world_size = cluster.world_size
    replicas = cluster.replicas
    group = links.shard_group_links(cluster)
    nccl = cluster.accelerated and cluster.nccl
    root = fsdp.padded_values(dense.root, world_size)
    blocks = sum(fsdp.padded_values(block, world_size) for block in dense.blocks)
    gathered = dense.bucket_bytes * (root + 2 * blocks)
    scattered = dense.bucket_bytes * (root + blocks)
    seconds = group.all_reduce((gathered + scattered * (1 if nccl else 2)) / 2).total
    # Replicas all-reduce each rank's part of the gradients.
    to_replicas = 2 * scattered / world_size * (1 - 1 / replicas)
    seconds += links.replica_links(cluster).all_to_all(to_replicas).total
    sweeps = 2 if cluster.accelerated else _FSDP_CPU_SWEEPS
    seconds += sweeps * (gathered + scattered) / hardware.sweep_bandwidth
    latency = group.latency if nccl else hardware.network_latency  # gloo always uses TCP
    collectives = 2 + 3 * len(dense.blocks)
    if replicas > 1:
        collectives += 1 + len(dense.blocks)
    seconds += collectives * (latency + _CALLS_PER_FSDP_COLLECTIVE * hardware.call_seconds)
    return job.accumulation_steps * seconds
