"""Seconds that a step takes on a rank, by part.

A lookup makes the same torch calls for any number of shards, so a shard costs its ids and bytes.
Only an unfused update and a remapped table still make calls of their own.
"""

from shardwright.planner.cost import dense_time, links
from shardwright.planner.cost.hit_rates import hit_rate
from shardwright.planner.cost.memory import row_bytes
from shardwright.planner.cost.parts import StepTime
from shardwright.planner.cost.replicas import Exchange, exchange_of
from shardwright.planner.cost.traffic import Traffic, has_own_kernel, writes_in_place
from shardwright.planner.specs.cluster import Cluster
from shardwright.planner.specs.hardware import preset
from shardwright.planner.specs.job import Job, TableSpec, Update, rows_built_at_once

# The counts of calls and sweeps are fitted to measured steps: see docs/benchmarks.md.

# The ops of an update that is not fused, each of which sweeps over its values.
_PASSES = {"sgd": 6, "adagrad": 14, "rowwise_adagrad": 10, "adam": 20, "lamb": 40}
_PASS_SWEEPS = 2
_SPLIT_PASSES = 13  # more, to join and split the halves of bf16 weights
_CALLS_PER_OP = 1
_CALLS_TO_COALESCE = 22
_COALESCE_SWEEPS = 4  # over an id, to sum gradients by row outside a fused kernel
_MERGE_SWEEPS = 6  # over a pass's summed row, to add it to the other passes'
_CALLS_TO_MERGE = 10  # in each pass
_CALLS_TO_EXCHANGE = 10  # a shard's gradient with its replicas, beyond summing it by row again
_CALLS_TO_REDUCE = 8  # the gradient of a replicated table
_CALLS_PER_TABLE = 0.5  # on every rank, for a few Python calls
_CALLS_TO_STEP_TABLE = 0.5
_CALLS_PER_LOOKUP = 85  # however small the batch is
_CALLS_TO_POOL = 11  # a bf16 shard, in torch's ops
_CALLS_TO_CLIP = 120
_CALLS_FOR_TRUST_RATIOS = 50
_UNFUSED_ROW_VISITS = 2.8  # to each of a row's weights and states
_CALLS_TO_LOCATE = 45
_LOCATING_SWEEPS = 12
_INDEX_VISITS = 1.2  # to places in memory that are not in the CPU's caches
_DISK_ROW_SECONDS = 3e-6  # to read a row and write it back, where the page cache has it
_LOGIT_SWEEPS = 8  # over each logit of a tied output layer, for the softmax and its gradient
# `Hardware.id_seconds` is for an id's whole way, which is about this many sweeps over it.
_SWEEPS_PER_ID = 6
_CHECK_SWEEPS = 1
_PACK_SWEEPS = 1
_HASH_SWEEPS = 1
_POOL_SWEEPS = 2  # unpack and pool
_GROUP_SWEEPS = 2  # list the terms, and sort them by row
_SWEEPS_PER_TERM = 3  # make it, add it to its bag, and add its gradient to the message
_SWEEPS_PER_SHARD = 6  # over a feature's entries for one shard, to count, pack and find its vectors
_POOL_READS = 1
_RESULT_SWEEPS = 2
_TERM_READS = 2
_OUTPUT_SWEEPS = 8
_GRADIENT_READS = 1
_FUSED_SWEEPS = 1.4
_STATE_VISITS = 1  # to a row of each state, in a fused update
_IN_PLACE_SHARE = 0.25  # of a copy's time, for vectors that are written into another rank's memory
_HEADER_BYTES = 64
_STRAGGLING = 0.03  # of the work that all CPU ranks have: how much later the last one is done


