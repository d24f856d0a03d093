"""The sharded forms of our collections."""

from collections.abc import Callable, Iterator
from typing import cast

from torch import Tensor

from shardwright.sharding import torch_private
from shardwright.sharding.eager import runs_eagerly
from shardwright.sharding.lookup.features import Features
from shardwright.sharding.lookup.lookup import Options
from shardwright.sharding.lookup.pooled import PooledLookup
from shardwright.sharding.lookup.sequence import SequenceLookup
from shardwright.sharding.modules.collection import (
    EmbeddingBagCollection,
    LookupHandle,
    refuse_weighted_means,
)
from shardwright.sharding.modules.collection_base import TableCollection
from shardwright.sharding.modules.jagged import BatchReader, Jagged, join_features
from shardwright.sharding.modules.sequences import EmbeddingCollection, JaggedVectors
from shardwright.sharding.modules.sharded import Leaf, Sharded, TableUse, parameter_of
from shardwright.sharding.modules.table_config import dynamic_of
from shardwright.sharding.tables.table import Table
from shardwright.sharding.weights.module_weights import ModuleWeights


def _leaf(collection: TableCollection, name: str) -> Leaf:
    return cast(Leaf, collection.tables._modules[name])


class _ShardedCollection(Sharded, TableCollection):
    @staticmethod
    def uses(module: TableCollection) -> Iterator[TableUse]:
        for table in module.configs:
            yield TableUse(
                leaf=_leaf(module, table.name),
                name=table.name,
                features=len(table.features) or 1,
                ids_per_sample=table.ids_per_sample,
                dynamic=dynamic_of(table),
                in_own_collection=True,
            )

    def init_weights(self, uninitialised: set[Table]) -> None:
        tables = [parameter_of(_leaf(self, config.name)).table for config in self.configs]
        seed = tables[0].all_ranks.all_gather_json(self.seed)[0]  # every rank uses rank 0's
        for config, table in zip(self.configs, tables, strict=True):
            if table in uninitialised:
                distribution, table_seed = self.initial(config, seed)
                table.init_weights(distribution, table_seed)

    def _module_weights(self) -> ModuleWeights:
        return ModuleWeights([parameter_of(_leaf(self, t.name)) for t in self.feature_configs])


class ShardedEmbeddingBagCollection(_ShardedCollection, EmbeddingBagCollection):
    replaces = EmbeddingBagCollection

    def connect(self, path: str, options: Options) -> None:
        means = [table.pooling == "mean" for table in self.feature_configs]
        self._lookup = PooledLookup(path, self._module_weights(), means, options)
        self._reader = BatchReader(self.feature_names)
        self._mean_tables = [table for table in self.configs if table.pooling == "mean"]

    @runs_eagerly
    def forward(self, batch: Jagged) -> Tensor:
        """Returns [this rank's samples, sum of the features' dims]. Collective."""
        return self._start(batch)()

    @runs_eagerly
    def start(self, batch: Jagged) -> LookupHandle:
        wrapped = "forward" in vars(self)
        if wrapped or torch_private.has_call_hooks(self) or torch_private.has_global_hooks():
            return super().start(batch)  # wrappers and hooks expect one whole call
        return LookupHandle(self._start(batch))

    def _start(self, batch: Jagged) -> Callable[[], Tensor]:
        wait = self._lookup.start(lambda: self._read(batch), training=self.training)
        return lambda: wait().to(self._lookup.tables[0].dtype)

    @runs_eagerly
    def prefetch(self, batch: Jagged) -> None:
        self._lookup.prefetch(lambda: self._read(batch))

    def _read(self, batch: Jagged) -> Features:
        if type(self).read is not EmbeddingBagCollection.read:  # a subclass has its own
            return join_features(self.read(batch))
        features = self._reader(batch)
        refuse_weighted_means(features, self._mean_tables)
        return features


class ShardedEmbeddingCollection(_ShardedCollection, EmbeddingCollection):
    replaces = EmbeddingCollection

    def connect(self, path: str, options: Options) -> None:
        self._lookup = SequenceLookup(path, self._module_weights(), options)
        self._reader = BatchReader(self.feature_names)

    @runs_eagerly
    def forward(self, batch: Jagged) -> dict[str, JaggedVectors]:
        """The vectors of this rank's samples. Collective."""
        vectors = self._lookup(lambda: self._read(batch), training=self.training)
        features = self._read(batch)
        lengths = features.lengths.long()
        return {
            name: JaggedVectors(values, lengths[key])
            for name, key, values in zip(
                self.feature_names, features.order.keys, vectors, strict=True
            )
        }

    @runs_eagerly
    def prefetch(self, batch: Jagged) -> None:
        self._lookup.prefetch(lambda: self._read(batch))

    def _read(self, batch: Jagged) -> Features:
        return self._reader(batch, weighted=False)
