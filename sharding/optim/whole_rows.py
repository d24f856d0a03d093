"""What row-wise Adagrad must know of a row whose columns lie in several shards."""

from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor

from shardwright.sharding.optim.moving_rows import blocks_of
from shardwright.sharding.tables.joint import JointGradient
from shardwright.sharding.tables.table import Shard, Table


def whole_row_squares(
    tables: Sequence[Table], joints: Sequence[JointGradient]
) -> dict[Shard, Tensor]:
    """For local shards narrower than their table, the squared gradient summed over each whole row.

    Each result is [rows that the step moves]. A stripe is the shards that hold the same rows. They
    saw the same ids, so they list the same rows. Collective if any table is split by columns.
    The shards in `joints` are measured by their kernel.
    """
    stripes = [
        (table, stripe) for table in tables if table.needs_whole_rows for stripe in table.stripes
    ]
    if not stripes:
        return {}
    comm = tables[0].comm.named("the tables' step()")
    any_double = any(table.dtype == torch.float64 for table in tables)
    # `empty` leads each cat, which then has an input and the same dtype on every rank.
    empty = torch.empty(0, dtype=torch.float64 if any_double else torch.float32, device=comm.device)

    measured = {
        shard: squares for joint in joints for shard, squares in joint.row_squares().items()
    }

    outgoing: list[list[Tensor]] = [[] for _ in range(comm.size)]  # by destination rank
    local_stripes: list[tuple[list[Shard], list[int]]] = []  # local shards, and the stripe's ranks
    for table, stripe in stripes:
        local_shards = [
            table.shards[placement] for placement in stripe if placement.rank == comm.rank
        ]
        if not local_shards:
            continue
        parts = [
            measured[shard] if shard in measured else _shard_row_squares(shard, empty)
            for shard in local_shards
        ]
        squares = torch.stack(parts).sum(0)
        ranks = sorted({placement.rank for placement in stripe})
        local_stripes.append((local_shards, ranks))
        for rank in ranks:
            outgoing[rank].append(squares)

    # Two ranks send each other the same stripes in the same order, so the sizes hold both ways.
    stripe_sizes = [[len(squares) for squares in to_rank] for to_rank in outgoing]
    splits = [sum(sizes) for sizes in stripe_sizes]
    message = torch.cat([empty, *chain.from_iterable(outgoing)])
    received = comm.all_to_all(message, splits, splits).split_with_sizes(splits)
    incoming = [
        iter(from_rank.split_with_sizes(sizes))
        for from_rank, sizes in zip(received, stripe_sizes, strict=True)
    ]

    by_shard: dict[Shard, Tensor] = {}
    for local_shards, ranks in local_stripes:
        row_sums = torch.stack([next(incoming[rank]) for rank in ranks]).sum(0)
        by_shard |= dict.fromkeys(local_shards, row_sums)
    return by_shard


def _shard_row_squares(shard: Shard, empty: Tensor) -> Tensor:
    """The squared gradient summed over the shard's columns: [rows that the step moves]."""
    by_block = [block.decayed_gradient().square().sum(1) for block in blocks_of(shard)]
    return torch.cat([empty, *by_block])
