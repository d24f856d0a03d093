"""Bytes that a rank needs at its peak, item by item.

Buffers that come and go within a step are counted as if held together: freed memory is kept for
reuse, and one size seldom fits the hole that another left.
"""

import math
from typing import NamedTuple

from shardwright.planner.cost.traffic import Traffic
from shardwright.planner.plan import cached_rows
from shardwright.planner.specs.cluster import Cluster, shared_memory_slot_bytes
from shardwright.planner.specs.job import Job, TableSpec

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

SLOT_BYTES = 32  # of the index, for a key of a dynamic table or for a cached row

_EVICTION_BYTES = 8  # a slot, while victims are chosen, or a checkpoint lists the keys
_MAPPED_FROM = 2**25  # bytes from which malloc maps a block, and does not put it on the heap


class ShardMemory(NamedTuple):
    weights: int
    optimizer_state: int
    gradients: int
    exchange_buffers: int
    checkpoint_copy: int
    cache: int
    key_index: int
    scratch: int  # for merging gradients or for evicting, which a rank does for one shard at a time


def row_bytes(table: TableSpec, width: int) -> tuple[int, int]:
    """The bytes of one row of a shard: its weights, and its optimizer state."""
    full_precision = max(table.weight_bytes, 4)
    update = table.update
    if update is None:
        return width * table.weight_bytes, 0
    lower_halves = width * (full_precision - table.weight_bytes)
    state = full_precision * (width * update.state_per_value + update.state_per_row)
    return width * table.weight_bytes, state + lower_halves


def shard_memory(job: Job, world_size: int, shard: Traffic) -> ShardMemory:
    """The bytes that a shard takes on the rank that holds it."""
    table = shard.table
    passes = job.accumulation_steps
    weights, state = row_bytes(table, shard.width)
    ids = shard.ids / passes
    buffers = _lookup_buffers(job, world_size, shard)

    gradient = 0 if shard.fused else int(shard.touched * (_vector_bytes(shard) + 8))
    # Parts of the sum wait to be merged: those of each pass, or of each copy.
    merges = not table.projected and (passes > 1 or shard.replicated)
    unmerged = gradient if merges else 0

    rows = stored_rows(table, shard.rows)
    slots = evicting = cached = 0
    if table.dynamic:
        slots = (rows - 1) * (2 if table.dynamic.admit_after > 1 else 1)
        evicting = rows
    if table.cache_rows is not None:
        cached = min(rows, cached_rows(table.cache_rows, table.rows, shard.rows))
        rows = 0
        # Rows on their way between the disk and the cache.
        buffers += 3 * (shard.touched / passes + cached / 64) * (weights + state)
    if table.remapped:
        buffers += 48 * ids
    return ShardMemory(
        weights=rows * weights,
        optimizer_state=rows * state,
        gradients=gradient + unmerged,
        exchange_buffers=int(buffers),
        checkpoint_copy=rows * (weights + state) if job.saves_a_copy else 0,
        cache=cached * (weights + state),
        key_index=(slots + cached) * SLOT_BYTES,
        scratch=unmerged + (evicting + cached) * _EVICTION_BYTES,
    )


def _vector_bytes(shard: Traffic) -> int:
    return shard.width * max(shard.table.weight_bytes, 4)


def _lookup_buffers(job: Job, world_size: int, shard: Traffic) -> float:
    """The bytes of ids, results and their gradients that the shard's owner holds for a pass."""
    table = shard.table
    passes = job.accumulation_steps
    vector = _vector_bytes(shard)
    ids = shard.ids / passes
    vectors = shard.vectors / passes
    if not table.pooled:
        copies = 3
    elif world_size > 1:
        copies = 1
    else:
        copies = 0  # a lone rank's gradient arrives in the buffer that it was sent from
    buffers = 16 * ids + 24 * vectors + copies * vectors * vector
    if passes > 1:  # one pass's gradient is still held while the next one's arrives
        buffers += 8 * ids + 16 * vectors + vectors * vector
    # Stripes answer for more bags than a rank has, and messages on the heap leave holes to match.
    if table.pooled and 4 * job.micro_batch * job.outputs < _MAPPED_FROM:
        buffers += 2 * vectors * vector * (1 - shard.rows / table.rows)
    # Every rank has three sets of its own logits alive at once: two count as activations, and one
    # here or at the source. An owner's share of everyone's is there for only a part of that time.
    buffers += (4 if shard.replicated else 2) * shard.projected / passes * shard.rows
    return buffers


def stored_rows(table: TableSpec, height: int) -> int:
    """The rows that a shard stores. A dynamic table's has a spare, for keys that have none."""
    return table.dynamic.rows_for(height, table.rows) + 1 if table.dynamic else height


def disk_bytes(table: TableSpec, height: int) -> int:
    if table.cache_rows is None:
        return 0
    return stored_rows(table, height) * sum(row_bytes(table, table.dim))


def source_memory(job: Job, world_size: int, shard: Traffic) -> int:
    """Exchange buffers that the shard adds to every rank, for what they send it and get back."""
    if shard.replicated:
        return 0
    wire_vector = job.wire_bytes * shard.width if world_size > 1 else 0
    sent = 8 * shard.ids + shard.vectors * (8 + wire_vector)
    if shard.rows < shard.table.rows:  # the ids, sorted by stripe, and where each came from
        sent += 64 * shard.ids
    sent += 4 * shard.projected * shard.rows
    return int(sent / job.accumulation_steps / world_size)


def _heap_holes(job: Job, samples: int) -> float:
    """Blocks too small to be mapped leave holes in the heap, logits most, as their size varies."""
    logit_bytes = [4 * samples * table.projected * table.rows for table in job.tables]
    holes = [5.0 * size for size in logit_bytes if size < _MAPPED_FROM]
    # Once the outputs are half the size that is mapped, the wider layers' blocks are mapped.
    output_bytes = 4 * samples * job.outputs
    if output_bytes < _MAPPED_FROM // 2:
        holes.append(2.5 * output_bytes)
    return sum(holes)


def common_memory(job: Job, cluster: Cluster) -> dict[str, int]:
    """What every rank needs, wherever the tables go."""
    world_size = cluster.world_size
    samples = math.ceil(job.micro_batch / world_size)
    # The step's ids, for all passes.
    ids = sum(t.pooling + t.features for t in job.tables) * job.accumulation_steps
    on_cpu = cluster.hardware.device == "cpu"
    shared_memory = 0
    if on_cpu and cluster.ranks_per_host >= world_size:
        shared_memory = 4 * (world_size - 1) * shared_memory_slot_bytes(world_size)
    holes = _heap_holes(job, samples) if on_cpu else 0
    dense = job.dense
    bucket = dense.bucket_bytes if world_size > 1 else 0
    checkpoint_copy = 0
    if job.saves_a_copy:
        checkpoint_copy = int(dense.parameters * (dense.bytes_per_parameter - dense.bucket_bytes))
    return {
        "exchange_buffers": shared_memory,
        "checkpoint_copy": checkpoint_copy,
        "dense_model": int(dense.parameters * (dense.bytes_per_parameter + bucket)),
        # With each lookup's output, and its gradient.
        "activations": int(samples * (dense.activation_bytes + 8 * job.outputs) + holes),
        "data": job.data_bytes + int(8 * samples * ids),
        "runtime": cluster.hardware.runtime_bytes + (job.library_bytes if on_cpu else 0),
    }
