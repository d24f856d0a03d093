"""The work that one shard of a table brings, from which its memory and its time both follow."""

from typing import NamedTuple

from shardwright.planner.cost import requests
from shardwright.planner.cost.requests import RequestCounts
from shardwright.planner.specs.cluster import Cluster
from shardwright.planner.specs.job import MOST_HELD_PASSES, Job, TableSpec


class Traffic(NamedTuple):
    """Counts are expectations, for a whole step. Vectors are `width` wide.

    Any stripe may be the one that holds the most frequent id, so `own` and `remote` are those of
    a stripe that does. `usual` gets summed over all stripes, so it is that of a mean stripe.
    """

    table: TableSpec
    rows: int
    width: int
    replicated: bool
    own: RequestCounts  # of the rank that holds it
    remote: RequestCounts  # of all other ranks together
    usual: RequestCounts  # of one other rank
    projected: float  # vectors that a tied output layer multiplies with it
    touched: float  # distinct rows with a gradient, from any replica
    fused: bool  # a kernel applies the gradient as it arrived, with no sum by row first
    held: bool  # our C kernel does so, and until the step keeps all passes

    @property
    def ids(self) -> float:
        """That are looked up in the shard."""
        return self.own.ids + self.remote.ids

    @property
    def vectors(self) -> float:
        """That it returns."""
        return self.own.vectors + self.remote.vectors

    @property
    def logits(self) -> float:
        """That a tied output layer makes of it, and that are held whole or travel."""
        return 0 if self.table.summed_logits else self.projected * self.rows


def traffic(
    job: Job, world_size: int, table: TableSpec, rows: int, width: int, parts: float
) -> Traffic:
    """The work of a shard of `rows` x `width`. The table's stripes cut a bag into `parts` parts."""
    samples = job.group_batch / world_size
    share = rows / table.rows
    usual = remote_requests(job, table, samples, share, parts)
    busiest = usual
    if table.skew:
        busiest = remote_requests(job, table, samples, share, parts, hottest=True)
    own = busiest
    if world_size == 1 or (rows, width) == (table.rows, table.dim):  # no shard is remote to it
        own = _bag_requests(job, table, samples, _with_hottest(table, share))
    return _sharded(job, world_size, table, rows, width, own, busiest, usual)


def replicated_traffic(job: Job, world_size: int, table: TableSpec) -> Traffic:
    """The work of one copy."""
    samples = job.group_batch / world_size
    return Traffic(
        table=table,
        rows=table.rows,
        width=table.dim,
        replicated=True,
        own=_bag_requests(job, table, samples, 1),
        remote=RequestCounts(),
        usual=RequestCounts(),
        projected=samples * table.projected,
        touched=_touched(job, table, table.rows),
        fused=world_size == 1 and _is_fused(job, table, table.dim),
        held=world_size == 1 and _is_held(job, table),
    )


def uneven_traffic(job: Job, world_size: int, table: TableSpec, rows: int) -> Traffic:
    """No less than the work of a stripe of `rows`, whatever the others are, and linear in them."""
    passes = job.accumulation_steps
    # Uneven stripes fill ranks, so a table has about as many as its share of all values needs.
    usual_stripes = 1 + world_size * table.rows * table.dim // job.table_values

    def bound(share: float) -> RequestCounts:
        samples = job.group_batch / world_size / passes
        return requests.linear_bound(
            table, samples, share, usual_stripes=usual_stripes, most_stripes=world_size
        ).times(passes)

    share = rows / table.rows
    busiest = bound(_with_hottest(table, share))
    return _sharded(job, world_size, table, rows, table.dim, busiest, busiest, bound(share))


def remote_requests(
    job: Job, table: TableSpec, samples: float, share: float, parts: float, *, hottest: bool = False
) -> RequestCounts:
    """What a rank with `samples` in a step asks of `share` of a table that it does not hold whole.

    With `hottest`, that share has the most frequent id.
    """
    passes = job.accumulation_steps
    if job.sparse_exchange and requests.asks_for_distinct_ids(table, samples / passes, parts):
        return requests.of_distinct_ids(table, samples / passes, share).times(passes)
    return _bag_requests(job, table, samples, _with_hottest(table, share) if hottest else share)


def _bag_requests(job: Job, table: TableSpec, samples: float, share: float) -> RequestCounts:
    if job.sparse_exchange:
        return requests.of_bags(table, samples, share)
    return requests.of_every_bag(table, samples, share)


def _with_hottest(table: TableSpec, share: float) -> float:
    """The share of the ids that goes to `share` of the rows, if the most frequent is among them."""
    hottest = table.skew.hottest if table.skew else 0
    return hottest + (1 - hottest) * share


def _sharded(
    job: Job,
    world_size: int,
    table: TableSpec,
    rows: int,
    width: int,
    own: RequestCounts,
    busiest: RequestCounts,
    usual: RequestCounts,
) -> Traffic:
    return Traffic(
        table=table,
        rows=rows,
        width=width,
        replicated=False,
        own=own,
        remote=busiest.times(world_size - 1),
        usual=usual,
        projected=job.group_batch * table.projected,
        touched=_touched(job, table, rows),
        fused=_is_fused(job, table, width),
        held=_is_held(job, table),
    )


def _touched(job: Job, table: TableSpec, rows: int) -> float:
    if table.update is None:
        return 0
    if table.projected:
        return rows
    return table.distinct(job.batch_size * table.pooling) * rows / table.rows


def writes_in_place(job: Job, cluster: Cluster) -> bool:
    """Whether ranks write vectors and gradients straight into each other's memory."""
    shares_memory = cluster.world_size > 1 and not cluster.asynchronous
    return shares_memory and job.sparse_exchange and job.wire_bytes == 4


def has_own_kernel(job: Job, table: TableSpec) -> bool:
    """Whether our C kernel updates the table, if its gradient is not a list of rows."""
    serves = job.fused_kernels and job.holds_passes and table.weight_bytes == 4
    return serves and table.update is not None and not table.projected


def _is_held(job: Job, table: TableSpec) -> bool:
    few_passes = job.accumulation_steps <= MOST_HELD_PASSES
    return has_own_kernel(job, table) and few_passes and job.replicas == 1


def _is_fused(job: Job, table: TableSpec, width: int) -> bool:
    """FBGEMM fuses less than our kernel does."""
    if job.holds_passes:
        return _is_held(job, table)
    update = table.update
    return (
        update is not None
        and update.name in ("sgd", "adagrad", "rowwise_adagrad")
        and update.plain
        and not update.momentum
        and (update.name != "rowwise_adagrad" or width == table.dim)
        and job.fused_kernels
        and job.accumulation_steps == 1
        and job.replicas == 1
        and not job.reads_gradients
        and (table.pooled or not table.may_pad)
        and table.weight_bytes == 4
        and not table.projected
    )
