"""Bytes that a CPU rank needs at its peak, and the sizes that are the same on any device.

Buffers that come and go within a step are counted as if held together: freed memory is kept for
reuse, and one size seldom fits the hole that another left.
"""

import math
from collections import Counter

from shardwright.planner.cost import fsdp, heap
from shardwright.planner.cost.replicas import exchange_of
from shardwright.planner.cost.requests import RequestCounts
from shardwright.planner.cost.traffic import Traffic, writes_in_place
from shardwright.planner.plan import cached_rows
from shardwright.planner.specs.cluster import Cluster, shared_memory_slot_bytes
from shardwright.planner.specs.job import Job, TableSpec, Tier, rows_built_at_once

ITEMS = (
    "weights",
    "optimizer_state",
    "cache",
    "key_index",
    "gradients",
    "exchange_buffers",
    "checkpoint_copy",
    "dense_model",
    "activations",
    "data",
    "runtime",
)
# A rank works on one shard at a time, so of these two parts only the largest counts.
REUSED: tuple[str, ...] = (
    "scratch",  # for merging gradients, or for evicting
    "grouping",  # for sorting a pass's ids by row
)

SLOT_BYTES = 32  # of the index, for a key of a dynamic table or for a cached row

_EVICTION_BYTES = 8  # a slot, while victims are chosen, or a checkpoint lists the keys
_GROUPING_BYTES = 40  # an id: its row, group and gradient's place, and a sort
_KEY_BYTES = 20  # the same in our C kernel, which sorts the ids of all passes together
_ROUTE_BYTES = 750  # on every rank, for each shard: its place in the plan and in the route's arrays
_TERM_BYTES = 8  # for each id of a batch, with the compiled router
_PORTABLE_TERM_BYTES = 128  # with the portable one, which has about sixteen int64 tensors of ids


def item_name(item: str) -> str:
    """As it is shown to the user."""
    return item.replace("_", " ").replace("nccl", "NCCL")


def row_bytes(table: TableSpec, width: int) -> tuple[int, int]:
    """The bytes of one row of a shard: its weights, and its optimizer state."""
    full_precision = max(table.weight_bytes, 4)
    update = table.update
    if update is None:
        return width * table.weight_bytes, 0
    lower_halves = width * (full_precision - table.weight_bytes)
    state = full_precision * (width * update.state_per_value + update.state_per_row)
    return width * table.weight_bytes, state + lower_halves


def shard_memory(job: Job, cluster: Cluster, shard: Traffic) -> dict[str, int]:
    """The bytes that a shard takes on the rank that holds it."""
    table = shard.table
    passes = job.accumulation_steps
    weights, state = row_bytes(table, shard.width)
    ids = shard.ids / passes
    buffers = _owner_buffers(job, cluster, shard)

    gradient = 0 if shard.fused else int(shard.touched * (vector_bytes(shard) + 8))
    # Parts of the sum wait to be merged: those of each pass, or of each copy.
    merges = not table.projected and (passes > 1 or shard.replicated)
    unmerged = gradient if merges else 0
    # A shard's rows from all replicas are joined and sorted. An all-reduce has every rank's term.
    exchange = exchange_of(job, shard)
    buffers += exchange.buffer_bytes(job.replicas)
    summing = exchange.gathered_bytes(job.replicas) + exchange.dense_bytes
    gradient = max(gradient, int(exchange.dense_bytes))

    rows = stored_rows(table, shard.rows) if table.tier != "disk" else 0
    buffers += staging_bytes(job, shard)
    own_messages = 0
    if shard.own != shard.usual:  # `source_memory` counts the usual requests on every rank
        own_messages = _source_messages(job, cluster, shard, shard.own)
        own_messages -= _source_messages(job, cluster, shard, shard.usual)
    grouping = _KEY_BYTES * shard.ids if shard.held else _GROUPING_BYTES * ids
    return {
        "weights": rows * weights,
        "optimizer_state": rows * state,
        "gradients": gradient + unmerged,
        "exchange_buffers": int(buffers) + own_messages,
        "checkpoint_copy": resident_rows(shard) * (weights + state) if job.saves_a_copy else 0,
        "cache": cache_slots(shard) * (weights + state),
        "key_index": index_bytes(shard),
        "scratch": max(unmerged, int(summing)) + eviction_bytes(shard),
        "grouping": int(grouping) if table.update else 0,
    }


def resident_rows(shard: Traffic) -> int:
    """The rows of a shard that needs no cache."""
    return stored_rows(shard.table, shard.rows) if shard.table.cache_rows is None else 0


def cache_slots(shard: Traffic) -> int:
    table = shard.table
    if table.cache_rows is None:
        return 0
    share = cached_rows(table.cache_rows, table.rows, shard.rows)
    return min(stored_rows(table, shard.rows), share)


def index_bytes(shard: Traffic) -> int:
    """Of the indexes that find a key's row, and a row's slot in the cache."""
    table = shard.table
    slots = cache_slots(shard)
    if table.dynamic:
        slots += (stored_rows(table, shard.rows) - 1) * (2 if table.dynamic.admit_after > 1 else 1)
    return slots * SLOT_BYTES


