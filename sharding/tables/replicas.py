"""Sums the gradients of a shard's replicas, which lie on the ranks of one column of a mesh.

Replicas keep each row in the same place in memory, also those of a dynamic or cached table: see
lookup/locating.py. All get the same bits, so their steps keep them equal.
"""

import math
import zlib
from collections.abc import Iterable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from shardwright.sharding.comm.communicator import Communicator
from shardwright.sharding.tables.gradient import DenseGradient, coalesce, sum_into_dense
from shardwright.sharding.tables.table import Shard, Table

_ALIGNED_VALUES = 4  # kernels load so many at once, from a buffer that starts at a multiple


def sum_over_replicas(tables: Sequence[Table], replicas: Communicator) -> None:
    """Give each local shard of `tables` the sum of its replicas' gradients. Collective.

    Small tables share one all-reduce, and the others one exchange of the rows touched. A gradient
    for every row is summed in place.
    """
    listed = repr([(table.name, table.dense_gradient) for table in tables])
    replicas.agree(f"of the tables {zlib.crc32(listed.encode(errors='replace')):08x}")
    for dtype in dict.fromkeys([table.exact_dtype for table in tables]):
        alike = [table for table in tables if table.exact_dtype == dtype]
        large = [table for table in alike if not table.small]
        if small_shards := _local_shards(table for table in alike if table.small):
            replicas.all_reduce_announced_(into_one_buffer(small_shards))
        for shard in _local_shards(table for table in large if table.dense_gradient):
            replicas.all_reduce_announced_(shard.gradient.as_dense().sums)
        if sparse := [table for table in large if not table.dense_gradient]:
            _sum_touched_rows(_local_shards(sparse), dtype, replicas)


def _local_shards(tables: Iterable[Table]) -> list[Shard]:
    return [shard for table in tables for shard in table.local_shards]


def into_one_buffer(shards: Sequence[Shard]) -> Tensor:
    """Make the shards' gradients dense, and return the flat buffer that they all lie in."""
    shapes = [shard.weight.shape for shard in shards]
    sizes = [height * (width + 1) for height, width in shapes]
    aligned_sizes = [math.ceil(size / _ALIGNED_VALUES) * _ALIGNED_VALUES for size in sizes]
    *starts, total = accumulate(aligned_sizes, initial=0)
    flat = shards[0].weight.new_zeros(total, dtype=shards[0].table.exact_dtype)
    gradients = [shard.gradient for shard in shards]
    for (height, width), gradient, start in zip(shapes, gradients, starts, strict=True):
        middle = start + height * width
        sums = flat[start:middle].view(height, width)
        gradient.use_dense(DenseGradient(sums, flat[middle : middle + height]))
    sum_into_dense(gradients)
    for gradient in gradients:
        gradient.as_dense()  # adds the passes that no kernel holds
    return flat


def _sum_touched_rows(shards: Sequence[Shard], dtype: torch.dtype, replicas: Communicator) -> None:
    """Every replica gets the others' rows, and adds them in the order of the replicas.

    Collective, also where there are no `shards`.
    """
    own = [shard.gradient.as_rows() for shard in shards]
    own_counts = [len(gradient.rows) for gradient in own]
    no_rows = torch.empty(0, dtype=torch.int64, device=replicas.device)
    rows = torch.cat([no_rows, *(gradient.rows for gradient in own)])
    values = torch.cat([no_rows.to(dtype), *(gradient.values.reshape(-1) for gradient in own)])
    del own
    for shard in shards:
        shard.gradient.clear()

    counts = [numbers.tolist() for numbers in replicas.all_gather_int_lists(own_counts)]
    sizes = [  # like `counts`, [replicas][shards]
        [count * shard.place.width for count, shard in zip(of_replica, shards, strict=True)]
        for of_replica in counts
    ]
    if not shards:
        return
    rows_by_shard = _gather_parts(rows, counts, replicas)
    values_by_shard = _gather_parts(values, sizes, replicas)
    del rows, values
    for shard, shard_rows, shard_values in zip(shards, rows_by_shard, values_by_shard, strict=True):
        vectors = torch.cat(shard_values).view(-1, shard.place.width)
        shard.gradient.add_rows(coalesce(torch.cat(shard_rows), vectors))


def _gather_parts(
    message: Tensor, sizes: list[list[int]], replicas: Communicator
) -> list[tuple[Tensor, ...]]:
    """For each shard, its part of each replica's flat message. `sizes` is [replicas][shards]."""
    messages = replicas.all_gather_announced(message, list(map(sum, sizes)))
    return list(zip(*map(Tensor.split_with_sizes, messages, sizes), strict=True))
