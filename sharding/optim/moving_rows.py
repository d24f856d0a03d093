"""The rows that a step moves, in blocks that bound the memory of a rule in torch ops."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardwright.sharding.blocks import row_blocks
from shardwright.sharding.tables.table import Index, Shard
from shardwright.sharding.transfer import upload

_CPU_BLOCK_VALUES = 2**18  # temporaries of this size stay in cache
_DEVICE_BLOCK_VALUES = 2**22  # an op on fewer takes less time than its launch


class Block(NamedTuple):
    """Some rows of a shard, and their gradient, which must not be changed.

    `read` and `write` work on [block rows, shard width], or [block rows, 1] for row-wise state.
    """

    shard: Shard
    rows: Index
    gradient: Tensor  # [block rows, shard width]

    def read(self, name: str) -> Tensor:
        return self.shard.read(name, self.rows)

    def write(self, name: str, values: Tensor) -> None:
        self.shard.write(name, self.rows, values)

    def decayed_gradient(self) -> Tensor:
        """The gradient plus L2 weight decay: [block rows, shard width]."""
        decay = self.shard.table.group["weight_decay"]
        return self.gradient.add(self.read("weight"), alpha=decay) if decay else self.gradient


def blocks_of(shard: Shard) -> Iterator[Block]:
    """The rows of `shard` that this step moves, in blocks."""
    table = shard.table
    height, width = shard.weight.shape
    block_values = _CPU_BLOCK_VALUES if shard.weight.is_cpu else _DEVICE_BLOCK_VALUES
    rows, values = shard.gradient.as_rows()  # [touched rows], [touched rows, width]
    if len(rows) == height:
        for span in row_blocks(height, width, block_values):
            yield Block(shard, span, values[span])
    elif not table.moves_all_rows:
        for span in row_blocks(len(rows), width, block_values):
            yield Block(shard, rows[span], values[span])
    else:  # rows that were not looked up move too, with a gradient of zero
        spans = list(row_blocks(height, width, block_values))
        tops = upload(np.array([0, *(span.stop for span in spans)]), rows.device)
        edges = pairwise(torch.searchsorted(rows, tops).tolist())
        for span, (first, end) in zip(spans, edges, strict=True):
            gradient = values.new_zeros(span.stop - span.start, width)
            gradient.index_copy_(0, rows[first:end] - span.start, values[first:end])
            yield Block(shard, span, gradient)


def all_blocks(shards: Sequence[Shard]) -> Iterator[Block]:
    for shard in shards:
        yield from blocks_of(shard)
