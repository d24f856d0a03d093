"""Several EmbeddingBag tables behind one call, which `shard` turns into one all-to-all."""

from collections.abc import Callable, Iterable
from typing import cast

import torch
from torch import Tensor, nn

from shardwright.errors import ShardwrightError
from shardwright.sharding.eager import runs_eagerly
from shardwright.sharding.lookup.features import Features
from shardwright.sharding.modules.collection_base import TableCollection
from shardwright.sharding.modules.jagged import BatchReader, Feature, Jagged, split_features
from shardwright.sharding.modules.table_config import TableConfig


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


class EmbeddingBagCollection(TableCollection):
    """Several `nn.EmbeddingBag` tables, which are looked up in one exchange once they are sharded.

    It maps a `JaggedBatch` to [samples, the features' pooled vectors side by side].

    >>> tables = [sw.TableConfig("user", 1000, 16), sw.TableConfig("tags", 50, 8)]
    >>> bags = sw.EmbeddingBagCollection(tables)
    >>> bags.feature_names
    ['user', 'tags']
    >>> ids, lengths = torch.tensor([7, 9, 1, 4]), torch.tensor([1, 1, 2, 0])
    >>> bags(sw.JaggedBatch(["user", "tags"], ids, lengths)).shape
    torch.Size([2, 24])

    Built on the meta device and then sharded, it starts from the very values that it would have
    had unsharded under the same seed.

    Args:
        tables: a `TableConfig` or a `DynamicTableConfig` for each table.
        device: of the weights. With `"meta"`, nothing is allocated until `shard`.
        dtype: of the weights. By default torch's default.
    """

    def _leaf_for(self, table: TableConfig, weight: Tensor) -> nn.Module:
        bag: nn.Module = nn.EmbeddingBag.from_pretrained(weight, freeze=False, mode=table.pooling)
        return bag

    def bag(self, name: str) -> nn.EmbeddingBag:
        """The module of the table `name`."""
        return cast(nn.EmbeddingBag, self.tables._modules[name])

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

    def forward(self, batch: Jagged) -> Tensor:
        """Returns [samples, sum of the features' dims], in the order of `feature_names`."""
        self._refuse_dynamic_tables()
        pooled = []
        for feature, table in zip(self.read(batch), self.feature_configs, strict=True):
            offsets = feature.lengths.cumsum(0) - feature.lengths
            pooled.append(self.bag(table.name)(feature.ids, offsets, feature.weights))
        return torch.cat(pooled, 1)


def refuse_weighted_means(features: Features, mean_tables: Iterable[TableConfig]) -> None:
    table = None if features.weights is None else next(iter(mean_tables), None)
    if table is not None:
        raise ShardwrightError(f"table '{table.name}' pools by mean, which takes no weights")
