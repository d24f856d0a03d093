"""The addresses of shards' weights and optimizer state, as the programs are given them."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from shardwright.sharding.comm.transport import Numbers
from shardwright.sharding.kernels.triton import common
from shardwright.sharding.kernels.triton.launching import first_value, vector_width
from shardwright.sharding.tables.table import LOWER_HALF, Shard


class ShardMatrices:
    """For shards that are all fp32 or all bf16, and whose memory never moves."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        dtype = shards[0].weight.dtype
        self.device = shards[0].weight.device
        self.bf16 = dtype == torch.bfloat16
        self._numbers = {shard: number for number, shard in enumerate(shards)}
        self._fields = np.zeros((len(shards), common.SHARD_FIELDS.value), np.int64)
        counts = []
        for shard, fields in zip(shards, self._fields, strict=True):
            fields[[common.HEIGHT.value, common.WIDTH.value]] = shard.weight.shape
            counts.append(shard.place.width)
            for field, matrix in _matrices_of(shard).items():
                fields[field] = matrix.data_ptr()
                if field != common.ROW_SQUARES.value:
                    counts.append(first_value(matrix))
        self.vector = vector_width(dtype, counts)

    def fields_of(self, shards: Sequence[Shard]) -> Numbers:
        """A new array [shards, the fields of common.py], with zeros for those of a gradient."""
        return self._fields[[self._numbers[shard] for shard in shards]]


def _matrices_of(shard: Shard) -> dict[int, Tensor]:
    squares = common.ROW_SQUARES if shard.table.rule == "rowwise_adagrad" else common.SQUARES
    fields = {
        "weight": common.WEIGHTS,
        LOWER_HALF: common.LOWER_HALVES,
        "momentum_buffer": common.MOMENTUM,
        "exp_avg": common.MOMENTUM,
        "exp_avg_sq": common.SQUARES,
        "sum": squares,
    }
    return {fields[name].value: view.matrix for name, view in shard.views.items()}
