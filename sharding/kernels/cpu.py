"""Our own kernels for fp32 tables on the CPU, from tables.c."""

from array import array
from collections.abc import Mapping, Sequence
from itertools import chain, repeat

import torch
from torch import Tensor

from shardwright.sharding import extension
from shardwright.sharding.kernels.bags import Bags, FusedUpdate
from shardwright.sharding.kernels.plain_rules import PlainRulesKernel
from shardwright.sharding.tables.table import Shard

_NO_UPDATE = (-1, 0.0, 0.0)


class CpuKernel(PlainRulesKernel):
    """One call serves all shards, whatever their widths and optimizer settings."""

    def __init__(self, shards: Sequence[Shard], dtype: torch.dtype) -> None:
        super().__init__(shards, dtype)
        self._shard_structs = array("q")
        for shard in shards:
            state = shard.views["sum"].matrix if "sum" in shard.views else None
            self._shard_structs += extension.struct(shard.weight, state, shard.place.width)

    def pool(self, bags: Bags) -> Tensor:
        message = torch.empty(bags.message_size, dtype=torch.float32, device="cpu")
        extension.call(
            extension.TABLES,
            "pool",
            self._shard_structs,
            len(self.shards),
            _bags_struct(bags),
            message,
            torch.get_num_threads(),
        )
        return message

    def update(self, bags: Bags, gradient: Tensor, updates: Mapping[Shard, FusedUpdate]) -> None:
        assert gradient.shape == (bags.message_size,) and gradient.dtype == torch.float32
        by_shard = map(updates.get, self.shards, repeat(_NO_UPDATE))
        extension.call(
            extension.TABLES,
            "update",
            self._shard_structs,
            array("d", chain.from_iterable(by_shard)),
            len(self.shards),
            _bags_struct(bags),
            gradient,
            torch.get_num_threads(),
        )


def _bags_struct(bags: Bags) -> "array[int]":
    return extension.struct(bags.starts, bags.offsets, bags.positions, bags.ids, bags.weights)
