"""A vector for each bag, as from `nn.EmbeddingBag`."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from shardwright.sharding.lookup.autograd_edge import TableSource
from shardwright.sharding.lookup.features import Features
from shardwright.sharding.lookup.input_dist import ReadBatch
from shardwright.sharding.lookup.lookup import Lookup, Options


class PooledLookup:
    """Gives [samples, the features' dims side by side]. Feature i is a mean if `means[i]`."""

    def __init__(
        self,
        path: str,
        source: TableSource,
        means: Sequence[bool],
        options: Options,
        *,
        gradients_wait: bool = False,
    ) -> None:
        self._lookup = Lookup(path, source, options, pooled=True, gradients_wait=gradients_wait)
        self.tables = source.tables
        self._any_mean = any(means)
        device = self.tables[0].comm.device
        self._is_sum = torch.tensor([not mean for mean in means], device=device).unsqueeze(1)
        dims = torch.tensor([table.dim for table in self.tables], device="cpu")
        self._feature_of_column = torch.repeat_interleave(dims).to(device)

    def start(self, read_batch: ReadBatch, *, training: bool = True) -> Callable[[], Tensor]:
        """Begin a lookup, and return the function that waits for its output. Collective."""
        pending = self._lookup.start(read_batch, training=training)
        if not self._any_mean:
            return pending.wait
        divisors = self._divisors(pending.features)
        return lambda: pending.wait() / divisors

    def prefetch(self, read_batch: ReadBatch) -> None:
        self._lookup.prefetch(read_batch)

    def _divisors(self, features: Features) -> Tensor:
        """[samples, all features' dims]. A mean is over the whole bag, which no owner has seen."""
        lengths = features.lengths[features.order.index].clamp(min=1).masked_fill_(self._is_sum, 1)
        return lengths.t().to(self._lookup.dtype).index_select(1, self._feature_of_column)
