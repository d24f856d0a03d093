"""The table kernel for GPUs."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from shardwright.sharding.kernels.bags import Bags, BagsGradient
from shardwright.sharding.kernels.portable import PortableKernel
from shardwright.sharding.kernels.triton import forward
from shardwright.sharding.kernels.triton.joint import TritonJointGradient
from shardwright.sharding.kernels.triton.launching import launch, tile_for
from shardwright.sharding.kernels.triton.matrices import ShardMatrices
from shardwright.sharding.kernels.triton.terms import SortedTerms
from shardwright.sharding.tables.gradient import RowGradient, ShardGradient
from shardwright.sharding.tables.table import Shard
from shardwright.sharding.transfer import upload


class TritonKernel(PortableKernel):
    """For shards that are all fp32 or all bf16. Only `sum_held` reads the device."""

    def __init__(self, shards: Sequence[Shard], dtype: torch.dtype) -> None:
        super().__init__(shards, dtype)
        self._matrices = ShardMatrices(shards)
        self._device = self._matrices.device
        self._table = upload(self._matrices.fields_of(shards), self._device)
        self._shard_of = {shard.gradient: shard for shard in shards}
        self._widest = max(self.widths)
        self.holds_gradients = True

    def pool(self, bags: Bags) -> Tensor:
        message = bags.ids.new_empty(bags.message_size, dtype=torch.float32)
        bag_count = len(bags.positions)
        if bag_count:
            tile = tile_for(self._widest)
            launch(
                forward.pool,
                tile.grid(bag_count, self._widest),
                self._table,
                len(self.shards),
                bags.starts,
                bags.offsets,
                bags.positions,
                bag_count,
                bags.ids,
                bags.weights,
                message,
                BF16=self._matrices.bf16,
                VECTOR=self._matrices.vector,
                ROWS=tile.rows,
                COLUMNS=tile.columns,
            )
        return message

    def joint_gradient(self, shards: Sequence[Shard], *, every_row: bool) -> TritonJointGradient:
        terms = self._terms_of(shards[0].gradient) if shards[0].gradient.deferred else None
        return TritonJointGradient(self._matrices, shards, terms, every_row=every_row)

    def add_to_dense(self, gradients: Sequence[ShardGradient]) -> None:
        self._unscaled(gradients).add_to_dense()

    def sum_held(self, gradient: ShardGradient) -> RowGradient:
        return self._unscaled([gradient]).as_rows()

    def _unscaled(self, gradients: Sequence[ShardGradient]) -> TritonJointGradient:
        shards = [self._shard_of[gradient] for gradient in gradients]
        terms = self._terms_of(gradients[0])
        return TritonJointGradient(self._matrices, shards, terms, scaled=False)

    def _terms_of(self, gradient: ShardGradient) -> SortedTerms:
        """One sort serves all shards that hold the same passes, for as long as they do."""
        if gradient.sorted_terms is None:
            alike = [shard for shard in self.shards if shard.gradient.deferred == gradient.deferred]
            terms = SortedTerms(cast(Sequence[BagsGradient], gradient.deferred), alike)
            for shard in alike:
                shard.gradient.sorted_terms = terms
        return cast(SortedTerms, gradient.sorted_terms)
