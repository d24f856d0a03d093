"""Seconds that a step takes on a rank.

A lookup makes the same torch calls for any number of shards, so a shard costs its ids and bytes.
Only an unfused update and a remapped table still make calls of their own.
"""

from shardwright.planner.cost import fsdp
from shardwright.planner.cost.hit_rates import hit_rate
from shardwright.planner.cost.memory import row_bytes
from shardwright.planner.cost.replicas import Exchange, exchange_of
from shardwright.planner.cost.traffic import Traffic
from shardwright.planner.specs.cluster import Cluster
from shardwright.planner.specs.hardware import preset
from shardwright.planner.specs.job import Job, TableSpec

# How often an update in separate torch ops reads or writes each value, and how many ops it takes.
_PASSES = {"sgd": 6, "adagrad": 14, "rowwise_adagrad": 10, "adam": 20, "lamb": 40}
_CALLS_TO_COALESCE = 30
_CALLS_TO_EXCHANGE = 10  # a shard's gradient with its replicas, beyond summing it by row again
_CALLS_PER_TABLE = 1  # on every rank: ten Python calls, which take about as long as one torch op
_CALLS_TO_LOCATE = 60
_DISK_ROW_SECONDS = 5e-6  # to read a row and write it back, where the page cache has it
_CALLS_PER_PASS = 600  # what a forward and backward pass costs however small the model is
# `Hardware.id_seconds` is for an id's whole way, which is this many sweeps over it.
_SOURCE_SWEEPS = 2  # check and pack
_OWNER_SWEEPS = 4  # unpack, pool, group by row, and file under its group
_SWEEPS_PER_TERM = 3  # make it, add it to its bag, and add its gradient to the message
_SWEEPS_PER_SHARD = 6  # over a feature's entries for one shard, to count, pack and find its vectors
_HEADER_BYTES = 64
_CALLS_PER_FSDP_COLLECTIVE = 200  # with FSDP2's hooks, and the optimizer's calls on DTensors
_FSDP_CPU_SWEEPS = 20  # FSDP2's copy and gloo's, each into new pages that must be faulted in


