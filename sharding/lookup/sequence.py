"""A vector for each id, as from `nn.Embedding`."""

import operator

import torch
from torch import Tensor

from shardwright.sharding.lookup.autograd_edge import TableSource
from shardwright.sharding.lookup.input_dist import ReadBatch
from shardwright.sharding.lookup.lookup import Lookup, Options


class SequenceLookup:
    """Gives [its ids, dim] for each feature. The row `padding`, if any, gets no gradient."""

    def __init__(
        self,
        path: str,
        source: TableSource,
        options: Options,
        *,
        padding: int | None = None,
        gradients_wait: bool = False,
    ) -> None:
        self._lookup = Lookup(
            path, source, options, pooled=False, padding=padding, gradients_wait=gradients_wait
        )
        self._dims = [table.dim for table in source.tables]
        self._dtype = source.tables[0].dtype

    def __call__(self, read_batch: ReadBatch, *, training: bool = True) -> list[Tensor]:
        """Collective."""
        pending = self._lookup.start(read_batch, training=training)
        flat = pending.wait().to(self._dtype)
        id_counts = pending.buckets.id_counts
        # Unlike `split`, this lets the caller change a feature's vectors in place.
        parts = torch.unsafe_split_with_sizes(flat, list(map(operator.mul, id_counts, self._dims)))
        return list(map(Tensor.view, parts, id_counts, self._dims))

    def prefetch(self, read_batch: ReadBatch) -> None:
        self._lookup.prefetch(read_batch)