def eviction_bytes(shard: Traffic) -> int:
    keyed = stored_rows(shard.table, shard.rows) if shard.table.dynamic else 0
    return (keyed + cache_slots(shard)) * _EVICTION_BYTES


def staging_bytes(job: Job, shard: Traffic) -> float:
    """Of ids while their rows are located, and of rows on their way to and from a cache."""
    table = shard.table
    passes = job.accumulation_steps
    size = 48 * job.replicas * shard.ids / passes if table.remapped else 0
    size += 2 * job.replicas * exchange_of(job, shard).id_bytes / passes
    if table.cache_rows is not None:
        row_size = sum(row_bytes(table, shard.width))
        size += 3 * (shard.touched / passes + cache_slots(shard) / 64) * row_size
    return size


def vector_bytes(shard: Traffic) -> int:
    return shard.width * max(shard.table.weight_bytes, 4)


def prefetches(job: Job, cluster: Cluster) -> bool:
    return job.prefetches and (cluster.prefetch_pays or job.cached or job.streams)


def _id_messages(job: Job, cluster: Cluster, ids: float, requests: float) -> float:
    """The bytes of a pass's message of ids, and of the next pass's if that is prefetched."""
    return (2 if prefetches(job, cluster) else 1) * (job.id_bytes * ids + 4 * requests)


def _earlier_passes(job: Job, shard: Traffic) -> int:
    """Whose gradients are still held as they came, when that of the last pass arrives."""
    return job.accumulation_steps - 1 if shard.held else min(1, job.accumulation_steps - 1)


def _owner_buffers(job: Job, cluster: Cluster, shard: Traffic) -> float:
    """The bytes of ids, results and their gradients that the shard's owner holds for a pass."""
    passes = job.accumulation_steps
    ids = shard.ids / passes
    vectors = shard.vectors / passes
    bags = 8 * ids + 16 * vectors  # the requests as the kernel takes them
    message = vectors * vector_bytes(shard)  # of vectors, and later of their gradients
    buffers = bags + _id_messages(job, cluster, ids, vectors)
    if cluster.world_size > 1:  # a lone rank's message takes the place of its output or gradient
        buffers += message
    buffers += _earlier_passes(job, shard) * (bags + message)
    # Every rank has three sets of its own logits alive at once: two count as activations, and one
    # here or at the source. An owner's share of everyone's is there for only a part of that time.
    buffers += (4 if shard.replicated else 2) * shard.logits / passes
    buffers += summing_bytes(job, shard)
    return buffers


def summing_bytes(job: Job, shard: Traffic) -> float:
    """Of a softmax at the owners: all ranks' inputs, and a pass's gradient before it is added.

    Rows that are cut by columns are joined first, and their gradient is cut again.
    """
    table = shard.table
    if not table.summed_logits:
        return 0
    copies = 1 if shard.width == table.dim else 4
    inputs = 3 * 4 * table.dim * shard.projected / job.accumulation_steps
    return inputs + copies * shard.rows * vector_bytes(shard)


def stored_rows(table: TableSpec, height: int) -> int:
    """The rows that a shard stores. A dynamic table's has a spare, for keys that have none."""
    return table.dynamic.rows_for(height, table.rows) + 1 if table.dynamic else height


def table_bytes(table: TableSpec) -> int:
    """With its optimizer state."""
    return table.rows * sum(row_bytes(table, table.dim))


def backing_bytes(table: TableSpec, height: int, tier: Tier) -> int:
    """What a stripe keeps in `tier`, behind its cache."""
    if table.tier != tier:
        return 0
    return stored_rows(table, height) * sum(row_bytes(table, table.dim))


def source_memory(job: Job, cluster: Cluster, shard: Traffic) -> int:
    """Exchange buffers that the shard adds to every rank, for what they send it and get back."""
    if shard.replicated:
        return 0
    logits = 4 * shard.logits / job.accumulation_steps / cluster.world_size
    return _source_messages(job, cluster, shard, shard.usual) + int(logits) + _ROUTE_BYTES


def _source_messages(job: Job, cluster: Cluster, shard: Traffic, requests: RequestCounts) -> int:
    """The bytes that a rank holds for a pass, if it makes these `requests` in a step."""
    if cluster.world_size == 1:  # the message that it sends is the one that it receives
        return 0
    vector = vector_bytes(shard)
    if job.wire_bytes < 4:  # and a copy in the type that travels
        vector += job.wire_bytes * shard.width
    copies = 1.0
    if writes_in_place(job, cluster):  # pages that it has written to count as its own too
        copies += _earlier_passes(job, shard) * (1 - 1 / cluster.world_size)
    messages = _id_messages(job, cluster, requests.ids, requests.vectors)
    return int((messages + copies * requests.vectors * vector) / job.accumulation_steps)


def _gradient_copies(cluster: Cluster) -> int:
    """The copies of the dense gradients that summing them takes."""
    if cluster.uses_ddp:
        return 1  # the buckets of DistributedDataParallel
    # Two ranks average in place. More take a flat copy, and every rank's term of their part of it.
    return 2 if cluster.all_ranks > 2 else 0


