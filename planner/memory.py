"""Bytes that a rank needs, item by item."""

import math

from shardwright.planner.job import Job, TableSpec

ITEMS = (
    "weights",
    "optimizer_state",
    "gradients",
    "exchange_buffers",
    "dense_model",
    "activations",
    "data",
    "runtime",
)


def shard_memory(job: Job, table: TableSpec, rows: int, width: int, share: float) -> dict[str, int]:
    """What a rank needs for `rows` x `width` of a table, looked up for `share` of the samples."""
    values = rows * width
    state_bytes = max(table.weight_bytes, 4)
    samples = job.micro_batch * share
    ids = samples * table.pooling * rows / table.rows
    vectors = samples * table.features if table.pooled else ids
    state = gradients = 0.0
    if table.update is not None:
        state = values * (state_bytes - table.weight_bytes) + state_bytes * (
            values * table.update.state_per_value + rows * table.update.state_per_row
        )
        touched = rows if table.projected else min(rows, ids * job.accumulation_steps)
        gradients = touched * width * state_bytes
    return {
        "weights": values * table.weight_bytes,
        "optimizer_state": int(state),
        "gradients": int(gradients),
        "exchange_buffers": int(16 * (ids + vectors) + 2 * vectors * width * state_bytes),
    }


def common_memory(job: Job, world_size: int) -> dict[str, int]:
    """What every rank needs, wherever the tables go."""
    samples = math.ceil(job.micro_batch / world_size)
    looked_up = sum(t.dim * (t.features if t.pooled else t.pooling) for t in job.tables)
    return {
        "exchange_buffers": int(2 * 4 * samples * looked_up),
        "dense_model": int(job.dense.parameters * job.dense.bytes_per_parameter),
        "activations": int(samples * job.dense.activation_bytes),
        "data": job.data_bytes,
        "runtime": job.runtime_bytes,
    }
