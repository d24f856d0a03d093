"""Seconds that a step takes on a rank. Nothing is taken to overlap."""

from shardwright.planner.cost.hit_rates import hit_rate
from shardwright.planner.cost.traffic import Traffic
from shardwright.planner.specs.cluster import Cluster
from shardwright.planner.specs.job import Job

# How often an update in separate torch ops reads or writes each value, and how many ops it takes.
_PASSES = {"sgd": 6, "adagrad": 14, "rowwise_adagrad": 10, "adam": 20, "lamb": 40}
_CALLS_TO_COALESCE, _CALLS_A_LANE, _CALLS_TO_STRIPE = 30, 4, 16
_CALLS_TO_LOCATE = 60
_DISK_ROW_SECONDS = 5e-6  # to read a row and write it back, where the page cache has it
_CALLS_A_PASS = 600  # what a forward and backward pass costs however small the model is


class CostModel:
    """Replace this to plan by other costs: the search sees only what its methods return."""

    def __init__(self, job: Job, cluster: Cluster) -> None:
        self._job, self._speed, self._ranks = job, cluster.hardware, cluster.world_size
        local = min(cluster.ranks_per_host, self._ranks)
        self._inside, self._outside = (
            1 / self._speed.host_bandwidth,
            local / self._speed.network_bandwidth,
        )
        # A byte of an all-to-all: some peers are on this host, and the rest share its network link.
        self._link = (
            (local - 1) * self._inside + (self._ranks - local) * self._outside
        ) / self._ranks
        self._one_host = local == self._ranks

    def owner_seconds(self, shard: Traffic, *, one_host: bool = False) -> float:
        """On the rank that holds the shard. With `one_host`, so do the table's other shards."""
        speed, passes, update = self._speed, self._job.accumulation_steps, shard.table.update
        vector = 4 * shard.width / speed.memory_bandwidth
        seconds = shard.ids * (speed.id_seconds + 2 * vector) + 2 * shard.vectors * vector
        seconds += 6 * shard.projected * shard.rows * shard.width / speed.flops
        calls = _CALLS_A_LANE * shard.table.features * passes
        if shard.table.remapped:
            seconds += shard.ids * (
                2 * speed.id_seconds + (1 - hit_rate(shard.table)) * _DISK_ROW_SECONDS
            )
            calls += _CALLS_TO_LOCATE * passes
        if shard.fused:
            seconds += shard.touched * (speed.row_seconds + 2 * vector)
        elif update is not None:
            moved = shard.rows if update.all_rows else shard.touched
            seconds += shard.touched * speed.row_seconds + moved * _PASSES[update.name] * vector
            calls += _CALLS_TO_COALESCE * passes + 2 * _PASSES[update.name]
        if shard.replicated:
            return seconds + self._reduction_seconds(shard) + calls * speed.call_seconds
        if update is not None and update.state_per_row and shard.width < shard.table.dim:
            link = self._inside if one_host or self._one_host else self._outside
            seconds += shard.touched * (4 * (shard.table.dim / shard.width - 1) * link + 3 * vector)
        return seconds + self._exchanged(shard) * self._link + calls * speed.call_seconds

    def source_seconds(self, shard: Traffic) -> float:
        """What the shard adds to every rank, which sends it ids and assembles its results.

        Its bytes on the link count at the owner alone. Links carry both directions at once, and
        the busiest owner moves at least as much as a source does.
        """
        if shard.replicated:
            return 0
        speed, share = self._speed, shard.rows / shard.table.rows
        seconds = (
            4
            * (shard.vectors * shard.width + shard.projected * shard.rows)
            * 4
            / speed.memory_bandwidth
        )
        calls = float(_CALLS_A_LANE)
        if share < 1:
            seconds += self._job.batch_size * shard.table.pooling * share * speed.id_seconds
            calls += _CALLS_TO_STRIPE * share
        calls *= shard.table.features * self._job.accumulation_steps
        return seconds / self._ranks + calls * speed.call_seconds

    def base_seconds(self) -> float:
        """The dense model, its all-reduce, and the latency of the step's collectives."""
        job, speed = self._job, self._speed
        seconds = job.batch_size / self._ranks * job.dense.flops / speed.flops
        seconds += 8 * 4 * job.dense.parameters / speed.memory_bandwidth
        seconds += _CALLS_A_PASS * job.accumulation_steps * speed.call_seconds
        if self._ranks > 1:
            latency = speed.host_latency if self._one_host else speed.network_latency
            seconds += self._sum_seconds(4 * job.dense.parameters)
            seconds += (4 * job.accumulation_steps + 3) * latency
        return seconds

    def _exchanged(self, shard: Traffic) -> float:
        vectors = shard.vectors * (8 * shard.table.pooled + 2 * self._job.wire_bytes * shard.width)
        return 8 * shard.ids + vectors + 8 * shard.projected * (shard.rows + shard.width)

    def _sum_seconds(self, size: float) -> float:
        """An all-reduce, which crosses each host's network link about twice."""
        across = 0 if self._one_host else 1 / self._speed.network_bandwidth
        return 2 * size * (1 - 1 / self._ranks) * (self._inside + across)

    def _reduction_seconds(self, shard: Traffic) -> float:
        table, speed = shard.table, self._speed
        if table.update is None or self._ranks == 1:
            return 0
        size, calls = 4 * shard.rows * shard.width, 10 * speed.call_seconds
        if shard.rows <= table.update.dense_rows or table.projected:
            return self._sum_seconds(size) + 6 * size / speed.memory_bandwidth + calls
        gathered = table.distinct(shard.ids) * self._ranks
        each = (4 * shard.width + 8) * (self._link + 6 / speed.memory_bandwidth) + speed.id_seconds
        latency = speed.host_latency if self._one_host else speed.network_latency
        return gathered * each + 4 * latency + calls * (2 + self._ranks)
