"""Several EmbeddingBag tables behind one call, which `shard` turns into one all-to-all."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from shardwright.errors import ShardwrightError
from shardwright.sharding.eager import runs_eagerly
from shardwright.sharding.lookup.features import Features
from shardwright.sharding.modules.jagged import BatchReader, Feature, Jagged, split_features
from shardwright.sharding.modules.table_config import TableConfig, dynamic_of
from shardwright.sharding.tables.init import Distribution, draw_rows, draw_seed


class LookupHandle:
    """What `EmbeddingBagCollection.start` returns."""

    def __init__(self, finish: Callable[[], Tensor]) -> None:
        self._finish: Callable[[], Tensor] | None = finish
        self._inference = torch.is_inference_mode_enabled()
        self._grad_enabled = torch.is_grad_enabled()

    @runs_eagerly
    def wait(self) -> Tensor:
        """The collection's output, in the grad mode of `start`. It is always the same tensor."""
        if self._finish is not None:
            with torch.inference_mode(self._inference), torch.set_grad_enabled(self._grad_enabled):
                self._output = self._finish()
            self._finish = None
        return self._output


class EmbeddingBagCollection(nn.Module):
    """Maps a `JaggedBatch` to [samples, the features' vectors side by side].

    >>> bags = EmbeddingBagCollection(
    ...     [TableConfig("user", 1000, 16), TableConfig("item", 500, 16, features=["seen", "next"])]
    ... )
    >>> bags.feature_names
    ['user', 'seen', 'next']

    Built on the meta device and then sharded, it starts from the very values that it would have
    had unsharded under the same seed.
    """

    def __init__(
        self,
        tables: Sequence[TableConfig],
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not tables:
            raise ShardwrightError("an EmbeddingBagCollection needs at least one table")
        for name, count in Counter(table.name for table in tables).items():
            if count > 1:
                raise ShardwrightError(f"{count} tables are named '{name}'")
            if not name or "." in name:
                raise ShardwrightError(f"a table's name must be text without a dot, not '{name}'")
        self.configs = tuple(tables)
        self.feature_names: list[str] = []
        self.feature_configs: list[TableConfig] = []  # the table that each feature reads
        for table in tables:
            for name in table.features or [table.name]:
                self.feature_names.append(name)
                self.feature_configs.append(table)
        self.seed = draw_seed()
        self.tables = nn.Module()
        for table in tables:
            weight_device = "meta" if dynamic_of(table) else device
            weight = torch.empty(table.rows, table.dim, device=weight_device, dtype=dtype)
            if not weight.is_meta:
                for start, block in self._initial_rows(table, weight.device):
                    weight[start : start + len(block)] = block
            bag = nn.EmbeddingBag.from_pretrained(weight, freeze=False, mode=table.pooling)
            # Not add_module, which refuses names such as "type" that are also methods of Module.
            self.tables._modules[table.name] = bag

    def bag(self, name: str) -> nn.EmbeddingBag:
        """The module of the table `name`."""
        return cast(nn.EmbeddingBag, self.tables._modules[name])

    def initial(self, table: TableConfig, seed: int) -> tuple[Distribution, int]:
        """The distribution and the seed of a table's initial values."""
        digest = hashlib.blake2b(f"{seed}/{table.name}".encode(), digest_size=8).digest()
        bound = table.init_std * 3**0.5
        return Distribution("uniform", -bound, 2 * bound), int.from_bytes(digest)

    def _initial_rows(
        self, table: TableConfig, device: torch.device
    ) -> Iterator[tuple[int, Tensor]]:
        """A table's initial values in blocks: a block's first row, and its [block rows, dim]."""
        distribution, seed = self.initial(table, self.seed)
        return draw_rows(distribution, seed, (0, table.rows), table.dim, device)

    def read(self, batch: Jagged) -> list[Feature]:
        """The batch's features, checked and in the order of `feature_names`."""
        features = BatchReader(self.feature_names)(batch)
        refuse_weighted_means(features, (t for t in self.configs if t.pooling == "mean"))
        return split_features(features)

    def start(self, batch: Jagged) -> LookupHandle:
        """Begin the lookup, so that its vectors travel while other layers run. Collective.

        >>> handle = bags.start(batch)
        >>> dense = bottom_mlp(numbers)
        >>> pooled = handle.wait()  # what bags(batch) gives

        In backward, the tables' gradients then travel while those layers' are computed.
        """
        output = self(batch)
        return LookupHandle(lambda: output)

    def prefetch(self, batch: Jagged) -> None:
        """Send the ids of a later batch now, and start to fetch its uncached rows. Collective.

        >>> loss = loss_of(bags(batch))
        >>> bags.prefetch(next_batch)
        >>> loss.backward()

        It changes no result. If any rank then looks up another batch, or has changed this one, the
        ids are sent afresh. A bad batch raises at its lookup. The last two prefetches are kept.
        """

    def forward(self, batch: Jagged) -> Tensor:
        """Returns [samples, sum of the features' dims], in the order of `feature_names`."""
        for table in self.configs:
            if dynamic_of(table):
                raise ShardwrightError(
                    f"table '{table.name}' is dynamic: call shard() on the model"
                )
        pooled = []
        for feature, table in zip(self.read(batch), self.feature_configs, strict=True):
            offsets = feature.lengths.cumsum(0) - feature.lengths
            pooled.append(self.bag(table.name)(feature.ids, offsets, feature.weights))
        return torch.cat(pooled, 1)


def refuse_weighted_means(features: Features, mean_tables: Iterable[TableConfig]) -> None:
    table = None if features.weights is None else next(iter(mean_tables), None)
    if table is not None:
        raise ShardwrightError(f"table '{table.name}' pools by mean, which takes no weights")
