"""What the replicas of a shard send each other in a step. See sharding/tables/replicas.py."""

from typing import NamedTuple

from shardwright.planner.cost.traffic import Traffic
from shardwright.planner.specs.job import Job

_ID_BYTES = 16  # with its number of occurrences


class Exchange(NamedTuple):
    """One replica's part. A replicated table has none: its copies sum over all ranks."""

    dense_bytes: float = 0  # of a gradient for every row, which is all-reduced
    rows: float = 0  # that it has a gradient for, and sends to each other replica
    row_bytes: int = 0  # of one such gradient, with its row's number
    id_bytes: float = 0  # of the ids of a dynamic or cached table, which each other replica gets

    def gathered_bytes(self, replicas: int) -> float:
        """Of all replicas' row gradients."""
        return replicas * self.rows * self.row_bytes

    def buffer_bytes(self, replicas: int) -> float:
        """Of its own rows' gradients, of the message with a copy for each, and of what arrives."""
        return self.rows * self.row_bytes + 2 * self.gathered_bytes(replicas)

    def sent_bytes(self, replicas: int) -> float:
        to_each = 2 * self.dense_bytes / replicas + self.rows * self.row_bytes + self.id_bytes
        return (replicas - 1) * to_each


def exchange_of(job: Job, shard: Traffic) -> Exchange:
    table = shard.table
    if job.replicas == 1 or shard.replicated:
        return Exchange()
    id_bytes = _ID_BYTES * shard.ids if table.remapped else 0
    if table.update is None:
        return Exchange(id_bytes=id_bytes)
    value_bytes = max(table.weight_bytes, 4)
    if table.rows <= table.update.dense_rows or table.projected:
        return Exchange(value_bytes * shard.rows * (shard.width + 1), id_bytes=id_bytes)
    rows = table.distinct(job.group_batch * table.pooling) * shard.rows / table.rows
    return Exchange(rows=rows, row_bytes=value_bytes * shard.width + 8, id_bytes=id_bytes)