def micro_batch(job: Job, cluster: Cluster) -> tuple[int, float, int]:
    """The samples, ids and bags of one pass on one rank."""
    samples = math.ceil(job.micro_batch / cluster.world_size)
    ids = samples * sum(table.pooling for table in job.tables)
    return samples, ids, samples * sum(table.features for table in job.tables)


def batch_bytes(job: Job, cluster: Cluster) -> int:
    """Of the batches that a rank holds at once."""
    samples, ids, bags = micro_batch(job, cluster)
    batches = job.accumulation_steps  # those of a step are built together
    if prefetches(job, cluster):  # on the CPU it copies its batch
        batches = 2 * batches + (0 if cluster.accelerated else 1)
    together = rows_built_at_once(job.tables) // samples
    if together > 1 and not cluster.accelerated:  # small batches are read as one, and then split
        batches = max(batches, 2 * together)
    return int((8 * (ids + bags) + job.id_weight_bytes * ids) * batches)


def dense_copy_bytes(job: Job, cluster: Cluster) -> int:
    """Of the dense model and its optimizer state, in a checkpoint that is being written."""
    dense = job.dense
    if not job.saves_a_copy:
        return 0
    values = fsdp.local_values(dense, cluster.world_size)
    return int(values * (dense.bytes_per_parameter - dense.bucket_bytes))


def sharded_dense_bytes(job: Job, cluster: Cluster) -> int:
    """Of a dense model that FSDP2 shards: this rank's part, and what it has gathered."""
    dense = job.dense
    values = fsdp.local_values(dense, cluster.world_size)
    return int(values * (dense.bytes_per_parameter - dense.bucket_bytes)) + fsdp_backward_bytes(
        job, cluster
    )


def fsdp_backward_bytes(job: Job, cluster: Cluster) -> int:
    """Of the gathered weights and the gradients, which come and go in a step."""
    dense = job.dense
    world_size = cluster.world_size
    if cluster.accelerated:
        values = fsdp.backward_values(dense, world_size, first_pass=job.accumulation_steps == 1)
    else:  # gloo works on a copy of each message, at whose end the rank has its gradients
        values = fsdp.backward_values(dense, world_size, first_pass=False)
        values += fsdp.largest_unit_values(dense, world_size)
    return int(values * dense.bucket_bytes)


def unsharded_dense_bytes(job: Job) -> int:
    """Of the dense weights, which every rank builds whole before FSDP2 shards them."""
    return int(job.dense.parameters * job.dense.bucket_bytes)


def runtime_bytes(job: Job, cluster: Cluster) -> int:
    """Of the process itself."""
    libraries = job.library_bytes + (job.ddp_library_bytes if cluster.uses_ddp else 0)
    return cluster.hardware.runtime_bytes + libraries


def _slot_bytes(local_ranks: int) -> int:
    """Of the shared memory that a rank maps, for a group with so many ranks on its host."""
    return 4 * (local_ranks - 1) * shared_memory_slot_bytes(local_ranks)


def common_memory(job: Job, cluster: Cluster) -> dict[str, int]:
    """What every rank needs, wherever the tables go."""
    samples, ids, bags = micro_batch(job, cluster)
    buffers = ids * (_TERM_BYTES if job.compiled_router else _PORTABLE_TERM_BYTES) + 4 * bags
    buffers += job.id_weight_bytes * ids  # a copy for backward
    buffers += _slot_bytes(cluster.local_ranks)
    if prefetches(job, cluster):  # it has its own terms and slots
        buffers *= 2
    if cluster.replicas > 1:  # all ranks have their slots too, and so have a shard's replicas
        buffers += _slot_bytes(cluster.host_ranks) + _slot_bytes(cluster.local_replicas)
    dense = job.dense
    # Under FSDP2 the trainer has freed blocks unmapped.
    holes = 0 if dense.sharded else heap.hole_bytes(job, cluster, samples)
    # With each lookup's output, and its gradient.
    held = samples * (dense.activation_bytes + 8 * job.outputs)
    activations = int(held + heap.scratch_bytes(job, samples) + holes)
    if dense.sharded:
        dense_model = max(
            sharded_dense_bytes(job, cluster), unsharded_dense_bytes(job) - activations
        )
    else:
        bucket = _gradient_copies(cluster) * dense.bucket_bytes
        dense_model = int(dense.parameters * (dense.bytes_per_parameter + bucket))
    return {
        "exchange_buffers": int(buffers),
        "checkpoint_copy": dense_copy_bytes(job, cluster),
        "dense_model": dense_model,
        "activations": activations,
        "data": job.data_bytes + batch_bytes(job, cluster),
        "runtime": runtime_bytes(job, cluster),
    }


def items(parts: Counter[str], source_bytes: int) -> dict[str, int]:
    """A rank's `ITEMS`."""
    sizes = {item: parts[item] for item in ITEMS}
    sizes["gradients"] += parts["scratch"]
    sizes["exchange_buffers"] += parts["grouping"] + source_bytes
    return sizes
