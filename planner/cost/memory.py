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
_MAPPED_FROM = 2**25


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
    """Of one row of a shard: its weights, and its optimizer state."""
    exact, update = max(table.weight_bytes, 4), table.update
    if update is None:
        return width * table.weight_bytes, 0
    lower_halves = width * (exact - table.weight_bytes)
    state = exact * (width * update.state_per_value + update.state_per_row)
    return width * table.weight_bytes, state + lower_halves


def shard_memory(job: Job, world_size: int, shard: Traffic) -> ShardMemory:
    """On the rank that holds the shard."""
    table, passes = shard.table, job.accumulation_steps
    weights, state = row_bytes(table, shard.width)
    vector = shard.width * max(table.weight_bytes, 4)
    ids, vectors = shard.ids / passes, shard.vectors / passes
    travels = world_size > 1  # a lone rank's gradient arrives in the buffer that it was sent from
    buffers = 16 * ids + 24 * vectors + (travels if table.pooled else 3) * vectors * vector
    if passes > 1:  # one pass's gradient is still held while the next one's arrives
        buffers += 8 * ids + 16 * vectors + vectors * vector
    # Stripes answer for more bags than a rank has, and messages on the heap leave holes to match.
    if table.pooled and 4 * job.micro_batch * job.outputs < _MAPPED_FROM:
        buffers += 2 * vectors * vector * (1 - shard.rows / table.rows)
    # Every rank has three sets of its own logits alive at once: two count as activations, and one
    # here or at the source. An owner's share of everyone's is there for only a part of that time.
    buffers += (4 if shard.replicated else 2) * shard.projected / passes * shard.rows
    gradient = 0 if shard.fused else int(shard.touched * (vector + 8))
    # Parts of the sum wait to be merged: those of each pass, or of each copy.
    merges = not table.projected and (passes > 1 or shard.replicated)
    rows, slots, cached = stored_rows(table, shard.rows), 0, 0
    if table.dynamic:
        slots = (rows - 1) * (2 if table.dynamic.admit_after > 1 else 1)
    evicting = rows if table.dynamic else 0
    if table.cache_rows is not None:
        rows, cached = 0, min(rows, cached_rows(table.cache_rows, table.rows, shard.rows))
        buffers += 3 * (shard.touched / passes + cached / 64) * (weights + state)  # on their way
    buffers += 48 * ids * table.remapped
    return ShardMemory(
        rows * weights,
        rows * state,
        gradient * (1 + merges),
        int(buffers),
        rows * (weights + state) * job.saves_a_copy,
        cached * (weights + state),
        (slots + cached) * SLOT_BYTES,
        gradient * merges + (evicting + cached) * _EVICTION_BYTES,
    )


def stored_rows(table: TableSpec, height: int) -> int:
    """Of a shard. That of a dynamic table has a spare row, for keys that have none."""
    return table.dynamic.rows_for(height, table.rows) + 1 if table.dynamic else height


def disk_bytes(table: TableSpec, height: int) -> int:
    on_disk = table.cache_rows is not None
    return stored_rows(table, height) * sum(row_bytes(table, table.dim)) * on_disk


def source_memory(job: Job, world_size: int, shard: Traffic) -> int:
    """Exchange buffers that the shard adds to every rank, for what they send it and get back."""
    if shard.replicated:
        return 0
    sent = 8 * shard.ids + shard.vectors * (8 + job.wire_bytes * shard.width * (world_size > 1))
    if shard.rows < shard.table.rows:  # the ids, sorted by stripe, and where each came from
        sent += 64 * shard.ids
    sent += 4 * shard.projected * shard.rows
    return int(sent / job.accumulation_steps / world_size)


def common_memory(job: Job, cluster: Cluster) -> dict[str, int]:
    """What every rank needs, wherever the tables go."""
    world_size = cluster.world_size
    samples = math.ceil(job.micro_batch / world_size)
    # The step's ids, for all passes.
    ids = sum(t.pooling + t.features for t in job.tables) * job.accumulation_steps
    mailboxes = 0
    if cluster.hardware.device == "cpu" and cluster.ranks_per_host >= world_size:
        mailboxes = 4 * (world_size - 1) * shared_memory_slot_bytes(world_size)
    # Blocks too small to be mapped leave holes in the heap, logits most, since their size varies.
    # Once the outputs are half the size that is mapped, the wider layers' blocks are mapped.
    blocks = [
        (5.0, 4 * samples * table.projected * table.rows, _MAPPED_FROM) for table in job.tables
    ]
    blocks.append((2.5, 4 * samples * job.outputs, _MAPPED_FROM // 2))
    on_cpu = cluster.hardware.device == "cpu"
    holes = sum(copies * size for copies, size, limit in blocks if on_cpu and size < limit)
    bucket = job.dense.bucket_bytes if world_size > 1 else 0
    return {
        "exchange_buffers": mailboxes,
        "checkpoint_copy": int(
            job.dense.parameters
            * (job.dense.bytes_per_parameter - job.dense.bucket_bytes)
            * job.saves_a_copy
        ),
        "dense_model": int(job.dense.parameters * (job.dense.bytes_per_parameter + bucket)),
        # With each lookup's output, and its gradient.
        "activations": int(samples * (job.dense.activation_bytes + 8 * job.outputs) + holes),
        "data": job.data_bytes + int(8 * samples * ids),
        "runtime": cluster.hardware.runtime_bytes + job.library_bytes * on_cpu,
    }