class CostModel:
    """Replace this to plan by other costs: the search sees only what its methods return."""

    def __init__(self, job: Job, cluster: Cluster) -> None:
        hardware = cluster.hardware
        world_size = cluster.world_size
        local_ranks = cluster.local_ranks
        self._job = job
        self._hardware = hardware
        self._accelerated = cluster.accelerated
        self._triton = cluster.accelerated and job.compiled_router
        self._host = preset("cpu") if cluster.accelerated else hardware
        self._world_size = world_size
        self._all_ranks = cluster.all_ranks
        self._nccl = cluster.accelerated and cluster.nccl
        self._one_host = local_ranks == world_size
        self._all_on_one_host = cluster.host_ranks == cluster.all_ranks
        self._asynchronous = cluster.asynchronous
        self._prefetches = job.prefetches and (cluster.prefetch_pays or job.streams)
        self._latency = hardware.host_latency if self._one_host else hardware.network_latency
        # That of a header, which passes between all ranks.
        self._header_latency = (
            hardware.host_latency if self._all_on_one_host else hardware.network_latency
        )
        self._sweep_seconds = hardware.id_seconds / (_SOURCE_SWEEPS + _OWNER_SWEEPS)
        # Seconds for a byte to a rank of this host, and to a rank of another.
        self._intra_host = 1 / hardware.host_bandwidth
        self._inter_host = cluster.host_ranks / hardware.network_bandwidth
        # Seconds for a byte of an all-to-all: in a shard group, among replicas, among all ranks.
        self._link = self._byte_seconds(world_size, local_ranks)
        self._replica_link = self._byte_seconds(cluster.replicas, cluster.local_replicas)
        self._whole_link = self._byte_seconds(cluster.all_ranks, cluster.host_ranks)

    def _byte_seconds(self, ranks: int, local_ranks: int) -> float:
        """Some of a rank's peers are on its host, and the rest share its network link."""
        to_peers = (local_ranks - 1) * self._intra_host + (ranks - local_ranks) * self._inter_host
        return to_peers / max(ranks - 1, 1)

    def owner_seconds(self, shard: Traffic, *, one_host: bool = False) -> float:
        """Time on the shard's rank. With `one_host`, the table's other shards share its host."""
        hardware = self._hardware
        passes = self._job.accumulation_steps
        update = shard.table.update
        vector = 4 * shard.width / hardware.memory_bandwidth
        seconds = shard.ids * (_OWNER_SWEEPS * self._sweep_seconds + 2 * vector)
        seconds += 2 * shard.vectors * vector
        products = 4 if shard.table.summed_logits else 3  # backward then makes the logits again
        seconds += 2 * products * shard.projected * shard.rows * shard.width / hardware.flops
        # `source_seconds` counts the usual terms on every rank, and the owner's own may be more.
        seconds += self._assembly_seconds(shard, shard.own.terms - shard.usual.terms)
        calls = 0
        if shard.table.remapped:
            seconds += self._job.replicas * shard.ids * self._locating_seconds(shard.table)
            calls += _CALLS_TO_LOCATE * passes
        exchange = exchange_of(self._job, shard)
        # Triton makes one launch for all shards, whatever the rule, but not for replicas' rows.
        if update is not None and self._triton and not exchange.rows:
            moved = shard.rows if update.all_rows else shard.touched
            sweeps = 2 * (1 + update.state_per_value) * (2 if update.name == "lamb" else 1)
            seconds += shard.touched * hardware.row_seconds + moved * sweeps * vector
        elif shard.fused:
            seconds += shard.touched * (hardware.row_seconds + 2 * vector)
        elif update is not None:
            moved = shard.rows if update.all_rows else shard.touched
            seconds += shard.touched * hardware.row_seconds + moved * _PASSES[update.name] * vector
            calls += _CALLS_TO_COALESCE * passes + 2 * _PASSES[update.name]
        if shard.replicated:
            seconds += shard.ids * self._sweep_seconds  # to pack them
            return seconds + self._reduction_seconds(shard) + calls * hardware.call_seconds
        if update is not None and update.state_per_row and shard.width < shard.table.dim:
            link = self._intra_host if one_host or self._one_host else self._inter_host
            seconds += shard.touched * (4 * (shard.table.dim / shard.width - 1) * link + 3 * vector)
        if self._job.replicas > 1:
            seconds += self._replica_seconds(exchange)
        # It reads the number of requests in every rank's message.
        seconds += shard.table.features * passes * self._world_size * self._sweep_seconds
        return seconds + self.link_seconds(shard) + calls * hardware.call_seconds

    def source_seconds(self, shard: Traffic) -> float:
        """What the shard adds to every rank, which sends it ids and assembles its results.

        Its bytes on the link count at the owner alone. Links carry both directions at once, and
        the busiest owner moves at least as much as a source does.
        """
        if shard.replicated:
            return 0
        table = shard.table
        job = self._job
        share = shard.rows / table.rows
        ids = job.group_batch / self._world_size * table.pooling * share
        sweeps: float = _SWEEPS_PER_SHARD * table.features * job.accumulation_steps
        sweeps += ids  # to pack them
        # Once for all columns, ids are hashed to find the distinct ones.
        hashed = ids * shard.width / table.dim
        if share == 1 and shard.width == table.dim:  # by all ranks but the owner
            hashed *= 1 - 1 / self._world_size
        # An id's stripe is sought to count it, and again to pack it.
        sought = hashed + ids if share < 1 else 0
        seconds = (sweeps + hashed + sought) * self._sweep_seconds
        logits = shard.logits / self._world_size
        seconds += 4 * 4 * logits / self._hardware.memory_bandwidth
        return seconds + self._assembly_seconds(shard, shard.usual.terms)

    def base_seconds(self) -> float:
        """The dense model, its all-reduce, and what lookups cost wherever the tables go."""
        job = self._job
        hardware = self._hardware
        passes = job.accumulation_steps
        samples = job.group_batch / self._world_size
        seconds = samples * job.dense.flops / hardware.flops
        # The output is written and its gradient read, and the dense optimizer makes eight passes.
        values = 2 * samples * job.outputs + 8 * fsdp.local_values(job.dense, self._world_size)
        seconds += 4 * values / hardware.memory_bandwidth
        checked_ids = samples * sum(table.pooling for table in job.tables)
        seconds += checked_ids * self._sweep_seconds
        calls = _CALLS_PER_PASS * passes + _CALLS_PER_TABLE * len(job.tables)
        seconds += calls * hardware.call_seconds
        if self._all_ranks > 1:
            if job.dense.sharded:
                seconds += self._fsdp_seconds()
            else:
                seconds += self._all_reduce_seconds(4 * job.dense.parameters)
            # A pass waits for two headers, ids, vectors and gradients. Prefetched ids are not
            # waited for, but have a header of their own. A step sums the loss and dense gradients.
            headers = 2 * passes + 2
            waits = 2
            if job.replicas > 1:  # two headers, and the gradients' counts, rows and values
                headers += 2
                waits += 3
            seconds += (headers + waits) * self._header_latency
            seconds += 3 * passes * self._latency if self._world_size > 1 else 0
            seconds += headers * _HEADER_BYTES * (self._all_ranks - 1) * self._whole_link
        return seconds

    def link_seconds(self, shard: Traffic) -> float:
        """The part of `owner_seconds` that is spent on the link."""
        if shard.replicated:
            return 0
        job = self._job
        remote = shard.remote
        size = remote.vectors * 2 * job.wire_bytes * shard.width
        size += 8 * (shard.logits + shard.projected * shard.width) * (1 - 1 / self._world_size)
        if not self._prefetches:  # else ids travel during the step before
            counts = shard.table.features * job.accumulation_steps * (self._world_size - 1)
            size += job.id_bytes * remote.ids + 4 * (remote.vectors + counts)
        return size * self._link

    def overlap_seconds(self) -> float:
        """The most of a rank's `link_seconds` that passes while it runs the dense model."""
        if not self._asynchronous:
            return 0
        job = self._job
        return (
            job.group_batch / self._world_size * job.dense.overlapped_flops / self._hardware.flops
        )

    def _locating_seconds(self, table: TableSpec) -> float:
        """For an id of a remapped table: the host finds its row, and on a miss brings it in.

        Each row that comes in pushes out another, which is written back.
        """
        host = self._host
        row_size = sum(row_bytes(table, table.dim))
        seconds = 2 * host.id_seconds
        miss = _DISK_ROW_SECONDS
        if table.tier == "host":
            miss = 2 * (host.row_seconds + row_size / host.memory_bandwidth)
        if self._accelerated:
            seconds += 2 * 8 / self._hardware.pcie_bandwidth  # the id goes out, and its row back
            miss += 2 * row_size / self._hardware.pcie_bandwidth
        return seconds + (1 - hit_rate(table)) * miss

    def _assembly_seconds(self, shard: Traffic, terms: float) -> float:
        """At the source, where vectors are summed into the output, and its gradient taken apart."""
        vector = 4 * shard.width / self._hardware.memory_bandwidth
        return terms * (_SWEEPS_PER_TERM * self._sweep_seconds + 2 * vector)

    def _replica_seconds(self, exchange: Exchange) -> float:
        """To send a shard's gradient to its replicas, and to sum theirs. Nothing hides this."""
        hardware = self._hardware
        replicas = self._job.replicas
        seconds = exchange.sent_bytes(replicas) * self._replica_link
        moved = 6 * (exchange.dense_bytes + exchange.gathered_bytes(replicas))
        seconds += (
            moved / hardware.memory_bandwidth + replicas * exchange.rows * hardware.id_seconds
        )
        calls = _CALLS_TO_EXCHANGE + (_CALLS_TO_COALESCE if exchange.rows else 0)
        return seconds + (calls * hardware.call_seconds if any(exchange) else 0)

    def _all_reduce_seconds(self, size: float, *, in_group: bool = False) -> float:
        """Over all ranks, or a shard group. It crosses each host's network link about twice."""
        ranks = self._world_size if in_group else self._all_ranks
        one_host = self._one_host if in_group else self._all_on_one_host
        across = 0 if one_host else 1 / self._hardware.network_bandwidth
        return 2 * size * (1 - 1 / ranks) * (self._intra_host + across)

    def _fsdp_seconds(self) -> float:
        """In each pass, a block is gathered twice and the root once, and both scatter gradients.

        Either collective moves half of what an all-reduce does, but gloo scatters by all-reduce.
        """
        dense = self._job.dense
        hardware = self._hardware
        root = fsdp.padded_values(dense.root, self._world_size)
        blocks = sum(fsdp.padded_values(block, self._world_size) for block in dense.blocks)
        gathered = dense.bucket_bytes * (root + 2 * blocks)
        scattered = dense.bucket_bytes * (root + blocks)
        seconds = self._all_reduce_seconds(
            (gathered + scattered * (1 if self._nccl else 2)) / 2, in_group=True
        )
        replicas = self._job.replicas  # they all-reduce each rank's part of the gradients
        seconds += 2 * scattered / self._world_size * (1 - 1 / replicas) * self._replica_link
        sweeps = 2 if self._accelerated else _FSDP_CPU_SWEEPS
        seconds += sweeps * (gathered + scattered) / hardware.memory_bandwidth
        latency = self._latency if self._nccl else hardware.network_latency  # gloo always uses TCP
        collectives = 2 + 3 * len(dense.blocks)
        if replicas > 1:
            collectives += 1 + len(dense.blocks)
        seconds += collectives * (latency + _CALLS_PER_FSDP_COLLECTIVE * hardware.call_seconds)
        return self._job.accumulation_steps * seconds

    def _reduction_seconds(self, shard: Traffic) -> float:
        """Summing a replicated table's gradients: an all-reduce, or an all-gather of rows."""
        table = shard.table
        hardware = self._hardware
        if table.update is None or self._all_ranks == 1:
            return 0
        size = 4 * shard.rows * shard.width
        calls = 10 * hardware.call_seconds
        if shard.rows <= table.update.dense_rows or table.projected:
            return self._all_reduce_seconds(size) + 6 * size / hardware.memory_bandwidth + calls
        gathered = table.distinct(shard.ids) * self._all_ranks
        byte_seconds = self._whole_link * (1 - 1 / self._all_ranks) + 6 / hardware.memory_bandwidth
        row_seconds = (4 * shard.width + 8) * byte_seconds + hardware.id_seconds
        return gathered * row_seconds + 4 * self._header_latency + calls * (2 + self._all_ranks)
