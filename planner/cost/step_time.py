"""Seconds that a step takes on a rank. Nothing is taken to overlap."""

from shardwright.planner.cost.hit_rates import hit_rate
from shardwright.planner.cost.traffic import Traffic
from shardwright.planner.specs.cluster import Cluster
from shardwright.planner.specs.job import Job

# How often an update in separate torch ops reads or writes each value, and how many ops it takes.
_PASSES = {"sgd": 6, "adagrad": 14, "rowwise_adagrad": 10, "adam": 20, "lamb": 40}
_CALLS_TO_COALESCE = 30
_CALLS_PER_FEATURE = 4
_CALLS_TO_BUCKETIZE = 16
_CALLS_TO_LOCATE = 60
_DISK_ROW_SECONDS = 5e-6  # to read a row and write it back, where the page cache has it
_CALLS_PER_PASS = 600  # what a forward and backward pass costs however small the model is


class CostModel:
    """Replace this to plan by other costs: the search sees only what its methods return."""

    def __init__(self, job: Job, cluster: Cluster) -> None:
        hardware = cluster.hardware
        world_size = cluster.world_size
        local_ranks = min(cluster.ranks_per_host, world_size)
        self._job = job
        self._hardware = hardware
        self._world_size = world_size
        self._one_host = local_ranks == world_size
        # Seconds for a byte to a rank of this host, and to a rank of another.
        self._intra_host = 1 / hardware.host_bandwidth
        self._inter_host = local_ranks / hardware.network_bandwidth
        # A byte of an all-to-all: some peers are on this host, and the rest share its network link.
        to_peers = (local_ranks - 1) * self._intra_host + (
            world_size - local_ranks
        ) * self._inter_host
        self._link = to_peers / world_size

    def owner_seconds(self, shard: Traffic, *, one_host: bool = False) -> float:
        """Time on the shard's rank. With `one_host`, the table's other shards share its host."""
        hardware = self._hardware
        passes = self._job.accumulation_steps
        update = shard.table.update
        vector = 4 * shard.width / hardware.memory_bandwidth
        seconds = shard.ids * (hardware.id_seconds + 2 * vector) + 2 * shard.vectors * vector
        seconds += 6 * shard.projected * shard.rows * shard.width / hardware.flops
        calls = _CALLS_PER_FEATURE * shard.table.features * passes
        if shard.table.remapped:
            seconds += shard.ids * (
                2 * hardware.id_seconds + (1 - hit_rate(shard.table)) * _DISK_ROW_SECONDS
            )
            calls += _CALLS_TO_LOCATE * passes
        if shard.fused:
            seconds += shard.touched * (hardware.row_seconds + 2 * vector)
        elif update is not None:
            moved = shard.rows if update.all_rows else shard.touched
            seconds += shard.touched * hardware.row_seconds + moved * _PASSES[update.name] * vector
            calls += _CALLS_TO_COALESCE * passes + 2 * _PASSES[update.name]
        if shard.replicated:
            return seconds + self._reduction_seconds(shard) + calls * hardware.call_seconds
        if update is not None and update.state_per_row and shard.width < shard.table.dim:
            link = self._intra_host if one_host or self._one_host else self._inter_host
            seconds += shard.touched * (4 * (shard.table.dim / shard.width - 1) * link + 3 * vector)
        return seconds + self._exchanged_bytes(shard) * self._link + calls * hardware.call_seconds

    def source_seconds(self, shard: Traffic) -> float:
        """What the shard adds to every rank, which sends it ids and assembles its results.

        Its bytes on the link count at the owner alone. Links carry both directions at once, and
        the busiest owner moves at least as much as a source does.
        """
        if shard.replicated:
            return 0
        hardware = self._hardware
        share = shard.rows / shard.table.rows
        values = shard.vectors * shard.width + shard.projected * shard.rows
        seconds = 4 * values * 4 / hardware.memory_bandwidth
        calls = float(_CALLS_PER_FEATURE)
        if share < 1:
            seconds += self._job.batch_size * shard.table.pooling * share * hardware.id_seconds
            calls += _CALLS_TO_BUCKETIZE * share
        calls *= shard.table.features * self._job.accumulation_steps
        return seconds / self._world_size + calls * hardware.call_seconds

    def base_seconds(self) -> float:
        """The dense model, its all-reduce, and the latency of the step's collectives."""
        job = self._job
        hardware = self._hardware
        seconds = job.batch_size / self._world_size * job.dense.flops / hardware.flops
        seconds += 8 * 4 * job.dense.parameters / hardware.memory_bandwidth
        seconds += _CALLS_PER_PASS * job.accumulation_steps * hardware.call_seconds
        if self._world_size > 1:
            latency = hardware.host_latency if self._one_host else hardware.network_latency
            seconds += self._all_reduce_seconds(4 * job.dense.parameters)
            seconds += (4 * job.accumulation_steps + 3) * latency
        return seconds

    def _exchanged_bytes(self, shard: Traffic) -> float:
        length_bytes = 8 if shard.table.pooled else 0
        vectors = shard.vectors * (length_bytes + 2 * self._job.wire_bytes * shard.width)
        return 8 * shard.ids + vectors + 8 * shard.projected * (shard.rows + shard.width)

    def _all_reduce_seconds(self, size: float) -> float:
        """An all-reduce, which crosses each host's network link about twice."""
        across = 0 if self._one_host else 1 / self._hardware.network_bandwidth
        return 2 * size * (1 - 1 / self._world_size) * (self._intra_host + across)

    def _reduction_seconds(self, shard: Traffic) -> float:
        """Summing a replicated table's gradients: an all-reduce, or an all-gather of rows."""
        table = shard.table
        hardware = self._hardware
        if table.update is None or self._world_size == 1:
            return 0
        size = 4 * shard.rows * shard.width
        calls = 10 * hardware.call_seconds
        if shard.rows <= table.update.dense_rows or table.projected:
            return self._all_reduce_seconds(size) + 6 * size / hardware.memory_bandwidth + calls
        gathered = table.distinct(shard.ids) * self._world_size
        byte_seconds = self._link + 6 / hardware.memory_bandwidth
        row_seconds = (4 * shard.width + 8) * byte_seconds + hardware.id_seconds
        latency = hardware.host_latency if self._one_host else hardware.network_latency
        return gathered * row_seconds + 4 * latency + calls * (2 + self._world_size)
