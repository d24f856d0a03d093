"""The work that one shard of a table brings, from which its memory and its time both follow."""

from typing import NamedTuple

from shardwright.planner.specs.job import Job, TableSpec


class Traffic(NamedTuple):
    """Counts are for a whole step."""

    table: TableSpec
    rows: int
    width: int
    replicated: bool
    ids: float  # looked up in the shard
    vectors: float  # that it returns, each `width` wide
    projected: float  # vectors that a tied output layer multiplies with it
    touched: float  # distinct rows with a gradient
    fused: bool  # a kernel applies the gradient as it arrives, with no sum by row first


def traffic(
    job: Job, world_size: int, table: TableSpec, rows: int, width: int, replicated: bool
) -> Traffic:
    """The work of a shard of `rows` x `width`, or of one copy if it is `replicated`."""
    share = rows / table.rows
    global_ids = job.batch_size * table.pooling
    samples = job.batch_size / world_size if replicated else job.batch_size
    # Any stripe may be the one that holds the most frequent id.
    hottest = table.skew.hottest if table.skew else 0
    ids = samples * table.pooling * (hottest + (1 - hottest) * share)
    update = table.update
    fused = (
        update is not None
        and update.name in ("sgd", "adagrad", "rowwise_adagrad")
        and update.plain
        and not update.momentum
        and (update.name != "rowwise_adagrad" or width == table.dim)
        and job.fused_kernels
        and job.accumulation_steps == 1
        and not job.reads_gradients
        and table.pooled
        and table.weight_bytes == 4
        and not table.projected
        and not (replicated and world_size > 1)
    )
    touched: float
    if update is None:
        touched = 0
    elif table.projected:
        touched = rows
    else:
        touched = table.distinct(global_ids) * share
    return Traffic(
        table=table,
        rows=rows,
        width=width,
        replicated=replicated,
        ids=ids,
        vectors=samples * table.features if table.pooled else ids,
        projected=samples * table.projected,
        touched=touched,
        fused=fused,
    )