class CostModel:
    """Replace this to plan by other costs: the search sees only what its methods return."""

    def __init__(self, job: Job, cluster: Cluster) -> None:
        hardware = cluster.hardware
        self._job = job
        self._cluster = cluster
        self._hardware = hardware
        self._triton = cluster.accelerated and job.compiled_router
        self._host = preset("cpu") if cluster.accelerated else hardware
        self._world_size = cluster.world_size
        self._prefetches = job.prefetches and (cluster.prefetch_pays or job.streams)
        self._sweep_seconds = hardware.id_seconds / _SWEEPS_PER_ID
        self._group = links.shard_group_links(cluster)
        self._replicas = links.replica_links(cluster)
        self._everyone = links.all_links(cluster)
        self._neighbours = links.Links(cluster, 2, local_ranks=2)
        self._hidden_sync_seconds = dense_time.hidden_sync_seconds(job, cluster)

    def owner_time(self, shard: Traffic, *, one_host: bool = False) -> StepTime:
        """On the shard's rank. With `one_host`, the table's other shards share its host."""
        time = StepTime(
            lookups=self._lookup_seconds(shard),
            dense_compute=self._output_layer_seconds(shard),
            updates=self._update_seconds(shard),
        )
        if shard.replicated:
            return time.plus(self._reduction_time(shard))
        update = shard.table.update
        if update is not None and update.state_per_row and shard.width < shard.table.dim:
            # The pieces of a row exchange their sums of squares.
            size = shard.touched * 4 * (shard.table.dim / shard.width - 1)
            time = time.plus((self._neighbours if one_host else self._group).all_to_all(size))
        if self._job.replicas > 1:
            time = time.plus(self._replica_time(exchange_of(self._job, shard)))
        return time.plus(self.link_time(shard))

    def source_time(self, shard: Traffic) -> StepTime:
        """What the shard adds to every rank, which sends it ids and assembles its results.

        Its bytes on the link count at the owner alone. Links carry both directions at once, and
        the busiest owner moves at least as much as a source does.
        """
        if shard.replicated:
            return StepTime()
        table = shard.table
        job = self._job
        share = shard.rows / table.rows
        ids = job.group_batch / self._world_size * table.pooling * share
        sweeps: float = _SWEEPS_PER_SHARD * table.features * job.accumulation_steps
        sweeps += _PACK_SWEEPS * ids
        # Once for all columns, ids are hashed to find the distinct ones.
        hashed = ids * shard.width / table.dim
        if share == 1 and shard.width == table.dim:  # by all ranks but the owner
            hashed *= 1 - 1 / self._world_size
        # An id's stripe is sought to count it, and again to pack it.
        sought = hashed + ids if share < 1 else 0
        seconds = (sweeps + _HASH_SWEEPS * (hashed + sought)) * self._sweep_seconds
        logits = shard.logits / self._world_size
        return StepTime(
            lookups=seconds + self._assembly_seconds(shard, shard.usual.terms),
            dense_compute=4 * _LOGIT_SWEEPS * logits / self._hardware.sweep_bandwidth,
        )

    def base_time(self) -> StepTime:
        """Batches, the dense model, and what lookups cost wherever the tables go."""
        job = self._job
        hardware = self._hardware
        passes = job.accumulation_steps
        samples = job.group_batch / self._world_size
        # The output is written, and its gradient read.
        lookups = 4 * _OUTPUT_SWEEPS * samples * job.outputs / hardware.memory_bandwidth
        ids = samples * sum(table.pooling for table in job.tables)
        lookups += _CHECK_SWEEPS * ids * self._sweep_seconds
        calls = passes * (_CALLS_PER_LOOKUP + _CALLS_PER_TABLE * len(job.tables))
        lookups += calls * hardware.call_seconds
        updates = _CALLS_TO_STEP_TABLE * len(job.tables) * hardware.call_seconds
        if any(table.update and table.update.name == "lamb" for table in job.tables):
            updates += _CALLS_FOR_TRUST_RATIOS * hardware.call_seconds
        if job.reads_gradients:
            updates += _CALLS_TO_CLIP * hardware.call_seconds
        time = dense_time.dense_time(job, self._cluster)
        time = time.plus(StepTime(data=self._data_seconds(), lookups=lookups, updates=updates))
        if self._cluster.all_ranks == 1:
            return time
        # A pass waits for two headers, ids, vectors and gradients. Prefetched ids are not waited
        # for, but have a header of their own. A step sums the loss.
        headers = 2 * passes + 2
        waits = 0.0
        if job.replicas > 1:  # two headers, and the gradients' counts, rows and values
            headers += 2
            waits += 3
        header_bytes = headers * _HEADER_BYTES * (self._cluster.all_ranks - 1)
        if not self._cluster.accelerated:  # the wait for the last rank, as so many latencies
            waits += _STRAGGLING * time.total / self._everyone.latency
        time = time.plus(self._everyone.all_to_all(header_bytes, waits=headers + waits))
        if self._world_size == 1:
            return time
        messages = 3  # ids, vectors and gradients
        if writes_in_place(job, self._cluster):
            messages += 2  # where to write the vectors, and the gradients
        return time.plus(self._group.all_to_all(0, messages * passes))

    def link_time(self, shard: Traffic) -> StepTime:
        """The part of `owner_time` in which the shard's ids, vectors and gradients travel."""
        if shard.replicated:
            return StepTime()
        job = self._job
        remote = shard.remote
        size = remote.vectors * 2 * job.wire_bytes * shard.width
        if writes_in_place(job, self._cluster):
            size *= _IN_PLACE_SHARE
        size += 8 * (shard.logits + shard.projected * shard.width) * (1 - 1 / self._world_size)
        if not self._prefetches:  # else ids travel during the step before
            counts = shard.table.features * job.accumulation_steps * (self._world_size - 1)
            size += job.id_bytes * remote.ids + 4 * (remote.vectors + counts)
        return self._group.all_to_all(size)

    def hidden_time(self, on_link: StepTime) -> StepTime:
        """What passes during dense compute, on a rank whose shards' `link_time` is `on_link`."""
        share = 0.0
        if self._cluster.asynchronous and on_link.exchange:
            overlap = dense_time.overlapped_seconds(self._job, self._cluster)
            share = min(1, overlap / on_link.exchange)
        return on_link.times(share)._replace(dense_sync=self._hidden_sync_seconds)

    def most_hidden_seconds(self) -> float:
        """On any rank."""
        return self.hidden_time(StepTime(exchange_in_hosts=1e9)).total

    def _data_seconds(self) -> float:
        """An accelerator's batches are built on another thread, and are taken to be in time."""
        if self._cluster.accelerated:
            return 0
        job = self._job
        samples = job.group_batch / self._world_size
        reads = samples / max(samples / job.accumulation_steps, rows_built_at_once(job.tables))
        calls = reads * job.loading.read_calls + samples * job.loading.sample_calls
        return calls * self._hardware.call_seconds

    def _vector_seconds(self, shard: Traffic) -> float:
        """To read or write one of the shard's rows."""
        return 4 * shard.width / self._hardware.memory_bandwidth

    def _lookup_seconds(self, shard: Traffic) -> float:
        job = self._job
        table = shard.table
        vector = self._vector_seconds(shard)
        seconds = shard.ids * (_POOL_SWEEPS * self._sweep_seconds + _POOL_READS * vector)
        seconds += _RESULT_SWEEPS * shard.vectors * vector
        # `source_time` counts the usual terms on every rank, and the owner's own may be more.
        seconds += self._assembly_seconds(shard, shard.own.terms - shard.usual.terms)
        if shard.replicated:
            seconds += _PACK_SWEEPS * shard.ids * self._sweep_seconds
        else:  # it reads the number of requests in every rank's message
            counts = table.features * job.accumulation_steps * self._world_size
            seconds += counts * self._sweep_seconds
        if table.weight_bytes < 4 and not self._triton:  # our C kernel reads fp32 alone
            seconds += _CALLS_TO_POOL * job.accumulation_steps * self._hardware.call_seconds
        if table.remapped:
            seconds += job.replicas * shard.ids * self._locating_seconds(table)
            seconds += _CALLS_TO_LOCATE * job.accumulation_steps * self._hardware.call_seconds
        return seconds

    def _output_layer_seconds(self, shard: Traffic) -> float:
        if not shard.projected:
            return 0
        logits = shard.projected * shard.rows
        products = 4 if shard.table.summed_logits else 3  # backward then makes the logits again
        flops = self._hardware.flops_in(self._job.dense.precision)
        seconds = 2 * products * logits * shard.width / flops
        if shard.replicated or shard.table.summed_logits:  # else `source_time` has the softmax
            seconds += 4 * _LOGIT_SWEEPS * logits / self._hardware.sweep_bandwidth
        return seconds

    def _update_seconds(self, shard: Traffic) -> float:
        """To sum the gradients by row, and to apply them."""
        update = shard.table.update
        if update is None:
            return 0
        hardware = self._hardware
        passes = self._job.accumulation_steps
        vector = self._vector_seconds(shard)
        summing = shard.ids * (_GROUP_SWEEPS * self._sweep_seconds + _GRADIENT_READS * vector)
        seconds = summing + shard.touched * hardware.row_seconds
        moved = shard.rows if update.all_rows else shard.touched
        sweeps = 2 * (1 + update.state_per_value)
        # Triton makes one launch for all shards, whatever the rule, but not for replicas' rows.
        if self._triton and not exchange_of(self._job, shard).rows:
            return seconds + moved * sweeps * (2 if update.name == "lamb" else 1) * vector
        in_dense_buffer = shard.rows <= update.dense_rows and has_own_kernel(self._job, shard.table)
        if shard.fused or in_dense_buffer:
            return self._fused_update_seconds(shard, update, summing)
        seconds += moved * _UNFUSED_ROW_VISITS * (1 + update.state_per_value) * hardware.row_seconds
        seconds += shard.ids * _COALESCE_SWEEPS * self._sweep_seconds
        if passes > 1:
            seconds += shard.touched * _MERGE_SWEEPS * (vector + self._sweep_seconds)
            seconds += _CALLS_TO_MERGE * passes * hardware.call_seconds
        ops = _PASSES[update.name] + (_SPLIT_PASSES if shard.table.weight_bytes < 4 else 0)
        seconds += moved * ops * _PASS_SWEEPS * 4 * shard.width / hardware.sweep_bandwidth
        return seconds + (_CALLS_TO_COALESCE * passes + _CALLS_PER_OP * ops) * hardware.call_seconds

    def _fused_update_seconds(self, shard: Traffic, update: Update, summing: float) -> float:
        """`summing` is the time to sum its gradient by row, which each measurement takes again."""
        states = update.state_per_value
        moved = shard.rows if update.all_rows else shard.touched
        moving = shard.touched * (1 + _STATE_VISITS * states) * self._hardware.row_seconds
        moving += moved * 2 * (1 + states) * _FUSED_SWEEPS * self._vector_seconds(shard)
        sums = 2 if self._job.reads_gradients else 1
        if update.state_per_row and shard.width < shard.table.dim:
            sums += 2  # to count its rows, and for their squares
        if update.name == "lamb":
            return (sums + 1) * summing + 2 * moving
        return sums * summing + moving

    def _locating_seconds(self, table: TableSpec) -> float:
        """For an id of a remapped table: the host finds its row, and on a miss brings it in.

        Each row that comes in pushes out another, which is written back.
        """
        host = self._host
        row_size = sum(row_bytes(table, table.dim))
        seconds = _LOCATING_SWEEPS * host.id_seconds / _SWEEPS_PER_ID
        seconds += _INDEX_VISITS * host.row_seconds
        miss = _DISK_ROW_SECONDS
        if table.tier == "host":
            miss = 2 * (host.row_seconds + row_size / host.memory_bandwidth)
        if self._cluster.accelerated:
            seconds += 2 * 8 / self._hardware.pcie_bandwidth  # the id goes out, and its row back
            miss += 2 * row_size / self._hardware.pcie_bandwidth
        return seconds + (1 - hit_rate(table)) * miss

    def _assembly_seconds(self, shard: Traffic, terms: float) -> float:
        """At the source, where vectors are summed into the output, and its gradient taken apart."""
        sweeps = _SWEEPS_PER_TERM * self._sweep_seconds
        return terms * (sweeps + _TERM_READS * self._vector_seconds(shard))

    def _replica_time(self, exchange: Exchange) -> StepTime:
        """To send a shard's gradient to its replicas, and to sum theirs. Nothing hides this."""
        hardware = self._hardware
        replicas = self._job.replicas
        moved = 6 * (exchange.dense_bytes + exchange.gathered_bytes(replicas))
        seconds = moved / hardware.memory_bandwidth + replicas * exchange.rows * hardware.id_seconds
        if any(exchange):
            calls = _CALLS_TO_EXCHANGE + (_CALLS_TO_COALESCE if exchange.rows else 0)
            seconds += calls * hardware.call_seconds
        return self._replicas.all_to_all(exchange.sent_bytes(replicas))._replace(updates=seconds)

    def _reduction_time(self, shard: Traffic) -> StepTime:
        """Summing a replicated table's gradients: an all-reduce, or an all-gather of rows."""
        table = shard.table
        hardware = self._hardware
        ranks = self._cluster.all_ranks
        if table.update is None or ranks == 1:
            return StepTime()
        size: float = 4 * shard.rows * shard.width
        calls = _CALLS_TO_REDUCE * hardware.call_seconds
        if shard.rows <= table.update.dense_rows or table.projected:
            summing = 6 * size / hardware.memory_bandwidth + calls
            return self._everyone.all_reduce(size)._replace(updates=summing)
        gathered = table.distinct(shard.ids) * ranks
        size = gathered * (4 * shard.width + 8)
        summing = 6 * size / hardware.memory_bandwidth + gathered * hardware.id_seconds
        sending = self._everyone.all_to_all(size * (1 - 1 / ranks), waits=4)
        return sending._replace(updates=summing + calls * (2 + ranks))
